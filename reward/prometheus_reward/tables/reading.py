"""From records to rows, with sentences that say how the columns were read."""

import functools
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.rows import at_path, checked, is_blank, nested_checklist, normalized
from prometheus_reward.tables.assembly import Assembler
from prometheus_reward.tables.columns import PROMPT_PARTS, SHOWN_WITH_PROMPT
from prometheus_reward.tables.records import Record, Row
from prometheus_reward.tables.shapes import Shape


@dataclass(frozen=True)
class _Plan:
    """What to read in the rows that have the same keys."""

    found: dict[str, str]
    parts: dict[str, str]
    """The columns that are merged into the prompt."""
    consumed: frozenset[str]
    unused: list[str]


class RowReader:
    def __init__(self, shape: Shape, is_csv: bool, first_rows: list[dict[str, Any]]) -> None:
        self.sentences: list[str] = []
        """Grows as later rows bring other columns."""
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
            return values  # A benchmark's rows, or those to train a judge on, have their rubrics in their own way.
        may_be_nested = "rubrics" not in columns.mapping and is_blank(values.get("rubrics"))
        if may_be_nested and (path := nested_checklist(cells)):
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
    if shape.is_chat("completion"):
        return ["The completion is each conversation's last reply, and the prompt is all before it."]
    if shape.is_chat("prompt") and not shape.completion_columns:
        return ["Where a conversation ends with a reply, that is cut off."]
    if "prompt" in shape.form and "prompt" not in shape.sources:
        return ["The prompt is what chosen and rejected both begin with."]
    return []
