"""Parsers for JSON Lines, JSON and CSV. Each yields a record or a `Failure`, with its position."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import IO, Any

import ijson

from prometheus_reward.errors import Failure, InputError

Records = Iterator[tuple[str, dict[str, Any] | Failure]]

MAX_ROW_CHARACTERS = 64 * 2**20
_HEADER_LINES = 30
_SEPARATORS = {"csv": ",\t;|", "tsv": "\t,;|"}  # The first is taken where the header has only one column.
_NOT_UTF8 = "it isn't UTF-8 text; save the file as UTF-8"


def decoded(stream: Any) -> IO[str]:
    # Undecodable bytes are kept as surrogates, so that they cost only their own row.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape", newline="")


def records(text: IO[str], format_: str | None, header_score: Callable[[list[str]], int]) -> Records:
    """`format_` is "json", "csv" or "tsv". Without one, the first character tells."""
    start = ""
    while not start.strip() and (character := text.read(1)):
        start += character
    format_ = format_ or ("json" if start.strip() in ("[", "{") else "tsv")
    if format_ == "json" and start.strip() == "[":
        return _json_array(text)
    lines = _lines(start, text)
    return _json_lines(lines) if format_ == "json" else _csv(lines, _SEPARATORS[format_], header_score)


def _lines(start: str, text: IO[str]) -> Iterator[str]:
    first = io.StringIO(start + text.readline(MAX_ROW_CHARACTERS), newline="")
    for line in itertools.chain(first, iter(lambda: text.readline(MAX_ROW_CHARACTERS), "")):
        if len(line) >= MAX_ROW_CHARACTERS:
            raise InputError(f"A line has over {MAX_ROW_CHARACTERS:,} characters. Is the file one row a line?")
        yield line


def _json_lines(lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # Files joined with `cat` keep theirs.
        if line.rstrip() == "{":
            raise InputError(f"Line {number} starts an object over several lines. Put one on each line, or all in [ ].")
        if not line.strip():
            continue
        try:
            yield f"line {number}", _record(json.loads(line)) if _is_unicode(line) else Failure(f"bad row: {_NOT_UTF8}")
        except (ValueError, RecursionError) as error:
            yield f"line {number}", Failure(f"bad row: it isn't valid JSON ({getattr(error, 'msg', error)})")


def _json_array(text: IO[str]) -> Records:
    chunks = itertools.chain([b"["], iter(lambda: text.read(65536).encode(), b""))
    stream = SimpleNamespace(read=lambda size: next(chunks, b"") if size else b"")
    number = 0
    try:
        for number, item in enumerate(ijson.items(stream, "item"), 1):
            # ijson gives Decimals; its `use_float` would refuse integers over 64 bits.
            yield f"row {number}", _record(json.loads(json.dumps(item, default=float)))
    except UnicodeError as error:
        raise InputError(f"Can't read the JSON after row {number}: {_NOT_UTF8}.") from error
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The JSON is invalid after row {number} ({cause}). Mend it, or use JSON Lines.") from error


def _record(item: object) -> dict[str, Any] | Failure:
    return item if isinstance(item, dict) else Failure(f"bad row: it must be a JSON object, not {item!r:.40}")


def _csv(lines: Iterator[str], separators: str, header_score: Callable[[list[str]], int]) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not head:
        return

    def cells(line: int, separator: str) -> list[str]:
        return next(csv.reader(head[line : line + 1], delimiter=separator, skipinitialspace=True), [])

    # The header is the first line with the best score, which also tells the separator.
    skipped, separator = max(
        itertools.product(range(len(head)), separators),
        key=lambda choice: (header_score(cells(*choice)), -choice[0], len(cells(*choice))),
    )
    header = cells(skipped, separator)
    if doubled := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"The header has {doubled.pop()!r} twice. Rename one.")
    padded = f'{separator} "' in head[skipped] or all(
        f"{separator} {name}" in head[skipped] for name in header[1:] or ["-"]
    )
    body = itertools.chain(head[skipped + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=padded)
    while True:
        position = f"line {skipped + reader.line_num + 2}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            if position != (last := f"line {skipped + reader.line_num + 1}"):
                raise InputError(f"The quotes from {position} to {last} don't pair up ({error}). Mend them.") from error
            yield position, Failure(f"bad row: its quotes don't pair up ({error})")
            continue
        if row is None:
            return
        breaks, inner = (sum(cell.count(mark) for cell in row) for mark in ("\n", separator))
        if separator == "\t" and inner and inner == breaks * (len(header) - 1):
            raise InputError(
                f"A quote at {position} swallows the rows after it. Save the file with quoting, or as JSON."
            )
        if any(cell.strip() for cell in row) and row != header:
            yield position, _csv_record(header, row)


def _csv_record(header: list[str], row: list[str]) -> dict[str, Any] | Failure:
    if any(row[len(header) :]):
        return Failure(
            f"bad row: it has {len(row)} cells for {len(header)} columns; quote text that holds the separator"
        )
    if not all(map(_is_unicode, row)):
        return Failure(f"bad row: {_NOT_UTF8}")
    record = {name: cell for name, cell in zip(header, row, strict=False) if name}
    # pandas writes its index under no name, and Excel adds empty columns.
    return record | {
        f"column_{i}": cell for i, (name, cell) in enumerate(zip(header, row, strict=False), 1) if cell and not name
    }


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
