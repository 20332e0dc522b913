"""A user's rows, with the columns that a job needs under our names."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import split_prompt
from prometheus_reward.tables.columns import Columns
from prometheus_reward.tables.records import Record
from prometheus_reward.tables.sources import open_source

_ROWS_TO_PEEK = 100


@dataclass(frozen=True)
class Row:
    position: str
    given: dict[str, Any]
    """As the user wrote it."""
    values: dict[str, Any]
    """The wanted columns, by our names."""
    error: str | None = None
    consumed: frozenset[str] = frozenset()
    """The user's columns that went into the prompt, its tools and options, and the completions."""


@dataclass(frozen=True)
class Table:
    rows: Iterator[Row]
    form: Sequence[str]
    """The first of the job's forms that the table has."""
    names: list[str]
    """The columns of the first rows."""
    found: dict[str, str]
    """From our name for a column to the table's."""
    length: int | None
    types: Mapping[str, Any]
    """The Arrow types, where the source has them."""
    reading: list[str]
    """Sentences that say how the columns were read, for a summary."""


def open_table(source: str, columns: Columns, split: str | None = None, subset: str | None = None) -> Table:
    """From a file, a saved `datasets` folder, a hub dataset, or "-" for standard input."""
    opened = open_source(source, columns.header_score, split, subset)
    head = list(itertools.islice(opened.records, _ROWS_TO_PEEK))
    names = _column_names(source, head)
    found = columns.find(names)
    if missing := columns.missing(found):
        raise InputError(
            f"{source} has no column {columns.mapping.get(missing[0], missing[0])!r}. Its columns are: "
            f"{', '.join(names):.500}. Map one with --column {missing[0]}=NAME."
        )
    form = columns.first_form(found)
    assert form is not None
    rows = _rows(itertools.chain(head, opened.records), columns, form)
    reading = [f"Read {column} from {name!r}." for column, name in found.items()]
    return Table(rows, form, names, found, opened.length, opened.types, reading)


def _column_names(source: str, head: list[tuple[str, Record]]) -> list[str]:
    names = [name for _, record in head if not isinstance(record, Failure) for name in record]
    if names:
        return list(dict.fromkeys(names))
    for position, record in head:
        if isinstance(record, Failure):
            raise InputError(f"{source} has no usable rows. {position}: {record.message}.")
    raise InputError(f"{source} has no usable rows.")


def _rows(records: Iterable[tuple[str, Record]], columns: Columns, form: Sequence[str]) -> Iterator[Row]:
    # Each JSON row may spell its keys in its own way, but most repeat those of the row before.
    find = functools.lru_cache(maxsize=64)(columns.find)
    for position, record in records:
        if isinstance(record, Failure):
            yield Row(position, {}, {}, record.message)
        else:
            found = find(tuple(record))
            values = {column: record[name] for column, name in found.items()}
            if "chosen" in form:
                pair = ("prompt", "chosen", "rejected")
                values |= zip(pair, split_prompt(*map(values.get, pair)), strict=True)
            consumed = frozenset(name for column, name in found.items() if column not in columns.optional)
            yield Row(position, record, values, consumed=consumed)
