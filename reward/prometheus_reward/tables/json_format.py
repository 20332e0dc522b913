"""Records from JSON Lines, or from one JSON array."""

import json
from collections.abc import Iterable

import ijson

from prometheus_reward.errors import InputError
from prometheus_reward.tables.records import NOT_UTF8, Record, Records, bad_row, has_undecodable_bytes


def parse_json_lines(lines: Iterable[str]) -> Records:
    """Line by line, since ijson's `multiple_values` can't go on after a bad row."""
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.
        if line.rstrip() == "{":
            raise InputError(f"Line {number} starts an object over several lines. Put one on each line, or all in [ ].")
        if line.strip():
            yield f"line {number}", _parse_line(line)


def parse_json_array(chunks: Iterable[str]) -> Records:
    stream = ijson.from_iter(chunk.encode() for chunk in chunks)
    number = 0
    try:
        for number, item in enumerate(ijson.items(stream, "item"), 1):
            # Turn ijson's Decimals into floats. Its own `use_float` would refuse integers over 64 bits.
            with_floats = json.loads(json.dumps(item, default=float))
            yield f"row {number}", _record(with_floats)
    except UnicodeError as error:
        raise InputError(f"Can't read the JSON after row {number}: {NOT_UTF8}.") from error
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The JSON is invalid after row {number} ({cause}). Mend it, or use JSON Lines.") from error


def _parse_line(line: str) -> Record:
    if has_undecodable_bytes(line):
        return bad_row(NOT_UTF8)
    try:
        return _record(json.loads(line))
    except (ValueError, RecursionError) as error:
        return bad_row(f"it isn't valid JSON ({getattr(error, 'msg', error)})")


def _record(item: object) -> Record:
    if isinstance(item, dict):
        return item
    return bad_row(f"it must be a JSON object, not {item!r:.40}")
