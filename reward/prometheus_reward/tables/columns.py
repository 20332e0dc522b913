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


@dataclass(frozen=True)
class Columns:
    """The columns that a job reads."""

    forms: Sequence[Sequence[str]]
    """The sets of columns that it can work from. The first that the table has is used."""
    mapping: Mapping[str, str] = field(default_factory=dict)
    """From our name for a column to the user's."""
    optional: Sequence[str] = _OPTIONAL

    def __post_init__(self) -> None:
        if unknown := self.mapping.keys() - self.wanted:
            raise InputError(f"There is no column {unknown.pop()!r} to map. Map one of: {', '.join(self.wanted)}.")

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
        return list(dict.fromkeys(itertools.chain(*self.forms, SHOWN_WITH_PROMPT, self.optional)))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Each wanted column's name among `names`, whatever its letter case and spacing."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(_normalized(name), []).append(name)
        found = {}
        for column in self.wanted:
            if column not in self.mapping and column in self.mapping.values():
                continue  # The user's column of this name is mapped to another of ours.
            name = self.mapping.get(column, column)
            matches = spellings.get(_normalized(name), [])
            if name in matches:
                found[column] = name
            elif len(matches) == 1:
                found[column] = matches[0]
            elif matches:
                raise InputError(f"Both {matches[0]!r} and {matches[1]!r} could be {column}. Choose with --column.")
        return found

    def first_form(self, found: Mapping[str, str]) -> Sequence[str] | None:
        """The first form whose columns were all found."""
        return next((form for form in self.forms if not _lacking(form, found)), None)

    def missing(self, found: Mapping[str, str]) -> list[str]:
        """The columns that the nearest form lacks, and those that the user mapped in vain."""
        by_form = [_lacking([*form, *self.mapping], found) for form in self.forms]
        return min(by_form, key=len)

    def header_score(self, names: Iterable[str]) -> int:
        """How much a line looks like the header. All with a whole form get the top score, so the first is taken."""
        found = self.find(names)
        if self.first_form(found) is None:
            return len(found)
        return len(self.wanted) + 1


def _lacking(form: Sequence[str], found: Mapping[str, str]) -> list[str]:
    implied = ["prompt"] if "chosen" in form else []  # A labelled pair may begin with its prompt.
    return [column for column in form if column not in found and column not in implied]


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())
