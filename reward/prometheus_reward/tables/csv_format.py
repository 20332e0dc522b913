"""Reading records from CSV and TSV.

`csv` splits the cells. The header is found here, by the names that the job wants: `csv.Sniffer` guesses from the
frequency of characters, which prose misleads, and `csv.DictReader` can't skip title lines and drops columns of equal
name.
"""

import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_reward.errors import InputError
from prometheus_reward.tables.records import (
    MAX_ROW_CHARACTERS,
    NOT_UTF8,
    Record,
    Records,
    bad_row,
    has_undecodable_bytes,
)

HeaderScore = Callable[[list[str]], int]
"""A function that scores how much a line's cells look like the header."""

_LINES_TO_SEARCH = 30
_FENCE = "```"


@dataclass(frozen=True)
class _Header:
    line_number: int
    text: str
    separator: str

    @property
    def names(self) -> list[str]:
        return next(csv.reader([self.text], delimiter=self.separator, skipinitialspace=True), [])

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each separator, as in `prompt, completion`. If not, a leading space is text."""
        if f'{self.separator} "' in self.text:
            return True
        later_names = self.names[1:]
        return bool(later_names) and all(f"{self.separator} {name}" in self.text for name in later_names)


def parse_csv(lines: Iterator[str], separators: str, header_score: HeaderScore) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(itertools.islice(lines, _LINES_TO_SEARCH))
    if not head:
        return
    header = _find_header(head, separators, header_score)
    names = header.names
    if doubled := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"The header has {doubled.pop()!r} twice. Rename one.")
    # A table copied from a chat comes in a Markdown code fence, whose closing line is no row.
    is_fenced = any(title.startswith(_FENCE) for title in head[: header.line_number - 1])
    yield from _parse_body(itertools.chain(head[header.line_number :], lines), header, is_fenced)


def _find_header(head: list[str], separators: str, header_score: HeaderScore) -> _Header:
    """Return the line and separator with the best score. Ties go to the earlier line, then to more columns."""
    candidates = [_Header(number, text, separator) for number, text in enumerate(head, 1) for separator in separators]
    return max(candidates, key=lambda header: (header_score(header.names), -header.line_number, len(header.names)))


def _parse_body(lines: Iterator[str], header: _Header, is_fenced: bool) -> Records:
    names = header.names
    reader = csv.reader(lines, delimiter=header.separator, strict=True, skipinitialspace=header.is_padded)
    while True:
        first_line = header.line_number + reader.line_num + 1
        position = f"line {first_line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = header.line_number + reader.line_num
            if last_line != first_line:
                raise InputError(
                    f"The quotes from {position} to line {last_line} don't pair up ({error}). Fix them."
                ) from error
            yield position, bad_row(f"its quotes don't pair up ({error})")
            continue
        if header.separator == "\t" and _holds_whole_rows(cells, len(names)):
            raise InputError(
                f"A quote at {position} swallows the rows after it. Save the file with quoting, or as JSON."
            )
        is_blank = not any(cell.strip() for cell in cells)
        is_header = cells == names  # Files joined with `cat` repeat it.
        is_fence = is_fenced and cells == [_FENCE]
        if not (is_blank or is_header or is_fence):
            yield position, _record(names, cells)


def _holds_whole_rows(cells: list[str], columns: int) -> bool:
    """Return whether the cells hold one row's worth of tabs for each of their line breaks.

    TSV is often written without quoting. Two stray quotes then turn all the rows between them into one cell.
    """
    text = "".join(cells)
    tabs = text.count("\t")
    return tabs > 0 and tabs == text.count("\n") * (columns - 1)


def _record(names: list[str], cells: list[str]) -> Record:
    if any(cells[len(names) :]):
        return bad_row(f"it has {len(cells)} cells for {len(names)} columns; quote text that holds the separator")
    if any(map(has_undecodable_bytes, cells)):
        return bad_row(NOT_UTF8)
    named, unnamed = {}, {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name:
            named[name] = cell
        elif cell:  # pandas writes its index under no name. Excel's empty columns are left out.
            unnamed[f"column_{number}"] = cell
    return named | unnamed
