"""Decoding a text file, and reading its records as JSON or handing them to the parser for CSV.

pyarrow's JSON and CSV readers don't fit: they infer types, fail a whole block for one bad value, and count rows where
users need line numbers.
"""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows import parse_json
from prometheus_reward.tables.csv_format import HeaderScore, parse_csv
from prometheus_reward.tables.records import (
    MAX_ROW_CHARACTERS,
    NOT_UTF8,
    Record,
    Records,
    bad_row,
    has_undecodable_bytes,
)

_SEPARATORS = {"csv": ",\t;|", "tsv": "\t,;|"}  # The first is taken where the header has only one column.
_CHUNK_CHARACTERS = 2**20
_UP_TO_PUNCTUATION = re.compile(r'(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{},])', re.DOTALL)
"""Matches up to the next bracket or comma that isn't in a string."""


def decode(stream: Any) -> IO[str]:
    # Undecodable bytes are kept as surrogates, so that they cost only their own row.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape", newline="")


def parse(text: IO[str], format_: str | None, header_score: HeaderScore) -> tuple[str, Records]:
    """Return the format ("json", "csv" or "tsv") and the records. Without `format_`, the first character decides."""
    start = _read_past_whitespace(text)
    first_character = start.strip()
    if format_ is None:
        format_ = "json" if first_character in ("[", "{") else "tsv"
    if format_ != "json":
        return format_, parse_csv(_lines(start, text), _SEPARATORS[format_], header_score)
    if first_character == "[":
        chunks = iter(lambda: text.read(_CHUNK_CHARACTERS), "")
        return format_, parse_json_array(itertools.chain("[", chunks))
    return format_, _parse_json_lines(_lines(start, text))


def _read_past_whitespace(text: IO[str]) -> str:
    """Read the leading whitespace and one more character. A pipe can't rewind, so the caller must put them back."""
    start = ""
    while character := text.read(1):
        start += character
        if not character.isspace():
            break
    return start


def _lines(start: str, text: IO[str]) -> Iterator[str]:
    """Yield lines of a limited length, since iterating over `text` would load a file without line breaks whole."""
    first_lines = io.StringIO(start + text.readline(MAX_ROW_CHARACTERS), newline="")
    other_lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS), "")
    for line in itertools.chain(first_lines, other_lines):
        if len(line) >= MAX_ROW_CHARACTERS:
            raise InputError(f"A line has over {MAX_ROW_CHARACTERS:,} characters. Is the file one row a line?")
        yield line


def _parse_json_lines(lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.
        if line.rstrip() == "{":
            raise InputError(f"Line {number} starts an object over several lines. Put one on each line, or all in [ ].")
        if not line.strip():
            continue
        try:
            record = _record(line)
        except json.JSONDecodeError as error:
            record = bad_row(f"it isn't valid JSON ({error.msg})")
        yield f"line {number}", record


def parse_json_array(chunks: Iterable[str]) -> Records:
    """Yield the records of a JSON array. Broken JSON raises, since the rows after it can't be told apart."""
    number = 0
    try:
        for item in _items(chunks):
            record = _record(item)
            number += 1
            yield f"row {number}", record
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"The JSON is invalid after row {number} ({cause}). Fix it, or use JSON Lines.") from error


def _items(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text of each item of a JSON array.

    The streaming parser ijson won't do: it stops at a NaN, which Python writes, and turns a lone surrogate into "?".
    """
    text, scanned, depth, is_closed = "", 0, 0, False
    for chunk in chunks:
        text += chunk
        start = 0
        while not is_closed and (match := _UP_TO_PUNCTUATION.match(text, scanned)):
            mark, scanned = match[1], match.end()
            if mark in "[{":
                depth += 1
            elif mark in "]}":
                depth -= 1
            is_closed = depth == 0
            if depth == 1 and mark == "[":
                start = scanned
            elif is_closed or (depth == 1 and mark == ","):
                if item := text[start : scanned - 1].strip():
                    yield item
                start = scanned
        text, scanned = text[start:], scanned - start
        if is_closed and text.strip():
            raise ValueError("there is more after the array")
        if len(text) > MAX_ROW_CHARACTERS:
            raise ValueError(f"a row has over {MAX_ROW_CHARACTERS:,} characters")
    if not is_closed:
        raise ValueError("the array isn't closed")


def _record(text: str) -> Record:
    if has_undecodable_bytes(text):
        return bad_row(NOT_UTF8)
    try:
        item = parse_json(text)
    except json.JSONDecodeError:
        raise
    except ValueError as error:  # The JSON is valid, but too deep, or has a number that is too long.
        return bad_row(f"its JSON can't be read ({error})")
    if isinstance(item, dict):
        return item
    return bad_row(f"it must be a JSON object, not {item!r:.40}")
