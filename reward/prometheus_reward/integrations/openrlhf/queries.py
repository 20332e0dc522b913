"""From OpenRLHF's `query`, the decoded tokens of prompt and completion, to the conversation and the answer.

Turns are looked for in the prompt alone, which comes separately. All that follows it is one reply, whatever it holds.
"""

import functools
from dataclasses import dataclass

from prometheus_reward.engines import CompletionReader, PolicyPrompt, Tokenizer
from prometheus_reward.errors import InputError
from prometheus_reward.integrations.openrlhf.chats import ChatReader
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import Conversation, Message, checked, require_unicode

_ANCHOR = 16  # Characters at the prompt's end, by which to find it where its start was cut off.


@dataclass(frozen=True)
class _Prompt:
    shown: PolicyPrompt
    last_ids: list[int]
    as_decoded: str
    """Tokenizing and decoding may change its spaces and accents."""


class QueryReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        self._chats = ChatReader(tokenizer)
        self._completions = CompletionReader(tokenizer.pretrained)
        self._prompt = functools.lru_cache(maxsize=1024)(self._read_prompt)  # A prompt comes once for each sample.

    def read(self, query: str, prompt_text: str) -> tuple[str | list[Message], Sampled]:
        require_unicode(prompt_text, "The prompt")
        prompt = self._prompt(prompt_text)
        completion = _after_prompt(query, prompt_text, prompt.as_decoded)
        written = self._completions.without_controls(completion, self._completions.kept_controls(prompt.shown))

        def answer() -> Conversation:
            return self._completions.read(prompt.shown, prompt.last_ids, written, finished=True).answer

        return prompt.shown.prompt, Sampled(completion, checked("completion", answer))

    def _read_prompt(self, text: str) -> _Prompt:
        ids = self._pretrained(text, add_special_tokens=False)["input_ids"]
        as_decoded = self._pretrained.decode(ids, skip_special_tokens=False)
        return _Prompt(PolicyPrompt(self._chats.read(text)), ids[-256:], as_decoded)


def _after_prompt(query: str, *spellings: str) -> str:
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
