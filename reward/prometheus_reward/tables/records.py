"""What every format is parsed into: records, each with its position."""

from collections.abc import Iterator
from typing import Any

from prometheus_reward.errors import Failure

Record = dict[str, Any] | Failure
"""A row under the user's column names, or why it can't be read."""
Records = Iterator[tuple[str, Record]]
"""With positions such as "line 3" or "row 3"."""

MAX_ROW_CHARACTERS = 64 * 2**20
NOT_UTF8 = "it isn't UTF-8 text; save the file as UTF-8"


def bad_row(cause: str) -> Failure:
    return Failure(f"bad row: {cause}")


def has_undecodable_bytes(text: str) -> bool:
    """Decoding keeps such bytes as surrogates, which can't be encoded again."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
