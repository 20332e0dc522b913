"""Opening a user's rows, wherever they are: a file, standard input, a saved dataset or the hub."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.tables import text_formats
from prometheus_reward.tables.csv_format import HeaderScore
from prometheus_reward.tables.parquet_format import read_parquet
from prometheus_reward.tables.records import Records

_TEXT_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": None}
_SPREADSHEETS = (".xlsx", ".xls")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass(frozen=True)
class Contents:
    records: Records
    length: int | None = None
    types: Mapping[str, Any] = field(default_factory=dict)
    """The Arrow types, where the source has them."""
    is_csv: bool = False
    """Whether the source is CSV or TSV, in which every cell is text."""


def open_source(source: str, header_score: HeaderScore, split: str | None, subset: str | None) -> Contents:
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    has_file_suffix = suffix in (*_TEXT_FORMATS, *_SPREADSHEETS, ".parquet")
    is_on_hub = not path.exists() and not has_file_suffix and _HUB_NAME.fullmatch(source)
    if path.is_dir() or is_on_hub:
        return _open_dataset(source, path, split, subset)
    if split or subset:
        raise InputError(f"{source} is a single file, which has no splits or subsets.")
    if suffix in _SPREADSHEETS:
        raise InputError(f"{source} is a spreadsheet. Save it as CSV UTF-8.")
    try:
        if suffix == ".parquet":
            rows, length, types = read_parquet(path)
            return Contents(_numbered(rows), length, types)
        text = text_formats.decode(_open_bytes(source, path))
        format_, records = text_formats.parse(text, _TEXT_FORMATS.get(suffix), header_score)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {source}: {getattr(error, 'strerror', None) or error}.") from error
    return Contents(_text_records(source, text, records), is_csv=format_ != "json")


def _open_bytes(source: str, path: Path) -> IO[bytes] | gzip.GzipFile:
    if source == "-":
        return sys.stdin.buffer
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    return path.open("rb")


def _text_records(source: str, text: IO[str], records: Records) -> Records:
    try:
        with text:
            yield from records
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{source} is damaged: {error}.") from error


def _open_dataset(source: str, path: Path, split: str | None, subset: str | None) -> Contents:
    import datasets

    try:
        # `load_dataset` never gets a folder, since it would change the types of the text in its files.
        data = datasets.load_from_disk(path) if path.is_dir() else datasets.load_dataset(source, subset, split=split)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{source} is no file, saved dataset or hub dataset that can be read ({cause})") from error
    if isinstance(data, Mapping):
        if not split and len(data) == 1:
            [split] = data
        if split not in data:
            raise InputError(f"{source} has the splits {', '.join(data)}. Choose one with --split.")
        data = data[split]
    # `datasets` decodes the values of its extension types, so those types no longer describe the rows.
    types = {column.name: column.type for column in data.features.arrow_schema if "extension" not in str(column.type)}
    return Contents(_numbered(data.with_format(None)), len(data), types)


def _numbered(rows: Iterable[dict[str, Any]]) -> Records:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
