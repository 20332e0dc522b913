"""A prompt and its completions in the one form that TRL's trainers take."""

import json
from collections.abc import Sequence
from typing import Any

from prometheus_reward.rows.messages import Message, messages_of, require_unicode, text_of

TrlText = str | list[Message]


def in_one_form(prompt: Any, completions: Sequence[Any], has_tools: bool) -> tuple[TrlText, list[TrlText]]:
    """All plain, or all messages. Only messages can hold tools, calls and roles, so one of those makes it a chat."""
    prompt, completions = text_of(prompt), [text_of(completion) for completion in completions]
    if not has_tools and all(isinstance(text, str) for text in (prompt, *completions)):
        return prompt, completions
    # A completion without messages is an empty reply, since trainers need a turn to render.
    return messages_of(prompt, "user"), [messages_of(completion or "", "assistant") for completion in completions]


def require_trainable(text: Any) -> None:
    """A trainer tokenizes all of a prompt or a completion, also the reasoning that the judge never sees."""
    require_unicode(json.dumps(text_of(text), ensure_ascii=False, default=str))
