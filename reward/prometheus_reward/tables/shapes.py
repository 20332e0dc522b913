"""Recognising which of a job's forms (sets of columns) a table has, under our names or those of well-known datasets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import checked, normalized
from prometheus_reward.tables.columns import PROMPT_PARTS, Columns, ambiguous
from prometheus_reward.tables.implicit_prompts import split_prompt

_CHATS = ("messages", "conversations", "conversation")
_ALIASES = {
    "completion": ("output", "response"),
    "completion_a": ("response_a", "output_1"),
    "completion_b": ("response_b", "output_2"),
    "chosen": ("chosen_messages",),
    "rejected": ("rejected_messages",),
    "system": ("system_prompt", "system_message"),
    "input": ("context",),
}
_TASK_NAMES = ("instruction", "question")
"""A prompt column of such a name holds only the instruction. Its input and the earlier turns are in other columns."""
_COMPLETION_COLUMNS = ("completion", "completions", "completion_a", "completion_b", "chosen", "rejected")


@dataclass(frozen=True)
class Shape:
    """One of a job's forms, and the table's columns that it is read from."""

    form: Sequence[str]
    columns: Columns
    """The columns that the job asked for, with the user's mapping."""
    sources: dict[str, str]
    """Maps our name for each column of the form to the table's. A labelled pair may have no `prompt`."""

    @property
    def is_long(self) -> bool:
        """Whether each of a prompt's completions has a row of its own."""
        return "completions" in self.form and "completions" not in self.sources

    @property
    def completion_columns(self) -> list[str]:
        return [column for column in self.sources if column in _COMPLETION_COLUMNS]

    def is_chat(self, column: str) -> bool:
        """Return whether our `column` is read from a column of whole conversations."""
        return column in self.sources and bool(_chats_among([self.sources[column]], self.columns))

    def find(self, names: Sequence[str]) -> dict[str, str]:
        """Return the columns to read in a row with these names. A later row may have more, or spell them otherwise."""
        aliases = {column: name for column, name in self.sources.items() if normalized(name) != normalized(column)}
        columns = self.columns.with_names(aliases)
        found = columns.find(names)
        is_task = normalized(self.sources.get("prompt", "")) in _TASK_NAMES
        parts = {}
        for part in PROMPT_PARTS if "prompt" in self.form else ():
            if part == "system" or is_task or part in columns.mapping:
                parts[part] = _candidates(part, columns, found, names)
        to_read = {column: name for column, name in found.items() if column in (*columns.wanted, *self.sources)}
        return to_read | {part: candidates[0] for part, candidates in parts.items() if candidates}


@dataclass(frozen=True)
class _Fit:
    """How well a table's columns fit one form."""

    form: Sequence[str]
    candidates: dict[str, list[str]]
    """For each column that the form is made from, the table's columns that could be it."""
    guesses: int
    """The number of columns that weren't found under our name or the user's mapping, plus one for a long table."""

    @property
    def lacking(self) -> list[str]:
        return [column for column, names in self.candidates.items() if not names]


def shape_of(source: str, columns: Columns, names: list[str], first_rows: list[dict[str, Any]]) -> Shape:
    """Return the shape of a table with these column names, or raise if a column is missing or ambiguous."""
    found = columns.find(names)
    for column, name in columns.mapping.items():
        if name and column not in found:
            raise _missing_column(source, column, name, names)
    fit = _best_fit(columns, names)
    if fit.lacking:
        column = fit.lacking[0]
        raise _missing_column(source, column, column, names)

    candidates = dict(fit.candidates)
    is_prompt_guessed = "prompt" not in found and "messages" not in columns.mapping
    if is_prompt_guessed and "chosen" in candidates and all(_has_own_prompt(row, candidates) for row in first_rows):
        candidates.pop("prompt", None)
    for column, choices in candidates.items():
        if len(choices) > 1:
            raise ambiguous(column, choices)
    return Shape(fit.form, columns, {column: choices[0] for column, choices in candidates.items()})


def header_score(columns: Columns, names: list[str]) -> int:
    """Score how much a line looks like the header. All lines with a whole form under our names get the top score."""
    names = columns.with_nested_names(names)
    fit = _best_fit(columns, names)
    if fit.lacking:
        return len(columns.find(names))
    return len(columns.known) + (1 if fit.guesses else 2)


def _best_fit(columns: Columns, names: list[str]) -> _Fit:
    """Choose a form by the user's mapping, then by our names, then by the job's order. If none fits, the nearest."""
    fits = [_fit(form, columns, names) for form in columns.forms]
    whole: list[_Fit] = []
    for fit in fits:
        is_part_of_earlier = any(set(fit.form) <= set(earlier.form) for earlier in whole)
        if not fit.lacking and not is_part_of_earlier:
            whole.append(fit)
    if not whole:
        return min(fits, key=lambda fit: len(fit.lacking))
    return min(whole, key=lambda fit: (len(columns.mapping.keys() - fit.candidates.keys()), fit.guesses))


def _fit(form: Sequence[str], columns: Columns, names: list[str]) -> _Fit:
    found = columns.find(names)
    if "prompt" not in form:  # The caller has a form of its own, such as a benchmark's.
        return _Fit(form, {column: [found[column]] if column in found else [] for column in form}, guesses=0)

    candidates = {column: _candidates(column, columns, found, names) for column in form}
    candidates["prompt"] = _prompt_candidates(columns, found, names)
    if "chosen" in form and not candidates["prompt"]:
        del candidates["prompt"]  # Both completions may begin with it.
    completion = _candidates("completion", columns, found, names) or _chats_among(names, columns)
    if "completion" in form:
        candidates["completion"] = completion
    is_long = (
        "completions" in form and completion and (not candidates["completions"] or "completion" in columns.mapping)
    )
    if is_long:
        del candidates["completions"]
        candidates["completion"] = completion
    guesses = sum(column not in found for column in candidates)
    return _Fit(form, candidates, guesses + 1 if is_long else guesses)


def _candidates(column: str, columns: Columns, found: dict[str, str], names: Sequence[str]) -> list[str]:
    if column in found:
        return [found[column]]
    if column in columns.mapping:
        return []
    return _spelled_as(_ALIASES.get(column, ()), names, columns)


def _prompt_candidates(columns: Columns, found: dict[str, str], names: list[str]) -> list[str]:
    if "prompt" not in columns.mapping and columns.mapping.get("messages"):
        return _chats_among(names, columns)
    if "prompt" in found or "prompt" in columns.mapping:
        return _candidates("prompt", columns, found, names)
    likeliest = _spelled_as(["instruction"], names, columns) + _chats_among(names, columns)
    return likeliest or _spelled_as(["question"], names, columns) or _spelled_as(["input"], names, columns)


def _chats_among(names: Sequence[str], columns: Columns) -> list[str]:
    if "messages" in columns.mapping:
        return [name for name in names if normalized(name) == normalized(columns.mapping["messages"])]
    chats = [name for name in names if normalized(name) in _CHATS]
    mapped = [normalized(columns.mapping.get(column, "")) for column in ("prompt", "completion")]
    named_by_user = [name for name in chats if normalized(name) in mapped]
    return named_by_user or [name for name in chats if not columns.is_mapped(name)]


def _spelled_as(spellings: Sequence[str], names: Sequence[str], columns: Columns) -> list[str]:
    return [name for name in names if normalized(name) in spellings and not columns.is_mapped(name)]


def _has_own_prompt(row: dict[str, Any], candidates: dict[str, list[str]]) -> bool:
    sides = [row.get(candidates[side][0]) for side in ("chosen", "rejected")]
    split = checked("prompt", split_prompt, None, *sides)
    return not isinstance(split, Failure) and split[0] is not None


def _missing_column(source: str, column: str, name: str, names: list[str]) -> InputError:
    flag = f"--column {column}=NAME"
    if column == "completions":
        flag += ", or with --column completion=NAME if each completion has a row of its own"
    return InputError(
        f"{source} has no column {name!r}. Its columns are: {', '.join(names):.500}. Map one with {flag}. "
        "A name may be a path into a column, such as input.messages.0."
    )
