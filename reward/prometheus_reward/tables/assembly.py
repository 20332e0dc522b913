"""Putting one row's prompt and completions together from the cells that hold them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    Message,
    checked,
    decoded,
    is_blank,
    is_chat,
    is_message,
    markup_left_open,
    messages_of,
)
from prometheus_reward.tables.implicit_prompts import split_last_reply, split_prompt, split_shared_words
from prometheus_reward.tables.shapes import Shape

NO_PROMPT = "it has none, and chosen and rejected don't begin with one; name its column with --column prompt=NAME"
_PRINTED_CHAT = re.compile(r"\[?\{'(role|content|from|value)': ")
_WRITE_AS_JSON = "as Python prints it; write the cell as JSON, or the file as JSON Lines"


class Assembler:
    """Builds the prompt and completions of a table's rows. Cells that need no rearranging stay as they are."""

    def __init__(self, shape: Shape, is_csv: bool, first_rows: Sequence[Mapping[str, Any]]) -> None:
        self._shape = shape
        self._columns = shape.completion_columns
        self._is_csv = is_csv
        self._prompt_is_chat = shape.is_chat("prompt")
        self._reply_is_in_chat = shape.is_chat("completion")
        self._is_plain = self._columns in ([], ["completion"]) and not (self._prompt_is_chat or self._reply_is_in_chat)
        # The whole table decides these, so that one completion can't hide words by looking like messages.
        rows = first_rows if is_csv else ()
        prompt_name = shape.sources.get("prompt", "")
        cells = [(row.get(shape.sources[column]), row.get(prompt_name)) for row in rows for column in self._columns]
        self._completions_are_json = is_csv and self._has_json_completions(rows)
        self._completions_are_whole_chats = sum(_is_chat_with_prompt(*each) for each in cells) > len(cells) / 2
        self._completions_are_printed = sum(_is_printed_chat(cell) for cell, _ in cells) > len(cells) / 2

    def is_ready(self, values: Mapping[str, Any]) -> bool:
        """Return whether the row can skip `assemble`, as most can: a plain prompt, not repeated in its completion."""
        prompt, completion = values.get("prompt"), values.get("completion", "")
        if not self._is_plain or type(prompt) is not str or type(completion) is not str:
            return False
        return not (completion.startswith(prompt) or (self._is_csv and ("{" in prompt or "{" in completion)))

    def assemble(self, values: dict[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with the prompt and completions put together, or raise `InputError` if that is ambiguous.

        `parts` holds the row's system text, history and input.
        """
        values = self._with_chats_decoded(values)
        prompt = values.get("prompt")
        completions = self._completions(values)
        if self._reply_is_in_chat:
            prompt, completions = self._prompt_and_last_reply(prompt, completions[0])
        elif self._prompt_is_chat and not is_blank(prompt):
            prompt = self._without_last_reply(prompt, completions)
        prompt = _with_input(prompt, parts.get("input"))
        prompt, *completions = split_prompt(prompt, *completions)
        if "chosen" in self._columns and is_blank(prompt):
            prompt, *completions = self._with_shared_words_as_prompt(*completions)
        if not is_blank(prompt):  # A system text alone must not pass for a prompt.
            opens_reasoning = isinstance(prompt, str) and markup_left_open(prompt)
            prompt = _with_system(_with_history(prompt, parts.get("history")), parts.get("system"))
            if opens_reasoning and not isinstance(prompt, str):  # As a user's message, it would open nothing.
                raise InputError(
                    "it opens a reasoning block, so it can't join a chat; write the system text and history into it, "
                    "and leave their columns out, as with --column system="
                )

        assembled = {"prompt": prompt}
        if self._columns != ["completions"]:
            assembled |= zip(self._columns, completions, strict=True)
        elif completions:
            assembled["completions"] = completions
        return values | {column: value for column, value in assembled.items() if value is not None}

    def _has_json_completions(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        sources = self._shape.sources
        if "prompt" in sources:
            rows = [row for row in rows if _is_chat_cell(row.get(sources["prompt"]))]
        cells = [row.get(sources[column]) for row in rows for column in self._columns]
        are_messages = [_is_chat_cell(cell) or is_message(decoded(cell)) for cell in cells if not is_blank(cell)]
        return are_messages.count(True) >= are_messages.count(False)

    def _with_chats_decoded(self, values: dict[str, Any]) -> dict[str, Any]:
        """Decode the chats that a CSV row holds as JSON text.

        Beside a plain prompt, completions are decoded only if most in the table are chats that contain their prompt.
        """
        if not self._is_csv:
            return values
        prompt = values.get("prompt")
        if _is_printed_chat(prompt):
            raise InputError(f"it is a chat {_WRITE_AS_JSON}")
        completions = {column: values.get(column) for column in self._columns}
        if self._completions_are_printed and any(map(_is_printed_chat, completions.values())):
            raise InputError(f"its completion is a chat {_WRITE_AS_JSON}")
        if not is_blank(prompt) and not _is_chat_cell(prompt):
            if not self._completions_are_whole_chats:
                return values
            return values | {column: decoded(cell) for column, cell in completions.items() if _is_chat_cell(cell)}
        columns = ["prompt", *REFERENCE_COLUMNS]
        if self._completions_are_json:
            columns += self._columns
        cells = {column: decoded(values.get(column)) for column in columns}
        return values | {column: cell for column, cell in cells.items() if is_message(cell) or (cell and is_chat(cell))}

    def _completions(self, values: Mapping[str, Any]) -> list[Any]:
        if self._columns != ["completions"]:
            return [values.get(column) for column in self._columns]
        listed = decoded(values.get("completions"))
        return list(map(_response_in, listed)) if isinstance(listed, list) else []

    def _prompt_and_last_reply(self, prompt: Any, conversation: Any) -> tuple[Any, list[Any]]:
        before, reply = split_last_reply(_messages_in(conversation))
        if not reply:
            raise InputError("the conversation doesn't end with a reply to judge")
        if not self._prompt_is_chat and not is_blank(prompt):
            # Some datasets repeat one of the questions in a column of its own.
            said = {message["content"].strip() for message in before}
            if any(message["content"].strip() not in said for message in messages_of(prompt, "user")):
                name = self._shape.sources["completion"]
                raise InputError(f"it isn't in {name!r}; to read only that column, pass --column prompt={name}")
        return before, [reply]

    def _without_last_reply(self, conversation: Any, completions: list[Any]) -> Any:
        is_named_by_user = "prompt" in self._shape.columns.mapping
        if is_named_by_user and (self._columns or not is_chat(decoded(conversation))):
            return conversation
        messages = _messages_in(conversation)
        if messages[-1]["role"] != "assistant":
            return messages
        before, reply = split_last_reply(messages)
        if not self._columns or "messages" in self._shape.columns.mapping:
            return before
        if any(messages_of(each, "assistant") in (reply, messages) for each in completions):
            return before
        name = self._shape.sources["prompt"]
        raise InputError(
            f"{name!r} ends with a reply that is none of the row's completions; "
            f"cut it off with --column messages={name}, or keep it with --column prompt={name}"
        )

    def _with_shared_words_as_prompt(self, chosen: Any, rejected: Any) -> tuple[str, str, str]:
        if "prompt" in self._shape.sources:
            raise InputError("it is missing")
        if isinstance(chosen, str) and isinstance(rejected, str):
            prompt, chosen, rejected = split_shared_words(chosen, rejected)
            if prompt:
                return prompt, chosen, rejected
        raise InputError(NO_PROMPT)


def _is_chat_cell(cell: Any) -> bool:
    value = decoded(cell)
    return bool(value) and is_chat(value)


def _is_chat_with_prompt(cell: Any, prompt: Any) -> bool:
    messages = checked("completion", _messages_in, cell)
    if isinstance(messages, Failure) or not isinstance(prompt, str):
        return False
    return any(message["role"] == "user" and message["content"].strip() == prompt.strip() for message in messages)


def _is_printed_chat(cell: Any) -> bool:
    """Return whether the cell is a chat as Python prints it, which is how pandas writes one into a CSV file."""
    return isinstance(cell, str) and bool(_PRINTED_CHAT.match(cell))


def _messages_in(cell: Any) -> list[Message]:
    messages = decoded(cell)
    if isinstance(messages, list) and all(map(_is_exchange, messages)):
        messages = _exchanges_as_messages([(each["input"], each["output"]) for each in messages])
    if not messages or not is_chat(messages):
        raise InputError(f"a conversation must be a list of messages, not {cell!r:.60}")
    return messages_of(messages, "user")


def _is_exchange(value: Any) -> bool:
    """Return whether the value is a question with its answer, as the Capybara dataset stores them."""
    return isinstance(value, Mapping) and value.keys() == {"input", "output"}


def _exchanges_as_messages(exchanges: Sequence[Sequence[Any]]) -> list[Message]:
    messages = []
    for question, answer in exchanges:
        messages += messages_of(question, "user") + messages_of(answer, "assistant")
    return messages


def _response_in(candidate: Any) -> Any:
    """Return the completion in a list's item. UltraFeedback and Nectar wrap each completion in an object."""
    if isinstance(candidate, Mapping) and not is_message(candidate):
        return candidate.get("response", candidate.get("answer", candidate))
    return candidate


def _with_input(instruction: Any, input_: Any) -> Any:
    if is_blank(input_):
        return instruction
    texts = [each for each in (instruction, input_) if not is_blank(each)]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InputError("an instruction and its input must both be text; to leave the input out, pass --column input=")
    return "\n\n".join(map(str, texts))


def _with_history(prompt: Any, history: Any) -> Any:
    """Put the earlier turns before the prompt. `history` lists messages, or pairs of a question and its answer."""
    history = decoded(history)
    if is_blank(history) or history == []:
        return prompt
    if is_chat(history):
        return messages_of(history, "user") + messages_of(prompt, "user")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"its history must list messages or [question, answer] pairs, not {history!r:.60}")
    return _exchanges_as_messages(history) + messages_of(prompt, "user")


def _with_system(prompt: Any, system: Any) -> Any:
    if is_blank(system):
        return prompt
    text = "\n\n".join(message["content"] for message in messages_of(system, "system"))
    if not text.strip() or (isinstance(prompt, str) and prompt.startswith(f"{text}\n")):
        return prompt
    messages = messages_of(prompt, "user")
    own = [message["content"].strip() for message in messages if message["role"] in ("system", "developer")]
    if text.strip() in own or not messages:
        return prompt
    if any(own):
        raise InputError(
            "its system message differs from the system column; to read only the first, pass --column system="
        )
    return [{"role": "system", "content": text}, *(message for message in messages if message["role"] != "system")]
