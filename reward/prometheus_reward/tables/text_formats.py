"""Decoding a text file, and handing it to the parser for its format.

pyarrow's JSON and CSV readers don't fit: they infer types, fail a whole block for one bad value, and count rows where
users need line numbers.
"""

import io
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.tables.csv_format import HeaderScore, parse_csv
from prometheus_reward.tables.json_format import parse_json_array, parse_json_lines
from prometheus_reward.tables.records import MAX_ROW_CHARACTERS, Records

_SEPARATORS = {"csv": ",\t;|", "tsv": "\t,;|"}  # The first is taken where the header has only one column.
_CHUNK_CHARACTERS = 2**20


def decode(stream: Any) -> IO[str]:
    # Undecodable bytes are kept as surrogates, so that they cost only their own row.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape", newline="")


def parse(text: IO[str], format_: str | None, header_score: HeaderScore) -> tuple[str, Records]:
    """The format and the records. `format_` is "json", "csv" or "tsv". Without one, the first character tells."""
    start = _read_past_whitespace(text)
    first_character = start.strip()
    if format_ is None:
        format_ = "json" if first_character in ("[", "{") else "tsv"
    if format_ != "json":
        return format_, parse_csv(_lines(start, text), _SEPARATORS[format_], header_score)
    if first_character == "[":
        return format_, parse_json_array(_chunks(first_character, text))
    return format_, parse_json_lines(_lines(start, text))


def _read_past_whitespace(text: IO[str]) -> str:
    """The leading whitespace and one more character. A pipe can't rewind, so the caller puts them back in front."""
    start = ""
    while character := text.read(1):
        start += character
        if not character.isspace():
            break
    return start


def _chunks(start: str, text: IO[str]) -> Iterator[str]:
    yield start
    while chunk := text.read(_CHUNK_CHARACTERS):
        yield chunk


def _lines(start: str, text: IO[str]) -> Iterator[str]:
    """With a limit on their length, since iterating over `text` would load a file without line breaks whole."""
    first_lines = io.StringIO(start + text.readline(MAX_ROW_CHARACTERS), newline="")
    other_lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS), "")
    for line in itertools.chain(first_lines, other_lines):
        if len(line) >= MAX_ROW_CHARACTERS:
            raise InputError(f"A line has over {MAX_ROW_CHARACTERS:,} characters. Is the file one row a line?")
        yield line
