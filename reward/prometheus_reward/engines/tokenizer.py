"""A model's tokenizer and chat template. Users' text never becomes a control token, and the date can be fixed."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from prometheus_reward.engines.hub import loading, model_file
from prometheus_reward.engines.tokenizer_cache import TokenizerCache
from prometheus_reward.errors import InputError
from prometheus_reward.rows import Message
from prometheus_reward.runtime import in_batches

Tokens = NDArray[np.int32]
# Real text averages far fewer, so a text that is much too long can be refused without encoding it.
MAX_CHARACTERS_PER_TOKEN = 32
TEMPLATE_CLOCK = "strftime_now"
"""The function through which a chat template reads the date."""
_TEXTS_AT_ONCE = 1024
_MARK = "\uffff"  # Encloses a placeholder for a control token. It is a noncharacter, which no text needs.
_DATE_CODES = ["%-d", "%-m", *(f"%{letter}" for letter in "YymdebBaAHMS")]


class Tokenizer:
    def __init__(
        self,
        source: str,
        chat_template: str | None = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool | None = None,
    ) -> None:
        self.source = source
        self._revision, self._trust_remote_code = revision, trust_remote_code
        self._given_template = None if chat_template is None else _template_text(chat_template)
        self.cache = TokenizerCache(source, revision, self._given_template, trust_remote_code)
        backend = self.cache.get("backend", self._serialized_backend)
        self._with_controls = tokenizers.Tokenizer.from_str(backend["json"])
        self._with_controls.encode_special_tokens = backend["encode_special_tokens"]
        self._text_only = _without_controls(self._with_controls)
        controls = [token.content for token in self._with_controls.get_added_tokens_decoder().values() if token.special]
        self.controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._newline = len(self.encode("\n"))

    @functools.cached_property
    def pretrained(self) -> Any:
        """The transformers tokenizer. It takes seconds to import, so a judge reaches it only through `cache`."""
        from transformers import AutoTokenizer

        with loading(self.source):
            pretrained = AutoTokenizer.from_pretrained(
                self.source, revision=self._revision, trust_remote_code=self._trust_remote_code
            )
        if not type(pretrained).__module__.startswith("transformers."):
            self.cache.disable()  # A model's own code may depend on anything.
        if self._given_template is not None:
            pretrained.chat_template = self._given_template
        _restore_merge_order(pretrained.backend_tokenizer, self.source, self._revision)
        pretrained.backend_tokenizer.no_truncation()
        pretrained.backend_tokenizer.no_padding()
        return pretrained

    def _serialized_backend(self) -> dict[str, Any]:
        backend = self.pretrained.backend_tokenizer
        return {"json": backend.to_str(), "encode_special_tokens": backend.encode_special_tokens}

    def vocabulary(self) -> dict[str, int]:
        return dict(self._with_controls.get_vocab())

    def all_chat_templates(self) -> str | dict[str, str] | None:
        """Return the model's chat template, or all of them by name if it has several."""
        return self.cache.get("chat templates", lambda: self.pretrained.chat_template)

    def chat_template(self, tools: Any = None) -> str:
        """Return the chat template to use. A model may have a separate one for chats with tools."""
        if not self.pretrained.chat_template:
            raise InputError(
                f"{self.source} has no chat template. Supply the one that it was trained with: pass "
                "`chat_template` (--chat-template) a Jinja file, or save it as chat_template.jinja in its folder."
            )
        return str(self.pretrained.get_chat_template(tools=tools))

    def chat(self, messages: Sequence[Message], clock: str = "", /, **template_arguments: Any) -> str:
        """Render the messages in the chat template, up to the model's reply. `clock` is from `clock_that_says`."""
        template = template_arguments.get("chat_template") or self.chat_template(template_arguments.get("tools"))
        arguments = template_arguments | {"chat_template": clock + template}
        return str(
            self.pretrained.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments)
        )

    def encode(self, text: str) -> Tokens:
        """Encode text so that nothing in it becomes a control token."""
        return as_tokens(self._text_only.encode(text, add_special_tokens=False).ids)

    def encode_opening(self, text: str) -> Tokens:
        """Encode the start of a rendered chat, with its control tokens."""
        # BOS is added as a token, as in training. Encoded with the text, some tokenizers drop the space after it.
        bos, bos_id = self.cache.get("BOS", lambda: [self.pretrained.bos_token, self.pretrained.bos_token_id])
        start = [bos_id] if bos and text.startswith(bos) else []
        rest = text.removeprefix(bos) if start else text
        return as_tokens(start + self._with_controls.encode(rest, add_special_tokens=False).ids)

    def encode_chat(self, messages: Sequence[Message], clock: str = "", /, **template_arguments: Any) -> Tokens:
        """Encode a policy's chat as its trainers do, except that a control token in the row's text stays text."""
        hidden: list[str] = []

        def placeholder(control: re.Match[str]) -> str:
            hidden.append(control[0])
            return f"{_MARK}{len(hidden) - 1}{_MARK}"

        def masked(value: Any) -> Any:
            if isinstance(value, str):
                return self.controls.sub(placeholder, value.replace(_MARK, ""))
            if isinstance(value, dict):
                return {key: masked(each) for key, each in value.items()}
            if isinstance(value, list):
                return [masked(each) for each in value]
            return value

        chat = self.chat(masked(messages), clock, **masked(template_arguments))
        pieces = []
        for i, piece in enumerate(chat.split(_MARK)):
            is_placeholder = i % 2 == 1
            if is_placeholder:
                pieces.append(self.encode(hidden[int(piece)]))
            else:
                pieces.append(as_tokens(self._with_controls.encode(piece, add_special_tokens=False).ids))
        return np.concatenate(pieces)

    def encode_plain(self, prompt: str) -> Tokens:
        """Encode a policy's plain prompt as TRL does. It may be a chat that the user has rendered, BOS included."""
        bos = self.pretrained.bos_token
        has_bos = bool(bos) and prompt.startswith(bos)
        return as_tokens(self.pretrained(prompt, add_special_tokens=not has_bos)["input_ids"])

    def encode_inner(self, texts: Sequence[str], *, controls: bool = False) -> list[Tokens]:
        """Encode texts that start with a word as they would be encoded in the middle of a prompt."""
        backend = self._with_controls if controls else self._text_only
        # SentencePiece puts a space at the start of a string. A leading newline absorbs it, and is then cut off.
        encoded = []
        for batch in in_batches((f"\n{text}" for text in texts), _TEXTS_AT_ONCE):
            for encoding in backend.encode_batch_fast(batch, add_special_tokens=False):
                encoded.append(as_tokens(encoding.ids)[self._newline :])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._with_controls.decode(ids, skip_special_tokens=True))


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.array(ids, dtype=np.int32)


def clock_that_says(expression: str) -> str:
    """Return Jinja that, put before a chat template, makes its clock return the value of a Jinja expression.

    It defines a macro, because a template's arguments can't be functions.
    """
    return f"{{%- macro {TEMPLATE_CLOCK}(format) -%}}{{{{ {expression} }}}}{{%- endmacro %}}"


def clock_stopped_at(date: datetime) -> str:
    return clock_that_says("format" + "".join(f" | replace('{each}', '{date.strftime(each)}')" for each in _DATE_CODES))


def _without_controls(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that encodes control tokens as text. It shares the vocabulary, which is slow to load."""
    copy = tokenizers.Tokenizer(backend.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, part, getattr(backend, part))
    copy.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    copy.encode_special_tokens = True
    return copy


def _restore_merge_order(backend: tokenizers.Tokenizer, source: str, revision: str | None) -> None:
    """Sort merges by score. From a bare tokenizer.model, transformers sorts them by id and splits spaces wrongly."""
    if not isinstance(backend.model, tokenizers.models.BPE) or model_file(source, "tokenizer.json", revision):
        return
    if path := model_file(source, "tokenizer.model", revision):
        from sentencepiece import SentencePieceProcessor

        pieces, state = SentencePieceProcessor(model_file=str(path)), json.loads(backend.to_str())
        state["model"]["merges"].sort(key=lambda pair: -pieces.get_score(pieces.piece_to_id("".join(pair))))
        backend.model = tokenizers.Tokenizer.from_str(json.dumps(state)).model


def _template_text(template: str) -> str:
    """Return the text of a chat template that is given as Jinja or as a file's path."""
    if "{{" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read the chat template {template}: {error.strerror}.") from error
