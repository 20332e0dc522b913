"""Finding the columns that a job needs among the names that a user's table has."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows import TASK_COLUMNS, ColumnMap, at_path, normalized

SHOWN_WITH_PROMPT = ("tools", "chat_template_kwargs")
PROMPT_PARTS = ("system", "history", "input")
"""The columns that are merged into the prompt."""


@dataclass(frozen=True)
class Columns:
    """The columns that a job reads."""

    forms: Sequence[Sequence[str]]
    """The sets of columns that the job can work from, in order of preference."""
    column_map: ColumnMap = field(default_factory=ColumnMap)
    optional: Sequence[str] = TASK_COLUMNS
    are_pairs_judged: bool = True
    """False for a trainer, which takes `chosen` and `rejected` as they are."""

    def __post_init__(self) -> None:
        self.column_map.check_names(self.known)

    @property
    def mapping(self) -> Mapping[str, str]:
        """Maps our name for a column to the user's name or path, or to "" for a column that is not to be read."""
        return self.column_map.columns

    def with_names(self, names: Mapping[str, str]) -> "Columns":
        return replace(self, column_map=replace(self.column_map, paths={**self.column_map.paths, **names}))

    def with_nested_cells(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the record with a further column for each of the user's paths, which is named by the path."""
        nested = {path: at_path(record, path) for path in self._paths_into(tuple(record))}
        return record | {path: cell for path, cell in nested.items() if cell is not None} if nested else record

    def with_nested_names(self, names: Sequence[str]) -> list[str]:
        return [*names, *self._paths_into(names)]

    def _paths_into(self, names: Sequence[str]) -> list[str]:
        paths = [path for path in self.mapping.values() if "." in path]
        spellings = set(map(normalized, names)) if paths else ()
        return [p for p in paths if normalized(p) not in spellings and normalized(p.partition(".")[0]) in spellings]

    @functools.cached_property
    def wanted(self) -> list[str]:
        """The columns that the job gets."""
        return list(dict.fromkeys(itertools.chain(*self.forms, SHOWN_WITH_PROMPT, self.optional)))

    @functools.cached_property
    def known(self) -> list[str]:
        """The wanted columns, and those that they can be made from."""
        known = [*self.wanted]
        if "prompt" in known:
            known += ["messages", *PROMPT_PARTS]
        if "completions" in known:
            known.append("completion")
        return list(dict.fromkeys(known))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Return the table's name for each known column, ignoring letter case and spacing."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(normalized(name), []).append(name)
        found = {}
        for column in self.known:
            if column not in self.mapping and self.is_mapped(column):
                continue
            name = self.mapping.get(column, column)
            if not name:
                continue
            matches = spellings.get(normalized(name), [])
            if name in matches:
                found[column] = name
            elif len(matches) == 1:
                found[column] = matches[0]
            elif matches:
                raise ambiguous(column, matches)
        return found

    def is_mapped(self, name: str) -> bool:
        """Return whether the user has mapped their column of this name to one of ours."""
        return normalized(name) in map(normalized, self.mapping.values())


def ambiguous(column: str, names: Sequence[str]) -> InputError:
    return InputError(f"Both {names[0]!r} and {names[1]!r} could be {column}. Choose with --column {column}=NAME.")
