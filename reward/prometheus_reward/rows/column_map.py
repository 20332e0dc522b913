"""Deciding which of a row's columns the judge reads, for commands, recipes, `JudgeReward` and the integrations."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_reward.errors import InputError, SettingNeeded
from prometheus_reward.rows.checklist import (
    ITEM_KEYS,
    PRINTED_ITEMS,
    ItemFormat,
    has_points,
    has_text_and_points,
    is_criterion,
)
from prometheus_reward.rows.json_text import at_path, decoded, normalized, unpacked
from prometheus_reward.rows.messages import is_blank, is_chat
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, Rubric
from prometheus_reward.rows.tasks import REFERENCE_COLUMNS, RUBRIC_COLUMNS, first_filled
from prometheus_reward.rows.weighting import RubricChoice, rubrics_in

TASK_COLUMNS = (*RUBRIC_COLUMNS, *REFERENCE_COLUMNS)
COLUMN_HELP = "Your name or path for one of our columns, as prompt=input.messages. system= reads none."
_HOLDERS_OF_RUBRICS = ("reward_model", "ground_truth", "extra_info")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_NAMED_LIKE_MEDIA = re.compile("image|img|screenshot|photo|picture|video|audio", re.IGNORECASE)
_MEDIA_ADDRESS = re.compile(r"data:|https?://|.{1,2000}\.(png|jpe?g|gif|webp|wav|mp3|flac|mp4)$", re.IGNORECASE)
# These result columns hold lists of sentences too, and one command's output may be another's input.
_RESULT_LISTS = re.compile(r"feedback|appeals(_[ab])?|unread|completions")
# These names never make us read a column. They only decide when to stop and ask.
_NAMED_LIKE_A_RUBRIC = re.compile(r"(\w+_)?(rubric|checklist|criteri(on|a))s?(_(json|text|list|items|\d+))?")
_NAMED_LIKE_A_REFERENCE = re.compile(
    r"references|(reference|ref|expected|correct|gold|golden|ideal)_(answer|response|output|completion|solution|text)s?"
)
# A sentence has at least three words, or five characters of a script that has no spaces.
_SENTENCE = re.compile(r"\S\s++\S++\s++\S|[\u0e00-\u0eff\u3040-\u9fff]{5}")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class ColumnMap:
    """The user's `--column` settings, together with their choice of rubric."""

    paths: Mapping[str, str] = field(default_factory=dict)
    """Maps our name for a column or an item's key to the user's name or path, or to "" if none is to be read."""
    choice: RubricChoice = field(default_factory=RubricChoice)

    @staticmethod
    def of(given: Mapping[str, Any] | Sequence[str] | None, choice: RubricChoice) -> "ColumnMap":
        """Build the map from a mapping, or from flags such as prompt=question."""
        if isinstance(given, Mapping):
            return ColumnMap({ours: "" if theirs is None else str(theirs) for ours, theirs in given.items()}, choice)
        paths = {}
        for pair in [given] if isinstance(given, str) else given or ():
            ours, equals, theirs = pair.partition("=")
            if not equals:
                raise InputError(f"Write --column as OURS=YOURS, such as prompt=question, not {pair!r}.")
            paths[ours] = theirs
        return ColumnMap(paths, choice)

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """The paths of whole columns, without the settings for a checklist's items and for images."""
        settings = {*self._item_format.keys, "images"}
        return {ours: path for ours, path in self.paths.items() if ours not in settings}

    @functools.cached_property
    def reads_own_rubric(self) -> bool:
        """Whether the rubric that a row brings is used, alone or among several."""
        return None in rubrics_in(self.choice.load())

    def is_checklist(self, value: Any) -> bool:
        """Return whether the value is clearly a checklist: all its items have our keys or the one the user named."""
        if not isinstance(value, list) or not value:
            return False
        if key := self.paths.get("criterion"):
            return all(at_path(item, key) is not None for item in value)
        return all(map(has_text_and_points, value))

    def check_names(self, known: Collection[str]) -> None:
        if unknown := self.columns.keys() - set(known):
            raise InputError(
                f"There is no column {min(unknown)!r} to map. Map one of: {', '.join([*known, *ITEM_KEYS, 'images'])}."
            )

    def find(self, row: Mapping[str, Any]) -> dict[str, str]:
        """Return the name or path of each rubric and reference column that a trainer's row has, by our name for it."""
        named = {normalized(path) for path in self.columns.values()}
        own_names = {normalized(name): name for name in row if normalized(name) not in named}
        found = {ours: own_names[ours] for ours in TASK_COLUMNS if ours in own_names and ours not in self.columns}
        found |= {ours: path for ours, path in self.columns.items() if path}
        if path := self.nested_checklist(row, row.get(found.get("rubrics", ""))):
            found["rubrics"] = path
        return found

    def nested_checklist(self, row: Mapping[str, Any], rubrics_cell: Any) -> str | None:
        """Return the path of a checklist inside another column, unless `rubrics` is mapped or its cell is filled."""
        if "rubrics" in self.columns or not is_blank(rubrics_cell):
            return None
        return _path_of_nested_rubrics(row)

    def unused(self, names: Iterable[str], read: Iterable[str]) -> list[str]:
        """Return the columns that are neither read whole nor left out by the user."""
        settled = {normalized(name) for name in (*read, *self._left_out)}
        return [name for name in names if normalized(name) not in settled]

    def settled(self, values: Mapping[str, Any], unused: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, whose keys are our column names, with the user's settings applied.

        Raise `SettingNeeded` if an `unused` cell may be the rubric or the reference that the row otherwise lacks.
        """
        values = {name: cell for name, cell in values.items() if name not in self._overruled}
        self._refuse_broken_json(unused)
        own_rubric = first_filled(values, RUBRIC_COLUMNS)
        if own_rubric is None and self.choice.name is None and self._left_out.isdisjoint(RUBRIC_COLUMNS):
            _refuse_unread_rubric(unused, self.columns.values())
        if first_filled(values, REFERENCE_COLUMNS) is None and self.paths.keys().isdisjoint(REFERENCE_COLUMNS):
            _refuse_unread_reference(unused)
        if self.paths.get("images") != "":
            _refuse_media(unused)
        if own_rubric is not None and self.reads_own_rubric and self._item_format != ItemFormat():
            values["rubric"] = Rubric.load(own_rubric, files=False, item_format=self._item_format)
        return values

    def rubric_in_words(self, found: Mapping[str, str]) -> str:
        """Say which rubric is used and where it comes from. `found` has the path of each column that is read."""
        sources = [repr(found[name]) for name in RUBRIC_COLUMNS if name in found and name not in self._overruled]
        own = f"each row's own, from {' or '.join(sources)}"
        if self.choice.name is None:
            return f"{own}, else {DEFAULT_RUBRIC}" if sources else f"{DEFAULT_RUBRIC}, the default"
        if not sources:
            return self.choice.name
        return f"{self.choice.name}, {'with' if self.reads_own_rubric else 'in place of'} {own}"

    def _refuse_broken_json(self, cells: Mapping[str, Any]) -> None:
        """Raise if a path leads into invalid JSON, or the row would pass for one without a rubric or a reference."""
        for name, cell in cells.items():
            if not any(_starts_with(path, name) for path in self.columns.values()):
                continue
            if isinstance(unpacked(cell), str) and cell.lstrip().startswith(("[", "{")):
                raise InputError(f"{name!r} isn't valid JSON, so the path into it can't be followed")

    @functools.cached_property
    def _item_format(self) -> ItemFormat:
        keys = {ours: path for ours, path in self.paths.items() if ours in ITEM_KEYS or ours.startswith("points.")}
        return ItemFormat(keys, self.choice.negative_points)

    @functools.cached_property
    def _left_out(self) -> set[str]:
        return {ours for ours, path in self.columns.items() if not path}

    @functools.cached_property
    def _overruled(self) -> set[str]:
        """The rubric or reference columns to ignore, because the user has mapped another name for the same thing."""
        named = {ours for ours, path in self.columns.items() if path}
        families = (family for family in (RUBRIC_COLUMNS, REFERENCE_COLUMNS) if not named.isdisjoint(family))
        return {name for family in families for name in family} - named


def unused_in_words(names: Collection[str]) -> str:
    return f"Columns not read: {', '.join(map(repr, names)):.500}. If the judge needs one, name it with --column."


def path_of_rubric(path: str, cell: Any, sentences_count: bool = True, depth: int = 0) -> str | None:
    """Return the path of the first value in a cell that may be a rubric, by its form or by its name.

    `sentences_count` says whether a list of bare sentences may be one.
    """
    value = unpacked(cell)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            if found := path_of_rubric(f"{path}.{key}", inner, sentences_count, depth + 1):
                return found
    if isinstance(value, str) and PRINTED_ITEMS.match(value):
        return path
    if isinstance(value, list) and not is_chat(value):
        if value and all(isinstance(item, Mapping) and "met" in item for item in value):
            return None  # These are our own grades of criteria.
        items = [item for item in value if sentences_count or not isinstance(item, str)]
        are_sentences = bool(items) and sum(map(_has_sentence, items)) >= len(items) / 2
        if are_sentences or any(is_criterion(item) or has_points(item) for item in items):
            return path
    is_filled = isinstance(value, str | list | Mapping) and len(value) > 0
    return path if is_filled and _NAMED_LIKE_A_RUBRIC.fullmatch(normalized(path.rpartition(".")[2])) else None


def _has_sentence(item: Any) -> bool:
    values = item.values() if isinstance(item, Mapping) else [item]
    return any(isinstance(value, str) and _SENTENCE.search(value) for value in values)


def _starts_with(path: str, start: str) -> bool:
    return normalized(f"{path}.").startswith(normalized(f"{start}."))


def _path_of_nested_rubrics(row: Mapping[str, Any]) -> str | None:
    """Return the path of `rubrics` inside another column, where datasets for verl and Open Instruct keep them."""
    for name in _HOLDERS_OF_RUBRICS:
        holder = row.get(name)
        if isinstance(holder, str) and '"rubrics"' in holder:
            holder = decoded(holder)
        if isinstance(holder, Mapping):
            inner = _path_of_nested_rubrics(holder) if is_blank(holder.get("rubrics")) else "rubrics"
            if inner:
                return f"{name}.{inner}"
    return None


def _refuse_unread_rubric(unused: Mapping[str, Any], read: Collection[str]) -> None:
    for name, cell in unused.items():
        path = None if _RESULT_LISTS.fullmatch(name) else path_of_rubric(name, cell)
        if path and not any(_starts_with(each, path) for each in read):
            raise SettingNeeded(
                f"{path!r} may hold the row's criteria, but is not read. To judge by it, pass --column rubric={path}. "
                f"Otherwise name the rubric, as with --rubric {DEFAULT_RUBRIC}."
            )


def _refuse_unread_reference(unused: Mapping[str, Any]) -> None:
    for name, cell in unused.items():
        if _NAMED_LIKE_A_REFERENCE.fullmatch(normalized(name)) and not _is_empty(cell):
            raise SettingNeeded(
                f"{name!r} may be a reference answer, but is not read. To show it to the judge, pass "
                f"--column reference={name}. To judge without one, pass --column reference=."
            )


def _refuse_media(unused: Mapping[str, Any]) -> None:
    for name, cell in unused.items():
        if _is_media(name, cell):
            raise InputError(
                f"the judge reads only text, and can't see {name!r}; to judge without it, pass --column images="
            )


def _is_media(name: str, cell: Any, depth: int = 0) -> bool:
    """Return whether the cell holds an image, video or audio, going by its form or by TRL's column names for those."""
    if normalized(name) in _MEDIA_COLUMNS:
        return not isinstance(cell, bool) and not _is_empty(cell)
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, str):
        is_embedded = cell.startswith(("data:image/", "data:audio/", "data:video/"))
        return is_embedded or bool(_NAMED_LIKE_MEDIA.search(name) and _MEDIA_ADDRESS.match(cell))
    if not isinstance(cell, Mapping):
        return type(cell).__module__.startswith("PIL.")
    if cell.keys() == {"bytes", "path"}:
        return True
    return depth < _MAX_DEPTH and any(_is_media(str(key), inner, depth + 1) for key, inner in cell.items())


def _is_empty(cell: Any) -> bool:
    return is_blank(cell) or unpacked(cell) == []
