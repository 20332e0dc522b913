"""Parsing JSON from users' files, with a limit on its depth, and following paths into it."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 100
"""This is far below Python's recursion limit, so that what was read can also be written, pickled and hashed."""


def parse_json(text: str) -> Any:
    """Parse JSON text, and raise `ValueError` if it is invalid or nested too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if is_deeper_than(_MAX_DEPTH, value):
        raise ValueError("it is nested too deeply")
    return value


def decoded(value: Any) -> Any:
    """Return the value that a cell holds as JSON text. Any other cell is returned as it is."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def unpacked(value: Any) -> Any:
    """Return the list or mapping that a cell holds as JSON text, an array or a tuple. Other cells stay as they are."""
    if isinstance(value, str):
        return decoded(value) if value.lstrip().startswith(("[", "{")) else value
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def at_path(value: Any, path: str, if_no_key: Any = None) -> Any:
    """Return the value at a path such as `input.messages.0`, or None. A key that has dots itself wins over a path.

    `if_no_key` is returned if a value on the way exists, but lacks the next key or index.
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
    """Return a column's name in lower case, with one underscore for each run of spaces, hyphens and underscores."""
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
