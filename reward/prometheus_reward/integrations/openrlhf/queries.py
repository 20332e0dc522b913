"""From OpenRLHF's `query`, the decoded tokens of prompt and completion, to the conversation and the answer.

Turns are looked for in the prompt alone, which comes separately. All that follows it is one reply, whatever it holds.
"""

import functools

from prometheus_reward.engines import CompletionReader, PolicyPrompt, Tokenizer
from prometheus_reward.errors import InputError
from prometheus_reward.integrations.openrlhf.chats import ChatReader
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import Conversation, Message, checked, require_unicode

_ANCHOR = 16  # Characters at the prompt's end, by which to find it where its start was cut off.
_ENDING = 512  # Characters at the prompt's end, which show whether it opens a block of reasoning.


class QueryReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        self._chats = ChatReader(tokenizer)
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
