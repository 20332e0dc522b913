"""JSON from users' files, with a limit on its depth, and paths into it."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 100
"""Far below Python's recursion limit, so that what was read can also be written, pickled and hashed."""


def parse_json(text: str) -> Any:
    """Raises `ValueError` for text that is invalid or too deep."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if is_deeper_than(_MAX_DEPTH, value):
        raise ValueError("it is nested too deeply")
    return value


def decoded(value: Any) -> Any:
    """What a cell holds as JSON text. Any other cell comes back as it is."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def unpacked(value: Any) -> Any:
    """The list or the mapping that a cell holds as JSON text, as an array or as a tuple. Others stay as they are."""
    if isinstance(value, str):
        return decoded(value) if value.lstrip().startswith(("[", "{")) else value
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def at_path(value: Any, path: str, if_no_key: Any = None) -> Any:
    """What a path such as `input.messages.0` leads to, or None. A key that itself has dots wins over a path.

    `if_no_key` is returned where a value on the way is there, but lacks the next key or index.
    """
    value = unpacked(value)
    first, dot, rest = path.partition(".")
    if isinstance(value, Mapping) and path:
        by_name = {normalized(str(key)): cell for key, cell in value.items()} | dict(value)
        if path in by_name or normalized(path) in by_name:
            return by_name.get(path, by_name.get(normalized(path)))
        if normalized(first) not in by_name:
            return if_no_key
        inner = by_name.get(first, by_name[normalized(first)])
    elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", first) and -len(value) <= int(first) < len(value):
        inner = value[int(first)]
    else:
        return None if value is None else if_no_key
    return at_path(inner, rest, if_no_key) if dot else inner


@functools.lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """A column's name without differences in letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_deeper_than(levels: int, value: Any) -> bool:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list):
        return False
    if levels == 0:
        return True
    for item in value:  # noqa: SIM110 (this runs for every row, and a generator is slower)
        if type(item) is not str and is_deeper_than(levels - 1, item):
            return True
    return False
