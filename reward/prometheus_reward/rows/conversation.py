"""Prompts and completions, plain or chat, as the text that the judge reads."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_reward.errors import InputError

Message = Mapping[str, Any]
Text = str | Sequence[Message]

_LEADING_BLOCK = re.compile(r"\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)


def prompt_text(prompt: Text) -> str:
    """The whole conversation, system message included."""
    text = _transcript(_turns(prompt, "user"), "user")
    if not text.strip():
        raise InputError("it is empty")
    return text


def answer_text(completion: Text) -> str:
    """What the policy said, without its reasoning. Empty unless the policy itself said something."""
    turns = [
        (role, _without_thinking(text) if role == "assistant" else text)
        for role, text in _turns(completion, "assistant")
    ]
    if not any(text.strip() for role, text in turns if role == "assistant"):
        return ""
    return _transcript(turns, "assistant")


def _without_thinking(text: str) -> str:
    # Some chat templates open the block in the prompt. Their closing tag ends a line; a mentioned one hardly does.
    thought, closed, answer = text.partition("</think>")
    if closed and "<think>" not in thought and thought.count("```") % 2 == 0 and answer[:1] in ("", "\n", "\r"):
        text = answer.lstrip()
    start = 0
    while block := _LEADING_BLOCK.match(text, start):
        start = block.end()
    return text[start:]


def _transcript(turns: list[tuple[str, str]], usual_role: str) -> str:
    if len(turns) == 1 and turns[0][0] == usual_role:
        text = turns[0][1]
    else:
        text = "\n\n".join(f"{role.capitalize()}: {content}" for role, content in turns)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("it isn't valid Unicode; save the file as UTF-8") from None
    return text


def _turns(value: Text, usual_role: str) -> list[tuple[str, str]]:
    if isinstance(value, str):
        return [(usual_role, value)]
    if value is None:
        raise InputError("it is missing")
    if not isinstance(value, list | tuple) or not all(_is_message(message) for message in value):
        raise InputError(f"it must be text or a list of messages with `role` and `content`, not {value!r:.60}")
    return [(message["role"].lower(), _content(message)) for message in value]


def _is_message(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("role"), str)
        and ("content" in value or "tool_calls" in value)
    )


def _content(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text") or "") for part in content)
    if not isinstance(content, str | None):
        raise InputError("it has content that isn't text, which the judge can't read")
    calls = [
        f"Tool call: {json.dumps(call, ensure_ascii=False, default=str)}" for call in message.get("tool_calls") or []
    ]
    return "\n".join(filter(None, [content, *calls]))
