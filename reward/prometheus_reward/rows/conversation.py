"""A prompt or an answer as the policy's user sees it: turns, tool calls and tools, without the reasoning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.messages import REASONING_KEYS, Message, messages_of, require_unicode, text_of
from prometheus_reward.rows.reasoning import THINK, Markup, markup_at_start, markup_left_open

ROLES = ("system", "developer", "user", "assistant", "tool")
TrlText = str | list[Message]
"""A prompt or a completion in TRL's form: plain text, or a list of messages."""


@dataclass(frozen=True)
class Turn:
    role: str
    """One of `ROLES`. A prompt's turns may have any other role too."""
    text: str
    tool_calls: tuple[str, ...] = ()
    """Each tool call as JSON text."""
    name: str | None = None
    """The name of the tool or the speaker."""


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[str, ...] = ()
    """The schema of each tool that the policy was offered, as JSON."""

    @staticmethod
    def user(text: str) -> "Conversation":
        return Conversation((Turn("user", text),))

    @staticmethod
    def assistant(text: str) -> "Conversation":
        return Conversation((Turn("assistant", text),))

    @property
    def text(self) -> str:
        """The text of all turns without their roles, for lengths, sorting and display. The judge gets a transcript."""
        return "\n\n".join(part for turn in self.turns for part in (turn.text, *turn.tool_calls) if part)

    def as_completion(self) -> TrlText:
        """Return this answer in a form that reads back the same: plain text if nothing is lost, else messages."""
        if self == Conversation.assistant(self.text):
            return self.text
        messages = []
        for turn in self.turns:
            others = {"name": turn.name, "tool_calls": list(map(json.loads, turn.tool_calls))}
            messages.append({"role": turn.role, "content": turn.text} | {k: v for k, v in others.items() if v})
        return messages

    def stripped(self) -> "Conversation":
        """Return a copy without white space around each turn's text."""
        return replace(self, turns=tuple(replace(turn, text=turn.text.strip()) for turn in self.turns))


def read_prompt(prompt: Any, tools: Sequence[dict[str, Any]] = ()) -> Conversation:
    """Read a prompt as a conversation. Earlier replies lose their reasoning, which the user didn't see either."""
    turns = [_turn(message | {"content": _answer_in(message, None)}) for message in messages_of(prompt, "user")]
    if turns and turns[-1] == Turn("assistant", ""):  # It only opened the reply that the completion continues.
        turns.pop()
    conversation = Conversation(tuple(turns), tuple(map(_as_json, tools)))
    if not conversation.text.strip():
        raise InputError("it is empty")
    return _in_valid_unicode(conversation)


def read_answer(completion: Any, prompt: Any = None, reasoning_opened: bool = False) -> Conversation:
    """Return the answer in a completion, telling it from the reasoning by the text alone.

    A block counts as reasoning if a reply starts with it, if `prompt` ends by opening it, or if `reasoning_opened` says
    that the policy's chat template opens it before each reply.
    """
    by_template = THINK if reasoning_opened else None
    opened = _markup_opened_by(prompt) or by_template
    messages = messages_of(completion, "assistant")
    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            messages[i] = message | {"content": _answer_in(message, opened)}
            opened = by_template
    return answer_from_messages(messages)


def answer_from_messages(messages: Sequence[Message]) -> Conversation:
    """Build an answer from messages in TRL's form whose `content` is known to hold no reasoning."""
    for message in messages:
        if message["role"] not in ROLES:
            raise InputError(f"it has the role {message['role']!r:.30}; the policy's own must be 'assistant'")
    return _in_valid_unicode(Conversation(tuple(map(_turn, messages))))


def in_one_form(prompt: Any, completions: Sequence[Any], has_tools: bool) -> tuple[TrlText, list[TrlText]]:
    """Return the prompt and the completions either all as plain text or all as messages.

    Only messages can hold tools, tool calls and roles, so any of those turns the whole row into messages.
    """
    prompt, completions = text_of(prompt), [text_of(completion) for completion in completions]
    if not has_tools and all(isinstance(text, str) for text in (prompt, *completions)):
        return prompt, completions
    # A completion without messages is an empty reply, since trainers need a turn to render.
    return messages_of(prompt, "user"), [messages_of(completion or "", "assistant") for completion in completions]


def require_trainable(text: Any) -> None:
    """Raise if a trainer couldn't tokenize the text. That includes the reasoning, which the judge never sees."""
    require_unicode(json.dumps(text_of(text), ensure_ascii=False, default=str))


def _markup_opened_by(prompt: Any) -> Markup | None:
    """Return the markup of the reasoning block that a prompt leaves open, if any. A user's message can't open one."""
    if isinstance(prompt, str):
        return markup_left_open(prompt)
    try:
        last = messages_of(prompt, "user")[-1]
    except (InputError, IndexError):
        return None  # The row's task reports a bad prompt.
    markup = markup_at_start(last["content"])
    if last["role"] != "assistant" or markup is None:
        return None
    is_open = last["content"].lstrip().startswith(markup.opener) and markup.closer not in last["content"]
    return markup if is_open else None


def _answer_in(message: Message, opened: Markup | None) -> str:
    """Return a message's content without its reasoning. `opened` is the markup of a block that it starts inside."""
    content: str = message["content"]
    is_parsed_already = any(isinstance(message.get(key), str) for key in REASONING_KEYS)
    if message["role"] != "assistant" or is_parsed_already:
        return content
    if opened:
        return opened.split(opened.opener + content)[1]
    markup = markup_at_start(content)
    return markup.split(content)[1] if markup else content


def _turn(message: Message) -> Turn:
    calls = tuple(map(_as_json, message.get("tool_calls", ())))
    name = message.get("name")
    return Turn(message["role"], message["content"], calls, str(name) if name else None)


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError) as error:
        raise InputError(f"it has a tool or a tool call that isn't JSON ({error})") from error


def _in_valid_unicode(conversation: Conversation) -> Conversation:
    texts = [*conversation.tools]
    for turn in conversation.turns:
        texts += [turn.role, turn.text, turn.name or "", *turn.tool_calls]
    require_unicode("".join(texts))
    return conversation
