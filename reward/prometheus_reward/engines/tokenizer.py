"""A model's tokenizer, which tells the text that we write from the text that users bring."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from prometheus_reward.engines.hub import loading, model_file
from prometheus_reward.errors import InputError
from prometheus_reward.rows import Message
from prometheus_reward.runtime import in_batches

Tokens = NDArray[np.int32]
_TEXTS_AT_ONCE = 1024
_HIDDEN = "\uffff"  # A noncharacter, which no text needs.


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.array(ids, dtype=np.int32)


class Tokenizer:
    def __init__(self, source: str, chat_template: str | None = None) -> None:
        from transformers import AutoTokenizer

        self.source = source
        with loading(source):
            self.pretrained: Any = AutoTokenizer.from_pretrained(source)
        if chat_template is not None:
            self.pretrained.chat_template = _template_text(chat_template)
        self._with_controls = self.pretrained.backend_tokenizer
        _restore_merge_order(self._with_controls, source)
        self._with_controls.no_truncation()
        self._with_controls.no_padding()
        self._text_only = tokenizers.Tokenizer.from_str(self._with_controls.to_str())
        self._text_only.encode_special_tokens = True
        controls = [token.content for token in self._with_controls.get_added_tokens_decoder().values() if token.special]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._newline = len(self.encode("\n"))

    def chat(self, messages: Sequence[Message]) -> str:
        """The messages in the model's own chat template, ready for its reply."""
        if not self.pretrained.chat_template:
            raise InputError(
                f"{self.source} has no chat template. Supply the one that it was trained with: pass "
                "`chat_template` (--chat-template) a Jinja file, or save it as chat_template.jinja in its folder."
            )
        return str(self.pretrained.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def encode(self, text: str) -> Tokens:
        """Text in which nothing becomes a control token."""
        return as_tokens(self._text_only.encode(text, add_special_tokens=False).ids)

    def encode_opening(self, text: str) -> Tokens:
        """The start of a chat template, control tokens included."""
        # Training added BOS to the text's tokens. Encoded as one string, some tokenizers drop the space after it.
        bos = self.pretrained.bos_token
        start = [self.pretrained.bos_token_id] if bos and text.startswith(bos) else []
        rest = text.removeprefix(bos) if start else text
        return as_tokens(start + self._with_controls.encode(rest, add_special_tokens=False).ids)

    def encode_chat(self, messages: Sequence[Message]) -> Tokens:
        """A policy's prompt as its trainers encode it, except that a control token in a message stays text."""
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return _HIDDEN

        masked = [
            {**message, "content": self._controls.sub(hide, message["content"].replace(_HIDDEN, ""))}
            if isinstance(message.get("content"), str)
            else message
            for message in messages
        ]
        first, *rest = (
            as_tokens(self._with_controls.encode(piece, add_special_tokens=False).ids)
            for piece in self.chat(masked).split(_HIDDEN)
        )
        return np.concatenate(
            [first, *(t for text, piece in zip(hidden, rest, strict=False) for t in (self.encode(text), piece))]
        )

    def encode_inner(self, texts: Sequence[str], *, controls: bool = False) -> list[Tokens]:
        """Texts that start with a word, as they are encoded in the middle of a prompt."""
        backend = self._with_controls if controls else self._text_only
        # The newline takes the space that SentencePiece puts at the start of a string.
        encoded = []
        for batch in in_batches((f"\n{text}" for text in texts), _TEXTS_AT_ONCE):
            for encoding in backend.encode_batch_fast(batch, add_special_tokens=False):
                encoded.append(as_tokens(encoding.ids)[self._newline :])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._with_controls.decode(ids, skip_special_tokens=True))

    def decode_after(self, prompt: Tokens, ids: Sequence[int]) -> str:
        """The text that `ids` add to the prompt. Decoded alone, SentencePiece would drop their first space."""
        tail = prompt[-4:].tolist()
        before, whole = self.decode(tail), self.decode([*tail, *ids])
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)


def _restore_merge_order(backend: tokenizers.Tokenizer, source: str) -> None:
    """From a bare tokenizer.model, transformers orders merges by id and not by score, which splits spaces wrongly."""
    if not isinstance(backend.model, tokenizers.models.BPE) or model_file(source, "tokenizer.json"):
        return
    if path := model_file(source, "tokenizer.model"):
        from sentencepiece import SentencePieceProcessor

        pieces, state = SentencePieceProcessor(model_file=str(path)), json.loads(backend.to_str())
        state["model"]["merges"].sort(key=lambda pair: -pieces.get_score(pieces.piece_to_id("".join(pair))))
        backend.model = tokenizers.Tokenizer.from_str(json.dumps(state)).model


def _template_text(template: str) -> str:
    if "{{" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read the chat template {template}: {error.strerror}.") from error
