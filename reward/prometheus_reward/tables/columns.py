"""Finding the columns that a job needs among the names that a user's table has."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_reward.errors import InputError
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS

_OPTIONAL = (*RUBRIC_COLUMNS, *REFERENCE_COLUMNS)
SHOWN_WITH_PROMPT = ("tools", "chat_template_kwargs")
PROMPT_PARTS = ("system", "history", "input")
"""Columns that are merged into the prompt."""


@dataclass(frozen=True)
class Columns:
    """The columns that a job reads."""

    forms: Sequence[Sequence[str]]
    """The sets of columns that it can work from, in order of preference."""
    mapping: Mapping[str, str] = field(default_factory=dict)
    """From our name for a column to the user's, or to "" for a column that is not to be read."""
    optional: Sequence[str] = _OPTIONAL

    def __post_init__(self) -> None:
        if unknown := self.mapping.keys() - self.known:
            raise InputError(f"There is no column {unknown.pop()!r} to map. Map one of: {', '.join(self.known)}.")

    @staticmethod
    def mapped(forms: Sequence[Sequence[str]], pairs: Sequence[str], optional: Sequence[str] = _OPTIONAL) -> "Columns":
        """With the user's names given as prompt=question."""
        mapping = {}
        for pair in pairs:
            ours, equals, theirs = pair.partition("=")
            if not equals:
                raise InputError(f"Write --column as OURS=YOURS, such as prompt=question, not {pair!r}.")
            mapping[ours] = theirs
        return Columns(forms, mapping, optional)

    @functools.cached_property
    def wanted(self) -> list[str]:
        """The columns that the job gets."""
        return list(dict.fromkeys(itertools.chain(*self.forms, SHOWN_WITH_PROMPT, self.optional)))

    @functools.cached_property
    def known(self) -> list[str]:
        """Those, and the columns that they can be made from."""
        known = [*self.wanted]
        if "prompt" in known:
            known += ["messages", *PROMPT_PARTS]
        if "completions" in known:
            known.append("completion")
        return list(dict.fromkeys(known))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Each known column's name among `names`, whatever its letter case and spacing."""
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
        """Whether the user has said what their column of this name is."""
        return normalized(name) in map(normalized, self.mapping.values())


def ambiguous(column: str, names: Sequence[str]) -> InputError:
    return InputError(f"Both {names[0]!r} and {names[1]!r} could be {column}. Choose with --column {column}=NAME.")


def normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())
