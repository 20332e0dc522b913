"""Opening a user's table, and reading its rows with the columns that a job needs under our names."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import (
    at_path,
    checked,
    decoded,
    is_blank,
    markup_left_open,
    messages_of,
    normalized,
    unused_in_words,
)
from prometheus_reward.tables.assembly import NO_PROMPT, Assembler
from prometheus_reward.tables.columns import PROMPT_PARTS, SHOWN_WITH_PROMPT, Columns
from prometheus_reward.tables.long_table import LongTable, gathered_name
from prometheus_reward.tables.records import Record, Row
from prometheus_reward.tables.shapes import Shape, header_score, shape_of
from prometheus_reward.tables.sources import open_source

_ROWS_TO_PEEK = 100


@dataclass(frozen=True)
class Table:
    rows: Iterator[Row]
    form: Sequence[str]
    """The job's form (set of columns) that the rows have."""
    names: list[str]
    """The names of the columns in the first rows."""
    found: dict[str, str]
    """Maps our name for a column to the table's."""
    length: int | None
    types: Mapping[str, Any]
    """The Arrow types, where the source has them."""
    reader: "_RowReader"

    @property
    def reading(self) -> list[str]:
        """Sentences that say how the columns were read, and which were not. Later rows may add to them."""
        unused = self.reader.unused
        return [*self.reader.sentences, *([unused_in_words(unused)] if unused else [])]

    @property
    def rubric_in_words(self) -> str:
        """A description of the rubric that is used, and of where it comes from."""
        return self.reader.rubric_in_words


def open_table(source: str, columns: Columns, split: str | None = None, subset: str | None = None) -> Table:
    """Open a file, a saved `datasets` folder, a hub dataset, or "-" for standard input."""
    opened = open_source(source, functools.partial(header_score, columns), split, subset)
    head = list(itertools.islice(opened.records, _ROWS_TO_PEEK))
    names = _column_names(source, head)
    readable = [columns.with_nested_cells(record) for _, record in head if not isinstance(record, Failure)]
    names_and_paths = list(dict.fromkeys(itertools.chain(*readable)))
    shape = shape_of(source, columns, names_and_paths, readable)

    reader = _RowReader(shape, opened.is_csv, readable)
    first_rows = list(itertools.starmap(reader.read, head))
    _refuse_pairs_without_prompts(source, names, first_rows)
    rows: Iterator[Row] = itertools.chain(first_rows, itertools.starmap(reader.read, opened.records))
    found = shape.find(names_and_paths)
    if any(_became_a_chat(row, found) for row in first_rows):
        reader.sentences.append("Some prompts have system text or a history, so all are read as chats.")
        rows = map(_with_chat_prompt, rows)
    table = Table(rows, shape.form, names, found, opened.length, opened.types, reader)
    return _grouped_by_prompt(table) if shape.is_long else table


@dataclass(frozen=True)
class _Plan:
    """What to read in the rows that have the same keys."""

    found: dict[str, str]
    parts: dict[str, str]
    """The columns that are merged into the prompt."""
    consumed: frozenset[str]
    unused: list[str]


class _RowReader:
    """Turns records into rows, and notes which columns it has read."""

    def __init__(self, shape: Shape, is_csv: bool, first_rows: list[dict[str, Any]]) -> None:
        self.sentences: list[str] = []
        """Sentences that say how the columns were read. The list grows if later rows bring other columns."""
        self._shape = shape
        self._column_map = shape.columns.column_map
        self._has_prompt = "prompt" in shape.form
        self._assembler = Assembler(shape, is_csv, first_rows)
        self._read: dict[tuple[str, str], None] = {}  # Our name and the table's, in the order in which they came.
        self._unused: dict[str, None] = {}
        # Each JSON row may spell its keys in its own way, but most repeat those of the row before.
        self._plan = functools.lru_cache(maxsize=64)(self._plan_for)

    @property
    def unused(self) -> list[str]:
        """The columns of which nothing has been read."""
        read = {normalized(name.partition(".")[0]) for _, name in self._read}
        return [name for name in self._unused if normalized(name) not in read]

    @property
    def rubric_in_words(self) -> str:
        return self._column_map.rubric_in_words(dict(self._read.keys()))

    def read(self, position: str, record: Record) -> Row:
        if isinstance(record, Failure):
            return Row(position, {}, {}, record.message)
        cells = self._shape.columns.with_nested_cells(record)
        plan = self._plan(tuple(cells))
        values = checked("row", self._values, cells, plan)
        if isinstance(values, dict) and self._has_prompt and (plan.parts or not self._assembler.is_ready(values)):
            parts = {part: cells[name] for part, name in plan.parts.items()}
            values = checked("prompt", self._assembler.assemble, values, parts)
        if isinstance(values, Failure):
            return Row(position, record, {}, values.message, plan.consumed)
        return Row(position, record, values, None, plan.consumed)

    def _values(self, cells: dict[str, Any], plan: _Plan) -> dict[str, Any]:
        values = {column: cells[name] for column, name in plan.found.items()}
        columns = self._shape.columns
        if not self._has_prompt or "rubrics" not in columns.optional:
            return values  # Benchmarks and a judge's training data store their rubrics in their own way.
        if path := self._column_map.nested_checklist(cells, values.get("rubrics")):
            values["rubrics"] = at_path(cells, path)
            self._describe({"rubrics": path})
        if "chosen" in self._shape.form and not columns.are_pairs_judged:
            return values
        return self._column_map.settled(values, {name: cells[name] for name in plan.unused})

    def _plan_for(self, names: tuple[str, ...]) -> _Plan:
        shape = self._shape
        found = shape.find(names)
        parts = {part: found.pop(part) for part in PROMPT_PARTS if part in found and self._has_prompt}
        used = {column: name for column, name in found.items() if column in (*shape.sources, *SHOWN_WITH_PROMPT)}
        optional = {column: name for column, name in found.items() if column in shape.columns.optional}
        self._describe(used | parts | optional)

        consumed = frozenset([*used.values(), *parts.values()])
        if "chosen" in shape.form and "prompt" in found:
            consumed |= {found["prompt"]}
        unused = self._column_map.unused(names, [*consumed, *optional.values()])
        self._unused |= dict.fromkeys(unused)
        return _Plan(found, parts, consumed, unused)

    def _describe(self, read: dict[str, str]) -> None:
        if new := [pair for pair in read.items() if pair not in self._read]:
            is_first = not self.sentences
            self._read |= dict.fromkeys(new)
            self.sentences.append(f"Read {', '.join(f'{column} from {name!r}' for column, name in new)}.")
            if is_first:
                self.sentences += _rearrangements(self._shape)


def _rearrangements(shape: Shape) -> list[str]:
    """Return the sentences that tell the user how prompts and completions are split."""
    if shape.is_chat("completion"):
        return ["The completion is each conversation's last reply, and the prompt is all before it."]
    if shape.is_chat("prompt") and not shape.completion_columns:
        return ["Where a conversation ends with a reply, that is cut off."]
    if "prompt" in shape.form and "prompt" not in shape.sources:
        return ["The prompt is what chosen and rejected both begin with."]
    return []


def _column_names(source: str, head: list[tuple[str, Record]]) -> list[str]:
    names = [name for _, record in head if not isinstance(record, Failure) for name in record]
    if names:
        return list(dict.fromkeys(names))
    for position, record in head:
        if isinstance(record, Failure):
            raise InputError(f"{source} has no usable rows. {position}: {record.message}.")
    raise InputError(f"{source} has no usable rows.")


def _refuse_pairs_without_prompts(source: str, names: list[str], first_rows: list[Row]) -> None:
    """Raise if most pairs have no shared start to serve as a prompt. What the other pairs share is then chance."""
    without = [row for row in first_rows if row.error and row.error.endswith(NO_PROMPT)]
    if len(without) > len(first_rows) / 2:
        raise InputError(
            f"{source} has no column 'prompt', and chosen and rejected don't begin with one ({without[0].position}). "
            f"Its columns are: {', '.join(names):.500}. Map one with --column prompt=NAME."
        )


def _became_a_chat(row: Row, found: Mapping[str, str]) -> bool:
    """Return whether the row's system text or history turned its plain prompt into messages."""
    if not {"system", "history"} & found.keys():
        return False
    given = decoded(at_path(row.given, found.get("prompt", "")))
    return isinstance(given, str) and isinstance(row.values.get("prompt"), list)


def _with_chat_prompt(row: Row) -> Row:
    """Turn a plain prompt into messages, or a trainer would apply the chat template to only some of the rows."""
    prompt = row.values.get("prompt")
    if not isinstance(prompt, str) or is_blank(prompt) or markup_left_open(prompt):
        return row
    return replace(row, values=row.values | {"prompt": messages_of(prompt, "user")})


def _grouped_by_prompt(table: Table) -> Table:
    """Turn a long table, which has a row for each completion, into a table with a row for each prompt."""
    completion_name = table.found["completion"]
    long = LongTable(table.rows, completion_name)
    table.reader.sentences.append(f"Rows with the same prompt are its completions. Prompts: {long.length:,}.")
    if others := sorted(long.per_completion - {completion_name}):
        table.reader.sentences.append(f"These columns have a value for each completion: {', '.join(others):.500}.")
    types = {name: kind for name, kind in table.types.items() if name not in long.per_completion}
    return replace(
        table, rows=long.rows(), names=list(map(gathered_name, table.names)), length=long.length, types=types
    )
