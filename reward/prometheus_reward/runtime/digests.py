"""Digests of content. Caches and run folders store them, so the algorithms must not change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
import xxhash


def digest(content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content)


def short_digest(content: bytes, seed: int = 0) -> int:
    """Return a 64-bit digest, which is enough to group or order things by their content."""
    return xxhash.xxh3_64_intdigest(content, seed=seed)


def key_of(settings: object, content: bytes = b"") -> bytes:
    """Return a digest of JSON-like data, in which a dataclass counts by its fields' names and values."""
    return digest(orjson.dumps(settings, default=str) + content)


def digest_of_files(paths: Iterable[Path], suffix: bytes = b"", algorithm: Any = xxhash.xxh3_128) -> bytes:
    """Return a digest of the files' contents followed by `suffix`, read in constant memory."""
    state = algorithm()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: state)
    state.update(suffix)
    return bytes(state.digest())
