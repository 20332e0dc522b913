"""Gathering the rows of a long table, which has a row for each completion, into a row for each prompt.

A prompt's rows may be anywhere in the file, so they wait in a temporary SQLite database rather than in memory.
"""

import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.judging import MAX_CANDIDATES
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS, checked, is_blank
from prometheus_reward.runtime import digest
from prometheus_reward.tables.columns import SHOWN_WITH_PROMPT
from prometheus_reward.tables.implicit_prompts import split_prompt
from prometheus_reward.tables.records import Row

_TASK_COLUMNS = ("prompt", *SHOWN_WITH_PROMPT, *RUBRIC_COLUMNS, *REFERENCE_COLUMNS)
_TOO_MANY = f"bad completions: a prompt has at most {MAX_CANDIDATES:,}"


class LongTable:
    """The rows of a long table, grouped by prompt. It reads all of `rows` at once, and a bad row stays on its own."""

    def __init__(self, rows: Iterable[Row], completion_name: str) -> None:
        self._database = sqlite3.connect("")  # With no name, it is a file that disappears when closed.
        self._database.execute("CREATE TABLE rows (task BLOB, row BLOB)")
        self._database.executemany("INSERT INTO rows VALUES (?, ?)", map(_key_and_pickle, rows))
        self._database.execute("CREATE INDEX by_task ON rows (task)")

        self.length = 0
        self.per_completion = frozenset([completion_name])
        """The columns that differ among the rows of some prompt. Each becomes a list beside the completions."""
        for group in self._groups():
            self.length += 1
            self.per_completion |= _differing_columns(group)

    def rows(self) -> Iterator[Row]:
        """Yield one row for each prompt, in the order in which the prompts first appear."""
        with closing(self._database):
            yield from map(self._gathered, self._groups())

    def _groups(self) -> Iterator[list[Row]]:
        for task, size in self._database.execute("SELECT task, count(*) FROM rows GROUP BY task ORDER BY min(rowid)"):
            stored = self._database.execute("SELECT row FROM rows WHERE task = ? ORDER BY rowid", [task])
            rows = (Row(*pickle.loads(row)) for (row,) in stored)
            if size <= MAX_CANDIDATES:
                yield list(rows)
            else:
                yield from ([Row(row.position, row.given, {}, _TOO_MANY)] for row in rows)

    def _gathered(self, group: list[Row]) -> Row:
        first = group[0]
        given: dict[str, Any] = {}
        for name in _names(group):
            cells = [row.given.get(name) for row in group]
            given[gathered_name(name)] = cells if name in self.per_completion else cells[0]
        split = checked(
            "prompt", split_prompt, first.values.get("prompt"), *(r.values.get("completion") for r in group)
        )
        if isinstance(split, Failure):
            return Row(first.position, given, {}, split.message)
        prompt, *completions = split
        values = {column: value for column, value in first.values.items() if column != "completion"}
        values |= {"prompt": prompt, "completions": completions}
        consumed = frozenset(gathered_name(name) for row in group for name in row.consumed)
        per_completion = frozenset(map(gathered_name, self.per_completion)) - consumed
        return Row(first.position, given, values, first.error, consumed, per_completion)


def gathered_name(name: str) -> str:
    return "completions" if name == "completion" else name


def _key_and_pickle(row: Row) -> tuple[bytes, bytes]:
    """Return a key that is equal for rows with the same task, and the row pickled."""
    task: Any = [None if is_blank(cell) else cell for cell in map(row.values.get, _TASK_COLUMNS)]
    if is_blank(row.values.get("prompt")):
        task = row.position
    fields = (row.position, row.given, row.values, row.error, row.consumed)
    return digest(json.dumps(task, default=str, sort_keys=True).encode()), pickle.dumps(fields)


def _names(group: list[Row]) -> Iterable[str]:
    return dict.fromkeys(name for row in group for name in row.given)


def _differing_columns(group: list[Row]) -> set[str]:
    # Cells are compared by `repr`, since NaN doesn't equal itself.
    return {name for name in _names(group) if len({repr(row.given.get(name)) for row in group}) > 1}
