"""Recovering the conversation and the answer from OpenRLHF's `query`, the decoded tokens of prompt and completion.

Turns are looked for in the prompt alone, which comes separately. All that follows it is one reply, whatever it holds.
"""

import functools
import re
from os.path import commonprefix

import jinja2

from prometheus_reward.engines import CompletionReader, PolicyPrompt, Tokenizer, clock_that_says
from prometheus_reward.errors import InputError
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import Conversation, Message, checked, require_unicode

_ANCHOR = 16  # A prompt whose start was cut off is found by this many of its last characters.
_ENDING = 512  # This many of a prompt's last characters show whether it opens a block of reasoning.
_MAX_EXCHANGES = 64
_CONTENT, _DATE = "\ue000CONTENT\ue000", "\ue000DATE\ue000"
_STARTS_LIKE_A_CHAT = re.compile(r"\s*(?:<s>|<bos>)?\s*(?:<[|\uff5c][^\s<>]{1,40}>|<start_of_turn>|\[INST\])")
_OTHER_ROLE_NAMES = {"model": "assistant", "ipython": "tool"}


class QueryReader:
    """A reader that splits a query into the prompt's messages and the completion, by the policy's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        self._chats = _ChatReader(tokenizer)
        self._completions = CompletionReader(tokenizer.pretrained)
        self._ids_of_ending = functools.lru_cache(maxsize=1024)(self._ids)  # A prompt comes once for each sample.

    def read(self, query: str, prompt_text: str) -> tuple[str | list[Message], Sampled]:
        require_unicode(prompt_text, "The prompt")
        shown = PolicyPrompt(self._chats.read(prompt_text))
        completion = self._completion(query, prompt_text)
        written = self._completions.without_controls(completion, self._completions.kept_controls(shown))

        def answer() -> Conversation:
            last_ids = self._ids_of_ending(prompt_text[-_ENDING:])
            return self._completions.read(shown, last_ids, written, finished=True).answer

        return shown.prompt, Sampled(completion, checked("completion", answer))

    def _completion(self, query: str, prompt_text: str) -> str:
        if query.startswith(prompt_text):
            return query.removeprefix(prompt_text)
        # Tokenizing and decoding may change spaces and accents. The query can hold only so much of the prompt's end.
        as_decoded = self._pretrained.decode(self._ids(prompt_text[-4 * len(query) :]), skip_special_tokens=False)
        return _after_prompt(query, prompt_text, as_decoded)

    def _ids(self, text: str) -> list[int]:
        return list(self._pretrained(text, add_special_tokens=False)["input_ids"])


def _after_prompt(query: str, *spellings: str) -> str:
    """Return the part of the query after the prompt, which may be there in any of these spellings."""
    for prompt in spellings:
        if query.startswith(prompt):
            return query.removeprefix(prompt)

    # OpenRLHF cuts a long prompt from the left, maybe inside a character. The query starts with the rest of it.
    query = query.lstrip("\ufffd ")
    for prompt in spellings:
        anchor = prompt[-_ANCHOR:]
        end = len(prompt)
        while (start := query.rfind(anchor, 0, end)) >= 0:
            end = start + len(anchor)
            if prompt.endswith(query[:end]):
                return query[end:]
            end -= 1
    raise InputError(f"The query doesn't start with its prompt, or with the end of it. It starts: {query!r:.200}")


class _ChatReader:
    """The inverse of a chat template. It learns what stands between messages by rendering a chat of placeholders."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pattern = functools.cache(self._pattern_of)

    def read(self, prompt: str) -> str | list[Message]:
        """Return the prompt's messages. A prompt that no template has rendered stays plain text."""
        usual = self._usual_chat(prompt, opening=()) or self._usual_chat(prompt, opening=("system",))
        if usual and not any(self._tokenizer.controls.search(message["content"]) for message in usual):
            return usual
        if messages := self._by_headers(prompt) or usual:
            return messages
        text = prompt.removeprefix(self._tokenizer.pretrained.bos_token or "")
        if _STARTS_LIKE_A_CHAT.match(text):
            raise InputError(
                f"The prompt isn't a chat in the template of {self._tokenizer.source}. Name the policy in --policy, "
                f"and another template in --policy-chat-template. It starts: {prompt!r:.200}"
            )
        return text

    def _usual_chat(self, prompt: str, opening: tuple[str, ...]) -> list[Message] | None:
        """Read a chat in which user and assistant take turns. Shorter patterns match it too, so the longest wins."""
        messages = None
        for earlier_exchanges in range(_MAX_EXCHANGES):
            roles = (*opening, *("user", "assistant") * earlier_exchanges, "user")
            pattern = self._pattern(roles)
            match = pattern and pattern.fullmatch(prompt)
            if not match:
                break
            messages = [{"role": role, "content": text} for role, text in zip(roles, match.groups(), strict=True)]
        return messages

    def _pattern_of(self, roles: tuple[str, ...]) -> re.Pattern[str] | None:
        pieces = self._pieces_around(roles)
        if not pieces:
            return None
        # The dataset may have been rendered on another day.
        first, *middle, last = (re.escape(piece).replace(_DATE, r"[^\n]{1,40}?") for piece in pieces)
        # Each message ends at the first place where it can, and without backtracking, so that matching is linear.
        earlier_messages = "".join(f"(?>(.*?){piece})" for piece in middle)
        return re.compile(f"{first}{earlier_messages}(.*){last}", re.DOTALL)

    def _by_headers(self, prompt: str) -> list[Message]:
        """Split a chat at its turns' headers, whatever its order of roles, template options or unfinished reply."""
        if self._header is None:
            return []
        before, *parts = self._header.split(prompt)
        messages = []
        for role, text in [("system", before), *zip(parts[::2], parts[1::2], strict=True)]:
            if content := self._tokenizer.controls.sub("", text).strip():
                messages.append({"role": _OTHER_ROLE_NAMES.get(role, role), "content": content})
        return messages if parts else []

    @functools.cached_property
    def _header(self) -> re.Pattern[str] | None:
        """The pattern of a turn's header, if the template starts each turn with a control token and the role's name."""
        pieces = self._pieces_around(("user", "assistant", "user"))
        if not pieces:
            return None
        before_reply, before_user = pieces[1:3]
        shared = commonprefix([before_reply, before_user])  # noqa: RUF071 (these are no paths)
        controls = list(self._tokenizer.controls.finditer(shared))
        if not controls or not before_user.startswith(f"{shared}user"):
            return None
        opener, closer = shared[controls[-1].start() :], before_user.removeprefix(f"{shared}user")
        return re.compile(rf"{re.escape(opener)}(\w+){re.escape(closer)}")

    def _pieces_around(self, roles: tuple[str, ...]) -> list[str]:
        """Return what the template writes before, between and after messages of these roles, or [] if it can't."""
        if not self._tokenizer.pretrained.chat_template:
            return []
        chat = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            pieces = self._tokenizer.chat(chat, clock_that_says(f"'{_DATE}'")).split(_CONTENT)
        except jinja2.TemplateError:
            return []
        return pieces if len(pieces) == len(roles) + 1 else []
