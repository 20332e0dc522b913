"""Undoing a policy's chat template: from a rendered prompt back to its messages."""

import functools
import itertools
import re

import jinja2

from prometheus_reward.engines import Tokenizer
from prometheus_reward.errors import InputError
from prometheus_reward.rows import Message

MAX_TURNS = 128
_CONTENT, _DATE = "\ue000CONTENT\ue000", "\ue000DATE\ue000"
_OTHER_MODELS_CONTROL = re.compile(r"<[|\uff5c][^\s<>]{1,40}>|<start_of_turn>|\[INST\]")


class ChatReader:
    """The template renders a chat of placeholders, which gives the text that stands between the messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pattern = functools.cache(self._pattern_of)

    def read(self, prompt: str) -> str | list[Message]:
        """A prompt that no template has rendered stays plain text."""
        for opening in ((), ("system",)):
            if messages := self._longest_chat(prompt, opening):
                return messages
        text = prompt.removeprefix(self._tokenizer.pretrained.bos_token or "")
        if self._tokenizer.has_controls(text) or _OTHER_MODELS_CONTROL.search(text):
            raise InputError(
                f"The prompt isn't a chat in the template of {self._tokenizer.source}. Name the policy in --policy, "
                f"and another template in --policy-chat-template. It starts: {prompt!r:.200}"
            )
        return text

    def _longest_chat(self, prompt: str, opening: tuple[str, ...]) -> list[Message] | None:
        """A chat of one turn matches a longer one too, with the other turns inside its text."""
        messages = None
        for earlier_exchanges in range(MAX_TURNS // 2):
            roles = (*opening, *("user", "assistant") * earlier_exchanges, "user")
            pattern = self._pattern(roles)
            match = pattern and pattern.fullmatch(prompt)
            if not match:
                break
            messages = [{"role": role, "content": text} for role, text in zip(roles, match.groups(), strict=True)]
        return messages

    def _pattern_of(self, roles: tuple[str, ...]) -> re.Pattern[str] | None:
        """None if the template can't render such a chat."""
        if not self._tokenizer.pretrained.chat_template:
            return None
        chat = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            rendered = self._tokenizer.chat(chat, strftime_now=lambda _: _DATE)
        except jinja2.TemplateError:
            return None
        # The dataset may have been rendered on another day.
        first, *pieces = (re.escape(piece).replace(_DATE, r"[^\n]{1,40}?") for piece in rendered.split(_CONTENT))
        if len(pieces) != len(roles):
            return None
        # Each message ends at the first place where it can, and without backtracking, so that matching is linear.
        middle = (f"(?>(.*?){piece})" for piece in pieces[:-1])
        return re.compile("".join(itertools.chain([first], middle, [f"(.*){pieces[-1]}"])), re.DOTALL)
