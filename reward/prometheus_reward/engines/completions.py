"""Splitting what a policy wrote into reasoning, answer and tool calls, by its own tokenizer and chat template.

`CompletionReader` reads one reply, and `AnswerReader` reads an episode of several. Both start from token ids, because
a trainer's text is lossy: decoding drops markers that are special tokens, and parsing drops unexpected text.
"""

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import jinja2

from prometheus_reward.engines.tokenizer import clock_stopped_at
from prometheus_reward.rows import (
    REASONING_KEYS,
    Conversation,
    Markup,
    Message,
    Turn,
    answer_from_messages,
    markup_left_open,
    markup_of_template,
    messages_of,
    template_options_of,
    text_of,
    tools_of,
)

_PROMPT_TAIL = 64  # In tokens. No template writes this many after the opener or closer of a reasoning block.
_PROBE = "PROBE-OF-REASONING"


@dataclass(frozen=True)
class PolicyPrompt:
    """All that a policy is shown, in TRL's form."""

    prompt: str | list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    date: datetime | None = None
    """The date that the chat template should write. None means today's."""

    @staticmethod
    def of_row(row: Mapping[str, Any]) -> "PolicyPrompt":
        return PolicyPrompt(
            text_of(row.get("prompt")), tools_of(row.get("tools")), template_options_of(row.get("chat_template_kwargs"))
        )

    @property
    def template_arguments(self) -> dict[str, Any]:
        # With an empty list, some templates still write their instructions on tools.
        return {"tools": self.tools or None, **self.template_options}

    @property
    def clock(self) -> str:
        """The Jinja to put before the chat template, so that it writes `date`."""
        return "" if self.date is None else clock_stopped_at(self.date)

    def options_and_clock(self, tokenizer: Any) -> dict[str, Any]:
        """Return the options for a transformers tokenizer's `apply_chat_template`, with the date fixed if it is set."""
        if self.date is None:
            return self.template_options
        template = tokenizer.get_chat_template(self.template_options.get("chat_template"), self.tools or None)
        return self.template_options | {"chat_template": self.clock + template}


@dataclass(frozen=True)
class Completion:
    text: str
    """All that the policy wrote. If its chat template opened the reasoning block, this starts with that opener."""
    message: Message
    """The completion as a chat message. Reasoning is under the key that the policy's template renders, if any."""
    answer: Conversation
    """What the policy's user would see."""
    finished: bool
    """False if the token limit cut the completion off."""


class CompletionReader:
    """Reads the completions of the policy whose transformers tokenizer is `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # `response_template` would mislead: TRL gives Qwen3's to Qwen2.5, which doesn't reason.
        self.markup: Markup | None = markup_of_template(str(tokenizer.chat_template))
        """How the policy marks its reasoning, or None if it has no reasoning mode."""
        self._controls = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}

    def kept_controls(self, prompt: PolicyPrompt) -> tuple[int, ...]:
        """Return the ids of the control tokens that carry meaning in a completion. A user sees none of the others."""
        if prompt.tools:  # Tool calls are often written with control tokens.
            return tuple(self._controls)
        markers = " ".join(self.markup.markers) if self.markup else ""
        return tuple(i for i, content in self._controls.items() if content in markers)

    def decode(self, prompt_ids: Sequence[int], ids: Sequence[int], kept_controls: Sequence[int]) -> str:
        """Return the text that `ids` add to the prompt. Decoded alone, SentencePiece would drop their first space."""
        dropped = self._controls.keys() - set(kept_controls)
        tail, ids = ([i for i in each if i not in dropped] for each in (prompt_ids[-4:], ids))
        before, whole = self._decode(tail), self._decode(tail + ids)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(ids)

    def without_controls(self, text: str, kept_controls: Sequence[int]) -> str:
        """Remove the control tokens that `decode` would drop, from a text that was decoded with all of them."""
        kept = {self._controls[i] for i in kept_controls}
        return self._any_control.sub(lambda control: control[0] if control[0] in kept else "", text)

    @functools.cached_property
    def _any_control(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def read(self, prompt: PolicyPrompt, prompt_ids: Sequence[int], written: str, finished: bool) -> Completion:
        """Split a completion into its parts. `written` is what `decode` returns for it, without its end token."""
        markup, opening = self._markup_after(self._decode(prompt_ids[-_PROMPT_TAIL:]))
        reply = opening + written
        reasoning, answer = markup.split(reply) if markup else (None, reply)
        if isinstance(prompt.prompt, str):  # The completion continues the text, which has the opener.
            return Completion(
                written, {"role": "assistant", "content": written}, Conversation.assistant(answer), finished
            )

        message: Message = {"role": "assistant", "content": answer.lstrip(" ")}
        key = None if reasoning is None else self._reasoning_key(prompt)
        if reasoning is not None:
            message[key or "reasoning_content"] = reasoning
        if prompt.tools and finished:
            message = self._with_tool_calls(prompt, prompt_ids, written, message)
        visible = answer_from_messages([message])
        if reasoning is not None and not key and "tool_calls" not in message:
            content = written if opening and self._renders_opener(prompt, opening) else reply
            message = {"role": "assistant", "content": content.lstrip(" ")}
        return Completion(reply, message, visible, finished)

    def _markup_after(self, prompt_end: str) -> tuple[Markup | None, str]:
        """Return the markup in which the policy may reason next, and the text with which the prompt opened a block."""
        if opened := markup_left_open(prompt_end):
            return opened, prompt_end[prompt_end.rindex(opened.opener) :]
        if self.markup and prompt_end.rstrip().endswith(self.markup.closer):
            return None, ""  # This is how templates switch reasoning off.
        return self.markup, ""

    def _reasoning_key(self, prompt: PolicyPrompt) -> str | None:
        """Return the message key that the chat template renders as reasoning, or None if it belongs in the content."""
        return next((key for key in REASONING_KEYS if _PROBE in self._trial_chat(prompt, {key: _PROBE})), None)

    def _renders_opener(self, prompt: PolicyPrompt, opening: str) -> bool:
        """Return whether the chat template opens the reasoning block of a finished reply, as it does for a new one."""
        return opening + _PROBE in self._trial_chat(prompt, {"content": _PROBE})

    def _trial_chat(self, prompt: PolicyPrompt, reply: Message) -> str:
        """Render a short chat that ends with `reply`, using the prompt's options, which may switch reasoning on."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello", **reply}]
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **prompt.template_options))
        return ""

    def _with_tool_calls(
        self, prompt: PolicyPrompt, prompt_ids: Sequence[int], written: str, message: Message
    ) -> Message:
        """Return the message with its tool calls parsed, if the template renders them back into what the policy wrote.

        Otherwise the calls stay text, because the parser drops unexpected text, which would hide it from the judge.
        """
        if self._parser is None:
            return message
        with contextlib.suppress(jinja2.TemplateError, LookupError, TypeError, ValueError):
            parsed = self._parser.parse_response(written, prefix=self._decode(prompt_ids), tools=prompt.tools)
            if parsed.get("tool_calls"):
                with_calls = message | {"content": parsed.get("content") or "", "tool_calls": parsed["tool_calls"]}
                chat = [*prompt.prompt, with_calls]
                rendered = self._tokenizer.apply_chat_template(chat, tokenize=False, **prompt.template_arguments)
                prompt_alone = self._tokenizer.apply_chat_template(
                    prompt.prompt, tokenize=False, **prompt.template_arguments
                )
                if _occurrences(written, rendered) > _occurrences(written, prompt_alone):
                    return with_calls
        return message

    @functools.cached_property
    def _parser(self) -> Any:
        """A tokenizer that can parse this policy's responses, or None. TRL, if installed, has schemas for many."""
        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer
        try:
            from trl.chat_template_utils import add_response_schema

            return add_response_schema(copy.copy(self._tokenizer))
        except (ImportError, ValueError):
            return None

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


class AnswerReader:
    """Reads the answer of a rollout, in which the policy's replies may alternate with the results of tools."""

    def __init__(self, tokenizer: Any, end_ids: Sequence[int]) -> None:
        self._reader = CompletionReader(tokenizer)
        self._ends = {*end_ids, tokenizer.pad_token_id}

    def read(
        self, prompt: PolicyPrompt, prompt_ids: Sequence[int], ids: Sequence[int], mask: Sequence[int], completion: Any
    ) -> Conversation:
        """Return the rollout's turns, without the policy's reasoning.

        `mask` is 0 on the tokens that tools or an environment wrote. `completion` is TRL's text or list of messages.
        """
        ran_tools = not isinstance(completion, str) and any(message["role"] == "tool" for message in completion)
        messages_by_span = _grouped_by_role(completion if ran_tools else [])
        context = list(prompt_ids)
        turns: list[Turn] = []
        for by_policy, span in _spans(ids, mask):
            messages = next(messages_by_span, [])
            if by_policy:
                turns.append(self._reply(prompt, context, span, messages))
            elif messages:
                turns += _turns_of(messages)
            else:
                turns.append(Turn("tool", self._reader.decode(context, span, kept_controls=())))
            context += span
        return Conversation(tuple(turns))

    def _reply(self, prompt: PolicyPrompt, context: list[int], ids: list[int], parsed: list[Message]) -> Turn:
        length = len(ids)
        while length and ids[length - 1] in self._ends:
            length -= 1
        written = self._reader.decode(context, ids[:length], self._reader.kept_controls(prompt))
        [turn] = self._reader.read(prompt, context, written, finished=length < len(ids)).answer.turns
        if parsed and not turn.tool_calls:  # A call that TRL ran was a call, however it was spelt.
            return replace(turn, tool_calls=_turns_of(parsed)[0].tool_calls)
        return turn


def _occurrences(part: str, text: str) -> int:
    """Count how often `part` occurs in `text`, ignoring whitespace."""
    return "".join(text.split()).count("".join(part.split()))


def _spans(ids: Sequence[int], mask: Sequence[int]) -> Iterator[tuple[bool, list[int]]]:
    for by_policy, tokens in itertools.groupby(zip(ids, mask, strict=True), key=lambda token: bool(token[1])):
        yield by_policy, [token for token, _ in tokens]


def _grouped_by_role(messages: list[Message]) -> Iterator[list[Message]]:
    return (list(group) for _, group in itertools.groupby(messages, key=lambda message: message["role"]))


def _turns_of(messages: list[Message]) -> tuple[Turn, ...]:
    return answer_from_messages(messages_of(messages, "assistant")).turns
