"""Reading and writing Parquet, with every value kept.

An Arrow struct gives each object the keys of all others, which changes a tool's schema or a call's arguments. A column
that no Arrow type holds exactly gets Parquet's JSON type instead, which `datasets` decodes too.
"""

import logging
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows import decoded, is_deeper_than
from prometheus_reward.runtime import in_batches
from prometheus_reward.tables.records import as_json, has_undecodable_bytes

logger = logging.getLogger(__name__)
_ROWS_PER_READ = 256
_ROWS_PER_GROUP = 2048
_MAX_DEPTH = 24  # Arrow's readers refuse a schema that is much deeper.
_Group = list[dict[str, Any]]


def read_parquet(path: Path) -> tuple[Iterator[dict[str, Any]], int, dict[str, Any]]:
    """Return a file's rows, their number, and the Arrow types of the columns that hold no JSON."""
    from pyarrow import parquet

    # With these settings pyarrow streams a row group instead of loading it whole.
    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    types = {column.name: column.type for column in file.schema_arrow}
    with_json = {name: types.pop(name) for name in list(types) if "arrow.json" in str(types[name])}
    rows = (
        row | {name: _with_json_decoded(row[name], arrow_type) for name, arrow_type in with_json.items()}
        for batch in file.iter_batches(_ROWS_PER_READ)
        for row in batch.to_pylist()
    )
    return rows, file.metadata.num_rows, types


def _with_json_decoded(value: Any, arrow_type: Any) -> Any:
    import pyarrow as pa

    if isinstance(arrow_type, pa.JsonType):
        return decoded(value)
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return {field.name: _with_json_decoded(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_decoded(item, arrow_type.value_type) for item in value]
    return value


def write_parquet(rows: Iterable[dict[str, Any]], file: IO[bytes], scratch: Path, types: Mapping[str, Any]) -> None:
    """Write the rows to `file`, keeping the Arrow `types` of the columns that have one.

    The rows wait in a temporary file in `scratch`, since Parquet needs all types first, and a column may be empty until
    the last row.
    """
    import pyarrow as pa
    from pyarrow import parquet

    with tempfile.TemporaryFile(dir=scratch) as spool:
        count = 0
        for group in in_batches(_in_valid_unicode(rows), _ROWS_PER_GROUP):
            pickle.dump(group, spool)
            count += 1

        def groups() -> Iterator[_Group]:
            spool.seek(0)
            return (pickle.load(spool) for _ in range(count))

        schema = pa.schema(_column_types(groups, types))
        try:
            with parquet.ParquetWriter(file, schema) as writer:
                for group in groups():
                    arrays = [_array([row.get(column.name) for row in group], column.type) for column in schema]
                    writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"Parquet can't hold these rows ({error}). Write .jsonl.") from error


def _column_types(groups: Callable[[], Iterator[_Group]], known: Mapping[str, Any]) -> dict[str, Any]:
    import pyarrow as pa

    types: dict[str, Any] = {}
    for _ in range(2):  # The second pass checks the early rows against the types that the late ones widened.
        for group in groups():
            for name in dict.fromkeys(name for row in group for name in row):
                if name in known:
                    types[name] = known[name]
                else:
                    types[name] = _widened(types.get(name, pa.null()), [row.get(name) for row in group])
    return types


def _widened(arrow_type: Any, values: list[Any]) -> Any:
    """Return an Arrow type that holds these values as well as those of `arrow_type`, or else the JSON type."""
    import pyarrow as pa

    if isinstance(arrow_type, pa.JsonType) or is_deeper_than(_MAX_DEPTH, values):
        return pa.json_()
    try:
        schemas = [pa.schema({"column": each}) for each in (arrow_type, pa.array(values).type)]
        [arrow_type] = pa.unify_schemas(schemas, promote_options="permissive").types
        stored = pa.array(values, arrow_type).to_pylist()
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.json_()
    if "struct<" not in str(arrow_type):
        # Arrow would read a text as a list of its letters, and true as 1.0.
        is_kept = as_json(_numbers_as_floats(stored)) == as_json(_numbers_as_floats(values))
    else:
        # A chat template prints a tool as it is, so the order of keys counts, and 7 is not 7.0.
        is_kept = "struct<>" not in str(arrow_type) and as_json(stored) == as_json(values)
    return arrow_type if is_kept else pa.json_()


def _numbers_as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_numbers_as_floats, value))
    return float(value) if type(value) is int else value


def _array(values: list[Any], arrow_type: Any) -> Any:
    import pyarrow as pa

    if isinstance(arrow_type, pa.JsonType):
        values = [None if value is None else as_json(value) for value in values]
    return pa.array(values, arrow_type)


def _in_valid_unicode(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    escaped = 0
    for row in rows:
        if has_undecodable_bytes(as_json(row)):
            escaped += 1
            row = _with_surrogates_escaped(row)
        yield row
    if escaped:
        logger.warning("Parquet can't hold a lone surrogate. In %d rows, it is written as an escape.", escaped)


def _with_surrogates_escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return list(map(_with_surrogates_escaped, value))
    if isinstance(value, dict):
        return {_with_surrogates_escaped(key): _with_surrogates_escaped(item) for key, item in value.items()}
    return value
