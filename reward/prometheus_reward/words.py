"""Encoding a word at a time, from memory: several times faster than the tokenizer, with the same ids."""

import re

import numpy as np
import tokenizers
from numpy.typing import NDArray

# Cuts only before a space that follows a visible character. SentencePiece takes U+2581 for a space.
_WORD = re.compile(r"[\s\u2581]*+[^\s\u2581]*+(?:(?! )[\s\u2581]++[^\s\u2581]*+)*+")
_MAX_WORDS, _MAX_WORD_LENGTH = 200_000, 48


def can_cut_at_words(backend: tokenizers.Tokenizer) -> bool:
    """Whether no token reaches from one word into the next."""
    if not isinstance(backend.model, tokenizers.models.BPE):
        return False
    if any(token.rstrip and not token.special for token in backend.get_added_tokens_decoder().values()):
        return False
    spaced = ([index] for token, index in backend.get_vocab().items() if re.search(".[ \u2581\u0120]", token))
    return not any(re.search(r"[^\s\ufffd] ", text) for text in backend.decode_batch(list(spaced)))


class Words(dict[str, bytes]):
    """Each word's ids, as they are in the middle of a text."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._anchors = {anchor: len(backend.encode(anchor, add_special_tokens=False)) for anchor in ("a", "\n")}

    def encode(self, text: str) -> NDArray[np.int32]:
        return np.frombuffer(b"".join(map(self.__getitem__, _WORD.findall(text))), np.int32)

    def __missing__(self, word: str) -> bytes:
        anchor = "a" if word.startswith(" ") else "\n"
        ids = self._backend.encode(anchor + word, add_special_tokens=False).ids[self._anchors[anchor] :]
        encoded = np.array(ids, np.int32).tobytes()
        if len(self) >= _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_LENGTH:
            self[word] = encoded
        return encoded
