"""Writing rows as JSON Lines or Parquet."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.runtime import atomic_write
from prometheus_reward.tables.parquet_format import write_parquet
from prometheus_reward.tables.records import as_json


def check_output(output: str) -> None:
    if output != "-" and Path(output).suffix.lower() not in (".jsonl", ".ndjson", ".parquet"):
        raise InputError(f"The output must end in .jsonl or .parquet, or be - for standard output, not {output}.")


def write_table(rows: Iterable[dict[str, Any]], path: Path) -> None:
    """Write the rows in the format of the path's suffix. The file appears only when it is complete."""
    with atomic_write(path) as draft:
        write_rows(rows, draft, path.name, types={})


def write_rows(rows: Iterable[dict[str, Any]], draft: Path | None, output: str, types: Mapping[str, Any]) -> None:
    """Write the rows to `draft` in the format of the suffix of `output`, or without a draft to standard output.

    `types` are Arrow types that Parquet columns should keep.
    """
    if draft is None:
        _write_json_lines(rows, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    with draft.open("wb") as file:
        if Path(output).suffix.lower() == ".parquet":
            write_parquet(rows, file, draft.parent, types)
        else:
            _write_json_lines(rows, file)


def _write_json_lines(rows: Iterable[dict[str, Any]], file: IO[bytes]) -> None:
    file.writelines(f"{as_json(row)}\n".encode(errors="backslashreplace") for row in rows)
