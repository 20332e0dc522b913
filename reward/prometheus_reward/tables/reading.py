"""Opening a user's rows, wherever they are, and finding the columns that a job needs."""

import functools
import gzip
import itertools
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS
from prometheus_reward.tables import text_formats
from prometheus_reward.tables.text_formats import Records

_TEXT_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": None}
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_SHARED = (*RUBRIC_COLUMNS, *REFERENCE_COLUMNS)
_ROWS_TO_PEEK = 100
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Columns:
    """The columns that a job reads."""

    forms: Sequence[Sequence[str]]
    """The sets of columns that it can work from. The first that the table has is used."""
    mapping: Mapping[str, str] = field(default_factory=dict)
    """The user's names for them."""
    optional: Sequence[str] = _SHARED

    def __post_init__(self) -> None:
        if unknown := self.mapping.keys() - self.wanted:
            raise InputError(f"There is no column {unknown.pop()!r} to map. Map one of: {', '.join(self.wanted)}.")

    @staticmethod
    def mapped(forms: Sequence[Sequence[str]], pairs: Sequence[str], optional: Sequence[str] = _SHARED) -> "Columns":
        """With the user's names given as prompt=question."""
        if odd := next((pair for pair in pairs if "=" not in pair), None):
            raise InputError(f"Write --column as OURS=YOURS, such as prompt=question, not {odd!r}.")
        return Columns(forms, dict(pair.split("=", 1) for pair in pairs), optional)

    @functools.cached_property
    def wanted(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.forms, self.optional)))

    def header_score(self, names: Iterable[str]) -> int:
        """How much a line looks like the header. All lines that would do score alike, so that the first is taken."""
        found = self.find(names).keys()
        return len(self.wanted) + 1 if any(found >= set(form) for form in self.forms) else len(found)

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Each wanted column's name among `names`, whatever its letter case and spacing."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(_plain(name), []).append(name)
        found = {}
        for column in self.wanted:
            name = self.mapping.get(column, column)
            if column not in self.mapping and name in self.mapping.values():
                continue
            matches = spellings.get(_plain(name), [])
            if name not in matches and len(matches) > 1:
                raise InputError(f"Both {matches[0]!r} and {matches[1]!r} could be {column}. Choose with --column.")
            if matches:
                found[column] = name if name in matches else matches[0]
        return found


@dataclass(frozen=True)
class Row:
    position: str
    given: dict[str, Any]
    """As the user wrote it."""
    values: dict[str, Any]
    """The wanted columns, by our names."""
    error: str | None = None


@dataclass(frozen=True)
class Table:
    rows: Iterator[Row]
    form: Sequence[str]
    names: list[str]
    """The columns of the first rows."""
    found: dict[str, str]
    length: int | None
    types: Mapping[str, Any]
    """The Arrow types, where the source has them."""


@dataclass(frozen=True)
class _Source:
    records: Records
    length: int | None = None
    types: Mapping[str, Any] = field(default_factory=dict)


def open_table(source: str, columns: Columns, split: str | None = None, subset: str | None = None) -> Table:
    """From a file, a saved `datasets` folder, a hub dataset, or "-" for standard input."""
    opened = _open(source, columns, split, subset)
    head = list(itertools.islice(opened.records, _ROWS_TO_PEEK))
    names = list({name: None for _, record in head if isinstance(record, dict) for name in record})
    if not names:
        cause = next((f" {at}: {record.message}." for at, record in head if isinstance(record, Failure)), "")
        raise InputError(f"{source} has no usable rows.{cause}")
    found = columns.find(names)
    missing = min(([c for c in (*form, *columns.mapping) if c not in found] for form in columns.forms), key=len)
    if missing:
        raise InputError(
            f"{source} has no column {columns.mapping.get(missing[0], missing[0])!r}. Its columns are: "
            f"{', '.join(names):.500}. Map one with --column {missing[0]}=NAME."
        )
    form = next(form for form in columns.forms if found.keys() >= set(form))
    find = functools.lru_cache(maxsize=64)(columns.find)

    def row(position: str, record: dict[str, Any] | Failure) -> Row:
        if isinstance(record, Failure):
            return Row(position, {}, {}, record.message)
        return Row(position, record, {column: record[name] for column, name in find(tuple(record)).items()})

    rows = itertools.starmap(row, itertools.chain(head, opened.records))
    return Table(rows, form, names, found, opened.length, opened.types)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _open(source: str, columns: Columns, split: str | None, subset: str | None) -> _Source:
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_file_name = suffix in (*_TEXT_FORMATS, ".parquet", ".xlsx", ".xls")
    if path.is_dir() or (not path.exists() and not is_file_name and _HUB_NAME.fullmatch(source)):
        return _dataset(source, path, split, subset)
    if split or subset:
        raise InputError(f"{source} is a single file, which has no splits or subsets.")
    if suffix in (".xlsx", ".xls"):
        raise InputError(f"{source} is a spreadsheet. Save it as CSV UTF-8.")
    try:
        if suffix == ".parquet":
            return _parquet(path)
        opener: Any = gzip.open if path.suffix == ".gz" else open
        text = text_formats.decoded(sys.stdin.buffer if source == "-" else opener(path, "rb"))
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {source}: {getattr(error, 'strerror', None) or error}.") from error

    def records() -> Records:
        try:
            with text:
                yield from text_formats.records(text, _TEXT_FORMATS.get(suffix), columns.header_score)
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise InputError(f"{source} is damaged: {error}.") from error

    return _Source(records())


def _parquet(path: Path) -> _Source:
    from pyarrow import parquet

    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    return _arrow(file.iter_batches(_ROWS_AT_ONCE), file.metadata.num_rows, file.schema_arrow)


def _dataset(source: str, path: Path, split: str | None, subset: str | None) -> _Source:
    import datasets

    try:
        # A folder of loose files is not for `load_dataset`, which would retype their text.
        data = datasets.load_from_disk(path) if path.is_dir() else datasets.load_dataset(source, subset, split=split)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{source} is no file, saved dataset or hub dataset that can be read ({cause})") from error
    if isinstance(data, Mapping):
        split = split or (next(iter(data)) if len(data) == 1 else None)
        if split not in data:
            raise InputError(f"{source} has the splits {', '.join(data)}. Choose one with --split.")
        data = data[split]
    batches = (
        [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        for batch in data.with_format(None).iter(_ROWS_AT_ONCE)
    )
    schema = data.features.arrow_schema
    plain = {each.name: each.type for each in schema if "extension" not in str(each.type)}
    return _Source(_numbered(batches), len(data), plain)


def _arrow(batches: Iterable[Any], length: int, schema: Any) -> _Source:
    types = {each.name: each.type for each in schema}
    return _Source(_numbered(batch.to_pylist() for batch in batches), length, types)


def _numbered(batches: Iterable[list[dict[str, Any]]]) -> Records:
    return ((f"row {number}", row) for number, row in enumerate(itertools.chain.from_iterable(batches), 1))
