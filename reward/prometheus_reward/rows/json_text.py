"""JSON from users' files, with a limit on its depth."""

import json
from typing import Any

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
