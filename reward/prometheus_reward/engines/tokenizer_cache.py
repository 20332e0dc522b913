"""A disk cache of what transformers computes from a tokenizer's files, so that the next process needn't import it.

`AutoTokenizer` imports torch, which takes seconds. Reading tokenizer.json instead would give other tokens: transformers
chooses a class by the model's name and config, and the class may rebuild the tokenizer. So its results are cached.

Each result is a file of its own, written atomically. That needs no lock, and works in a read-only or a network folder.
"""

import importlib.metadata
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import orjson

from prometheus_reward.engines.hub import model_file
from prometheus_reward.runtime import atomic_write, default_path, digest, digest_of_files, key_of

_MAX_BYTES = 256 * 2**20
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "sentencepiece", "protobuf", "tiktoken", "mistral-common")
_OUR_CODE = Path(__file__).parents[1]
_LARGEST_FILE = 128 * 2**20  # Gemma's tokenizer.json, among the largest, has 32 MiB.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


class TokenizerCache:
    """The cached results of one tokenizer. A cache that can't be read or written only costs time."""

    def __init__(self, source: str, revision: str | None, *other_arguments: object) -> None:
        self._source, self._revision = source, revision
        self._identity: bytes | None = None
        if "transformers" in sys.modules:  # The slow import has already happened.
            return
        with suppress(OSError):
            self._files = self._version_of_files()
            if self._files is not None:
                self._identity = key_of([source, self._files, other_arguments, _version_of_code()])

    def get[T](self, question: object, compute: Callable[[], T]) -> T:
        """Return the cached result for `question`, or compute and cache it. Both must be JSON data."""
        if self._identity is None:
            return compute()
        path = Path(f"{default_path()}.tokenizers", f"{key_of(question, self._identity).hex()}.entry")
        with suppress(OSError):
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == _checksum(content):
                return cast(T, orjson.loads(content))
        result = compute()
        with suppress(OSError):
            # `compute` may have disabled the cache, or have read files that were changing.
            if self._identity is not None and self._version_of_files() == self._files:
                _write(path, orjson.dumps(result))
                _evict_oldest(path.parent)
        return result

    def disable(self) -> None:
        self._identity = None

    def _version_of_files(self) -> object:
        """Return a hub model's commit, or digests of a folder's possible tokenizer files. Return None if unknown."""
        folder = Path(self._source)
        if not folder.is_dir():
            config = model_file(self._source, "tokenizer_config.json", self._revision)
            return None if config is None else config.parent.name
        paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        return [(str(path), digest_of_files([path]).hex()) for path in paths if _may_be_tokenizer_file(path)]


def _may_be_tokenizer_file(path: Path) -> bool:
    return path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and path.stat().st_size <= _LARGEST_FILE


def _version_of_code() -> dict[str, str]:
    versions = {"ours": digest_of_files(sorted(_OUR_CODE.rglob("*.py"))).hex()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


def _checksum(content: bytes) -> bytes:
    return digest(content).hex().encode()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The draft gets a folder of its own, since another process may be writing the same entry.
    with tempfile.TemporaryDirectory(dir=path.parent) as own_folder, atomic_write(path, Path(own_folder)) as draft:
        draft.write_bytes(_checksum(content) + b"\n" + content)


def _evict_oldest(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob("*.entry"), key=lambda each: each.stat().st_mtime, reverse=True):
        total += path.stat().st_size
        if total > _MAX_BYTES:
            path.unlink()
