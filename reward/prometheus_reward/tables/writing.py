"""Writing rows as JSON Lines or Parquet."""

import base64
import json
import pickle
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.runtime import atomic_write, in_batches

_ROWS_A_GROUP = 2048


def check_output(output: str) -> None:
    if output != "-" and Path(output).suffix.lower() not in (".jsonl", ".ndjson", ".parquet"):
        raise InputError(f"The output must end in .jsonl or .parquet, or be - for standard output, not {output}.")


def write_table(rows: Iterable[dict[str, Any]], path: Path) -> None:
    """In the format of the path's suffix. The file appears only when it is whole."""
    with atomic_write(path) as draft:
        write_rows(rows, draft, path.name, types={})


def write_rows(rows: Iterable[dict[str, Any]], draft: Path | None, output: str, types: Mapping[str, Any]) -> None:
    """To `draft`, or without one to standard output, in the format of the suffix of `output`.

    `types` are Arrow types that Parquet columns should keep.
    """
    if draft is None:
        _write_json_lines(rows, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    with draft.open("wb") as file:
        if Path(output).suffix.lower() == ".parquet":
            _write_parquet(rows, file, draft.parent, types)
        else:
            _write_json_lines(rows, file)


def _write_json_lines(rows: Iterable[dict[str, Any]], file: IO[bytes]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
    file.writelines(f"{encode(row)}\n".encode(errors="backslashreplace") for row in rows)


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _write_parquet(rows: Iterable[dict[str, Any]], file: IO[bytes], scratch: Path, types: Mapping[str, Any]) -> None:
    """In two passes: Parquet wants every column's type first, and a column may be empty until the last row."""
    import pyarrow as pa
    from pyarrow import parquet

    with tempfile.TemporaryFile(dir=scratch) as spool:
        schema, groups = pa.schema([]), 0
        for group in in_batches(rows, _ROWS_A_GROUP):
            for name in {name: None for row in group for name in row}:
                try:
                    kind = types.get(name) or pa.array([row.get(name) for row in group]).type
                    schema = pa.unify_schemas([schema, pa.schema({name: kind})], promote_options="permissive")
                except (pa.ArrowException, OverflowError, UnicodeError) as error:
                    raise InputError(f"Parquet can't hold the values of {name!r} ({error}). Write .jsonl.") from error
            pickle.dump(group, spool)
            groups += 1
        spool.seek(0)
        try:
            with parquet.ParquetWriter(file, schema) as writer:
                for _ in range(groups):
                    writer.write_table(pa.Table.from_pylist(pickle.load(spool), schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"Parquet can't hold these rows ({error}). Write .jsonl.") from error
