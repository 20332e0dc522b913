"""The records that every file format is parsed into, and the rows that a job gets."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure

Record = dict[str, Any] | Failure
"""A row under the user's column names, or a failure that says why it can't be read."""
Records = Iterator[tuple[str, Record]]
"""A stream of records, each with its position, such as "line 3" or "row 3"."""

MAX_ROW_CHARACTERS = 64 * 2**20
NOT_UTF8 = "it isn't UTF-8 text; save the file as UTF-8"


@dataclass(frozen=True)
class Row:
    position: str
    given: dict[str, Any]
    """The row as the user wrote it."""
    values: dict[str, Any]
    """The cells that the job wants, under our column names."""
    error: str | None = None
    consumed: frozenset[str] = frozenset()
    """The user's columns that went into the prompt, its tools and options, and the completions."""
    per_completion: frozenset[str] = frozenset()
    """In a long table, the other columns that list a value for each completion."""


def bad_row(cause: str) -> Failure:
    return Failure(f"bad row: {cause}")


def has_undecodable_bytes(text: str) -> bool:
    """Return whether the text has lone surrogates, which is how decoding keeps bytes that it can't read."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


as_json = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
