"""From records to rows, with sentences that say how the columns were read."""

import functools
import logging
import re
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.rows import checked, is_blank, is_chat, nested_checklist
from prometheus_reward.tables.assembly import Assembler
from prometheus_reward.tables.columns import PROMPT_PARTS, SHOWN_WITH_PROMPT, normalized
from prometheus_reward.tables.records import Record, Row
from prometheus_reward.tables.shapes import Shape

logger = logging.getLogger(__name__)
_LIKE_A_PROMPT = re.compile(
    r"system.*|(\w+_)?(instruction|input|context|history|question|query|conversation|passage|document)s?"
    r"|(input|context|question)_text|messages|problem|functions|article|choices|options"
)
NESTED_CHECKLISTS = "Read each row's checklist from the `rubrics` inside another column."


@dataclass(frozen=True)
class _Plan:
    """What to read in the rows that have the same keys."""

    found: dict[str, str]
    parts: dict[str, str]
    """The columns that are merged into the prompt."""
    consumed: frozenset[str]
    unread: list[str]
    """Columns that look like part of the prompt, but aren't read."""


class RowReader:
    def __init__(self, shape: Shape, is_csv: bool, first_rows: list[dict[str, Any]]) -> None:
        self.sentences: list[str] = []
        """Grows as later rows bring other columns."""
        self._shape = shape
        self._has_prompt = "prompt" in shape.form
        self._assembler = Assembler(shape, is_csv, first_rows)
        self._warned: set[str] = set()
        # Each JSON row may spell its keys in its own way, but most repeat those of the row before.
        self._plan = functools.lru_cache(maxsize=64)(self._plan_for)

    def read(self, position: str, record: Record) -> Row:
        if isinstance(record, Failure):
            return Row(position, {}, {}, record.message)
        plan = self._plan(tuple(record))
        for name in plan.unread:
            self._warn_once(name, record[name])
        values = {column: record[name] for column, name in plan.found.items()}
        if is_blank(values.get("rubrics")) and (nested := self._nested_checklist(record)) is not None:
            values["rubrics"] = nested
        if not self._has_prompt or (not plan.parts and self._assembler.is_ready(values)):
            return Row(position, record, values, None, plan.consumed)
        parts = {part: record[name] for part, name in plan.parts.items()}
        assembled = checked("prompt", self._assembler.assemble, values, parts)
        if isinstance(assembled, Failure):
            return Row(position, record, {}, assembled.message, plan.consumed)
        return Row(position, record, assembled, None, plan.consumed)

    def _nested_checklist(self, record: dict[str, Any]) -> Any:
        columns = self._shape.columns
        if "rubrics" not in columns.optional or "rubrics" in columns.mapping:
            return None
        nested = nested_checklist(record)
        if nested is not None and NESTED_CHECKLISTS not in self.sentences:
            self.sentences.append(NESTED_CHECKLISTS)
        return nested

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
        unread = [name for name in names if name not in consumed and self._looks_like_prompt(name)]
        return _Plan(found, parts, consumed, unread)

    def _looks_like_prompt(self, name: str) -> bool:
        columns = self._shape.columns
        is_settled = columns.is_mapped(name) or columns.mapping.get(normalized(name)) == ""
        return self._has_prompt and not is_settled and bool(_LIKE_A_PROMPT.fullmatch(normalized(name)))

    def _describe(self, read: dict[str, str]) -> None:
        phrases = [f"{column} from {name!r}" for column, name in read.items()]
        if new := [phrase for phrase in phrases if not any(phrase in sentence for sentence in self.sentences)]:
            is_first = not self.sentences
            self.sentences.append(f"Read {', '.join(new)}.")
            if is_first:
                self.sentences += _rearrangements(self._shape)

    def _warn_once(self, name: str, cell: Any) -> None:
        if name in self._warned or is_blank(cell) or cell == [] or isinstance(cell, bool):
            return
        self._warned.add(name)
        if normalized(name).startswith("system"):
            mend = f"If it is the system text, pass --column system={name}."
        elif normalized(name).endswith("history"):
            mend = f"If it holds the earlier turns, pass --column history={name}."
        elif normalized(name) == "functions":
            mend = f"If it holds the tools, pass --column tools={name}."
        elif isinstance(cell, str):
            mend = f"Add it with --column input={name}, or read it instead with --column prompt={name}."
        elif is_chat(cell):
            mend = f"To read it instead, pass --column prompt={name}."
        else:
            mend = "If the judge needs it, write it into the prompt."
        sentence = f"The column {name!r} looks like part of the prompt, but is not read. {mend}"
        logger.warning(sentence)  # At once, since the summary may be days away.
        self.sentences.append(sentence)


def _rearrangements(shape: Shape) -> list[str]:
    if shape.is_chat("completion"):
        return ["The completion is each conversation's last reply, and the prompt is all before it."]
    if shape.is_chat("prompt") and not shape.completion_columns:
        return ["Where a conversation ends with a reply, that is cut off."]
    if "prompt" in shape.form and "prompt" not in shape.sources:
        return ["The prompt is what chosen and rejected both begin with."]
    return []
