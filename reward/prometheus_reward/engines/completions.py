"""Reading what a policy wrote, with what its tokenizer and chat template know about reasoning and tool calls.

A trainer's own text won't do: decoding drops markers that are special tokens, and parsing drops unexpected text.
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

_PROMPT_TAIL = 64  # Tokens: more than any template writes after a block's opener or closer.
_PROBE = "PROBE-OF-REASONING"


@dataclass(frozen=True)
class PolicyPrompt:
    """All that a policy is shown, in TRL's form."""

    prompt: str | list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    date: datetime | None = None
    """What a chat template takes for now, if not the clock's time."""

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
        """What goes before the chat template, so that it writes `date`."""
        return "" if self.date is None else clock_stopped_at(self.date)

    def options_and_clock(self, tokenizer: Any) -> dict[str, Any]:
        """For the `apply_chat_template` of a transformers tokenizer."""
        if self.date is None:
            return self.template_options
        template = tokenizer.get_chat_template(self.template_options.get("chat_template"), self.tools or None)
        return self.template_options | {"chat_template": self.clock + template}


@dataclass(frozen=True)
class Completion:
    text: str
    """All that the policy wrote. If its chat template opened the reasoning block, this starts with that opener."""
    message: Message
    """The same for a chat: the reasoning is under the key from which the policy's template renders it, if any."""
    answer: Conversation
    """What the policy's user would see."""
    finished: bool
    """False if the token limit cut it off."""


class CompletionReader:
    """Reads the completions of the policy whose transformers tokenizer is `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Not its `response_template`: TRL gives Qwen2.5, which doesn't reason, that of Qwen3.
        self.markup: Markup | None = markup_of_template(str(tokenizer.chat_template))
        """None for a policy without a reasoning mode."""
        self._controls = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}

    def kept_controls(self, prompt: PolicyPrompt) -> tuple[int, ...]:
        """The control tokens that carry meaning in a completion. A user sees none of the others."""
        if prompt.tools:  # Calls are often written with them.
            return tuple(self._controls)
        markers = " ".join(self.markup.markers) if self.markup else ""
        return tuple(i for i, content in self._controls.items() if content in markers)

    def decode(self, prompt_ids: Sequence[int], ids: Sequence[int], kept_controls: Sequence[int]) -> str:
        """The text that `ids` add to the prompt. Decoded alone, SentencePiece would drop their first space."""
        dropped = self._controls.keys() - set(kept_controls)
        tail, ids = ([i for i in each if i not in dropped] for each in (prompt_ids[-4:], ids))
        before, whole = self._decode(tail), self._decode(tail + ids)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(ids)

    def without_controls(self, text: str, kept_controls: Sequence[int]) -> str:
        """What `decode` gives, for a completion that was decoded with all its control tokens."""
        kept = {self._controls[i] for i in kept_controls}
        return self._any_control.sub(lambda control: control[0] if control[0] in kept else "", text)

    @functools.cached_property
    def _any_control(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def read(self, prompt: PolicyPrompt, prompt_ids: Sequence[int], written: str, finished: bool) -> Completion:
        """`written` is what `decode` gives for the completion, without its end token."""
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
        """The markup in which the policy may reason after this prompt, and the prompt's own opening of a block."""
        if opened := markup_left_open(prompt_end):
            return opened, prompt_end[prompt_end.rindex(opened.opener) :]
        if self.markup and prompt_end.rstrip().endswith(self.markup.closer):
            return None, ""  # This is how templates switch reasoning off.
        return self.markup, ""

    def _reasoning_key(self, prompt: PolicyPrompt) -> str | None:
        """The key of a message whose value the chat template renders as reasoning. Without one, it goes in the text."""
        return next((key for key in REASONING_KEYS if _PROBE in self._trial(prompt, {key: _PROBE})), None)

    def _renders_opener(self, prompt: PolicyPrompt, opening: str) -> bool:
        """Whether the chat template opens the reasoning block of a finished reply too, and not only of a new one."""
        return opening + _PROBE in self._trial(prompt, {"content": _PROBE})

    def _trial(self, prompt: PolicyPrompt, reply: Message) -> str:
        """A short chat that ends with `reply`. It takes the prompt's options, which may switch reasoning on."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello", **reply}]
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **prompt.template_options))
        return ""

    def _with_tool_calls(
        self, prompt: PolicyPrompt, prompt_ids: Sequence[int], written: str, message: Message
    ) -> Message:
        """The message with its calls parsed, if the template turns them back into what the policy wrote.

        The parser drops text that it doesn't expect, which would hide it from the judge. Then the calls stay text.
        """
        if self._parser is None:
            return message
        with contextlib.suppress(jinja2.TemplateError, LookupError, TypeError, ValueError):
            parsed = self._parser.parse_response(written, prefix=self._decode(prompt_ids), tools=prompt.tools)
            if parsed.get("tool_calls"):
                with_calls = message | {"content": parsed.get("content") or "", "tool_calls": parsed["tool_calls"]}
                chat = [*prompt.prompt, with_calls]
                rendered = self._tokenizer.apply_chat_template(chat, tokenize=False, **prompt.template_arguments)
                without = self._tokenizer.apply_chat_template(
                    prompt.prompt, tokenize=False, **prompt.template_arguments
                )
                if _squeezed(rendered).count(_squeezed(written)) > _squeezed(without).count(_squeezed(written)):
                    return with_calls
        return message

    @functools.cached_property
    def _parser(self) -> Any:
        """A tokenizer that can parse this policy's responses. TRL, if it is installed, knows many that can't alone."""
        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer
        try:
            from trl.chat_template_utils import add_response_schema

            return add_response_schema(copy.copy(self._tokenizer))
        except (ImportError, ValueError):
            return None

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _squeezed(text: str) -> str:
    return "".join(text.split())


class AnswerReader:
    def __init__(self, tokenizer: Any, end_ids: Sequence[int]) -> None:
        self._reader = CompletionReader(tokenizer)
        self._ends = {*end_ids, tokenizer.pad_token_id}

    def read(
        self, prompt: PolicyPrompt, prompt_ids: Sequence[int], ids: Sequence[int], mask: Sequence[int], completion: Any
    ) -> Conversation:
        """`mask` is 0 on what tools or an environment wrote between the policy's replies. `completion` is TRL's."""
        ran_tools = not isinstance(completion, str) and any(message["role"] == "tool" for message in completion)
        messages_by_stretch = _grouped_by_role(completion if ran_tools else [])
        context = list(prompt_ids)
        turns: list[Turn] = []
        for is_policys, stretch in _stretches(ids, mask):
            messages = next(messages_by_stretch, [])
            if is_policys:
                turns.append(self._reply(prompt, context, stretch, messages))
            elif messages:
                turns += _turns_of(messages)
            else:
                turns.append(Turn("tool", self._reader.decode(context, stretch, kept_controls=())))
            context += stretch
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


def _stretches(ids: Sequence[int], mask: Sequence[int]) -> Iterator[tuple[bool, list[int]]]:
    for is_policys, tokens in itertools.groupby(zip(ids, mask, strict=True), key=lambda token: bool(token[1])):
        yield is_policys, [token for token, _ in tokens]


def _grouped_by_role(messages: list[Message]) -> Iterator[list[Message]]:
    return (list(group) for _, group in itertools.groupby(messages, key=lambda message: message["role"]))


def _turns_of(messages: list[Message]) -> tuple[Turn, ...]:
    return answer_from_messages(messages_of(messages, "assistant")).turns
