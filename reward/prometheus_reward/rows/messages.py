"""Converting chat messages, as datasets and APIs spell them, to the one form that chat templates and TRL take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prometheus_reward.errors import InputError
from prometheus_reward.rows.json_text import parse_json

Message = dict[str, Any]
Text = str | Sequence[Mapping[str, Any]]
"""A prompt or a completion as a user may give it: plain text, or a list of messages."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_TOOL_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT gives a call a turn of its own.
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def text_of(value: Any) -> str | list[Message]:
    """Return a prompt or a completion in TRL's form. A value in that form already comes back equal.

    Each message gets a standard `role` and its text in `content`, and loses the keys that have no value.
    """
    if type(value) is int:  # 42 is a fine answer, and has only one spelling.
        return str(value)
    if isinstance(value, str):
        return value
    if is_blank(value):
        raise InputError("it is missing")
    messages = [value] if is_message(value) else value
    if not is_chat(messages):
        raise InputError(f"it must be text or a list of messages with `role` and `content`, not {value!r:.60}")
    return [_message(message) for message in messages]


def messages_of(value: Any, usual_role: str) -> list[Message]:
    """Return a prompt or a completion as messages in TRL's form. Plain text becomes one message in `usual_role`."""
    text = text_of(value)
    return [{"role": usual_role, "content": text}] if isinstance(text, str) else text


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Return the tool schemas in a `tools` cell, which may be JSON text."""
    return _objects(value)


def template_options_of(value: Any) -> dict[str, Any]:
    """Return the keyword arguments in a `chat_template_kwargs` cell, which may be JSON text."""
    options = {} if is_blank(value) else _from_json_text(value)
    if not isinstance(options, Mapping):
        raise InputError(f"it must be an object, not {value!r:.60}")
    return {name: option for name, option in options.items() if option is not None}


def is_message(value: object) -> bool:
    if not isinstance(value, Mapping) or not isinstance(_first(value, _ROLE_KEYS), str):
        return False
    return any(key in value for key in (*_CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call"))


def is_chat(value: Any) -> bool:
    return _is_list(value) and all(map(is_message, value))


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return _is_missing(value)


def require_unicode(text: str, subject: str = "it") -> None:
    """Raise if the text has a lone surrogate, which is valid in JSON and in Python, but which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{subject} isn't valid Unicode; save the file as UTF-8") from None


def _message(given: Mapping[str, Any]) -> Message:
    role = _first(given, _ROLE_KEYS).strip().lower()
    content, reasoning = _content_and_reasoning(_first(given, _CONTENT_KEYS))
    try:
        calls = _objects(given.get("tool_calls")) or _wrapped_calls(given.get("function_call"))
        if role in _TOOL_CALL_ROLES:
            role, content, calls = "assistant", "", _wrapped_calls(content)
    except InputError as error:
        raise InputError(f"its tool calls can't be read: {error}") from error

    # Arrow and pandas give every message the keys of all, with no value where it had none.
    read = (*_ROLE_KEYS, *_CONTENT_KEYS, "tool_calls", "function_call")
    others = {key: value for key, value in given.items() if key not in read and not _is_missing(value)}
    message = {"role": _ROLES.get(role, role), "content": content, **others}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _content_and_reasoning(content: Any) -> tuple[str, str | None]:
    """Split a message's content into its text and its reasoning. Parts are joined directly, as in chat templates."""
    if content is None:
        return "", None
    if isinstance(content, str) or type(content) is int:
        return str(content), None
    texts, thoughts = [], []
    for part in content if _is_list(content) else [content]:
        if isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, Mapping):
            raise InputError(f"it has content that isn't text: {part!r:.60}")
        kind = part.get("type") or "text"
        text = _first(part, ("text", "value", "refusal", *REASONING_KEYS))
        if kind in _REASONING_PARTS or part.get("thought") is True:
            thoughts.append(text if isinstance(text, str) else "")
        elif kind in _TEXT_PARTS and isinstance(text, str):
            texts.append(text)
        else:
            raise InputError(
                f"it has content that isn't text, which the judge can't read: {part!r:.60}; if the text is inside "
                "it, give its path with --column"
            )
    return "".join(texts), "".join(thoughts) if thoughts else None


def _wrapped_calls(value: Any) -> list[dict[str, Any]]:
    """Convert bare calls, each a `name` with its `arguments`, to the form of `tool_calls`."""
    return [{"type": "function", "function": call} for call in _objects(value)]


def _objects(value: Any) -> list[dict[str, Any]]:
    """Read a list of JSON objects from a value that may also be absent, a single object, or JSON text."""
    value = None if is_blank(value) else _from_json_text(value)
    if value is None:
        return []
    objects = [_from_json_text(each) for each in (value if _is_list(value) else [value])]
    if not all(isinstance(each, Mapping) for each in objects):
        raise InputError(f"it must be a list of objects, not {value!r:.60}")
    return [dict(each) for each in objects]


def _from_json_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise InputError(f"it isn't valid JSON, or is nested too deeply: {value!r:.60}") from error


def _first(mapping: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((mapping[key] for key in keys if not _is_missing(mapping.get(key))), None)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas's empty cell.
