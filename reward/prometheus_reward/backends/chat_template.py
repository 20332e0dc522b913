"""The judge's own chat template around our prompt, the same on every day, and ending where an answer belongs."""

import contextlib
import datetime
import re

import jinja2

from prometheus_reward.engines import Tokenizer, clock_stopped_at
from prometheus_reward.errors import InputError
from prometheus_reward.rows import Message, markup_at_start, markup_left_open

_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_FIXED_CLOCK = clock_stopped_at(datetime.datetime(2026, 1, 1))
_REPLY = "PROBE-OF-REPLY"


def as_chat(tokenizer: Tokenizer, messages: list[Message]) -> str:
    """Return the messages in the chat template, and all that it writes before the first word of the judge's answer."""
    return tokenizer.cache.get(["as chat", messages], lambda: _as_chat(tokenizer, messages))


def _as_chat(tokenizer: Tokenizer, given: list[Message]) -> str:
    text = given[-1]["content"]
    for content in (text, [{"type": "text", "text": text}]):  # The templates of some vision models take only parts.
        messages: list[Message] = [*given[:-1], {"role": "user", "content": content}]
        try:
            prompt = _render(tokenizer, messages)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template of {tokenizer.source} refuses the judge's prompt: {error}") from error
        if text.strip() in prompt:
            return prompt + _before_answer(tokenizer, messages, prompt)
    raise InputError(f"The chat template of {tokenizer.source} drops the user's message. Check it.")


def _before_answer(tokenizer: Tokenizer, messages: list[Message], prompt: str) -> str:
    """What skips the reasoning, for a template that can't switch it off."""
    if markup := markup_left_open(prompt):
        return f"\n{markup.closer}\n\n" if prompt.endswith("\n") else markup.closer

    # A model that writes in channels names the answer's. A finished reply shows how.
    with contextlib.suppress(jinja2.TemplateError, TypeError):
        finished = _render(tokenizer, [*messages, {"role": "assistant", "content": _REPLY}])
        header = re.match(rf"{re.escape(prompt)}(.*?){_REPLY}", finished, re.DOTALL)
        if header and markup_at_start(header[1]):
            return header[1]
    return ""


def _render(tokenizer: Tokenizer, messages: list[Message]) -> str:
    return tokenizer.chat(messages, _FIXED_CLOCK, **_THINKING_OFF)
