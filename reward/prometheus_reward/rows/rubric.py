"""Rubrics, and loading them from the names, text, mappings and files that users give."""

import difflib
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from prometheus_eval import prompts

from prometheus_reward.errors import InputError
from prometheus_reward.results import GRADES
from prometheus_reward.rows.checklist import PRINTED_ITEMS, Checklist, ItemFormat
from prometheus_reward.rows.json_text import decoded
from prometheus_reward.rows.messages import require_unicode

DEFAULT_RUBRIC = "helpfulness"
STOCK_RUBRICS: dict[str, str] = {
    name: prompts.load_rubric(name, "absolute")
    for name in ("helpfulness", "harmlessness", "honesty", "factual_validity", "reasoning")
}
_DESCRIPTIONS = [f"score{grade}_description" for grade in GRADES]
_GRADE_NAMES = [str(grade) for grade in GRADES]
_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_PATH_LIKE = re.compile(r"[^\n?,]{1,200}\w\.[a-zA-Z]{2,4}|[\w.~:-]{0,99}(?:[/\\][\w.-]{1,99})+")
_MAX_CHARACTERS = 100_000
_CHECKLIST_KEYS = ("criteria", "checklist", "rubrics", "rubric")
# Prometheus's rubrics are in brackets too, so a list of sentences needs a quotation mark at both ends.
_LIST_AS_TEXT = re.compile(rf"""{PRINTED_ITEMS.pattern}|\[\s*["'].*["']\s*\]$""", re.DOTALL)


@dataclass(frozen=True)
class Rubric:
    """What to judge by, and optionally what each grade from 1 to 5 means."""

    criteria: str
    scores: Sequence[str] | Mapping[int, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.criteria, str) or not self.criteria.strip():
            raise InputError("A rubric needs `criteria`: a sentence that says what to judge by.")
        require_unicode(self.criteria, "A rubric")
        if self.scores is None:
            return
        scores: Any = self.scores
        if isinstance(scores, Mapping) and sorted(map(str, scores)) == _GRADE_NAMES:
            scores = [scores[grade] for grade in sorted(scores, key=str)]
        if not (
            isinstance(scores, list | tuple)
            and len(scores) == len(GRADES)
            and all(isinstance(score, str) and score.strip() for score in scores)
        ):
            raise InputError("A rubric's `scores` must be five descriptions, for the grades 1 to 5.")
        require_unicode("".join(scores), "A rubric")
        object.__setattr__(self, "scores", tuple(scores))

    @staticmethod
    def load(
        source: "RubricLike", *, files: bool = True, item_format: ItemFormat | None = None
    ) -> "Rubric | Checklist":
        """Load a rubric from a built-in name, a file, a mapping or text. A list of criteria gives a `Checklist`.

        Pass `files=False` for a value from a dataset, which must not make us read local files.
        """
        item_format = item_format or ItemFormat()
        has_faults = isinstance(source, Checklist) and any(each.points < 0 for each in source.criteria)
        if has_faults and item_format.negative_points == "requirements":
            raise InputError("A `Checklist` has read its points already. Pass `negative_points` to the `Checklist`.")
        if isinstance(source, Rubric | Checklist):
            return source
        if isinstance(source, Path):
            return _from_file(source, item_format)
        if not isinstance(source, str):
            return _from_data(source, item_format)
        text = source.strip()
        name = re.sub(r"[- ]", "_", text.lower())
        if name in STOCK_RUBRICS:
            return _from_text(STOCK_RUBRICS[name], item_format)
        if is_rubric_file(text):
            if not files:
                raise InputError(f"A rubric column can't name a file ({text}). Put the rubric itself in the column.")
            return _from_file(Path(text), item_format)
        if not _LIST_AS_TEXT.match(text):
            _refuse_typo(text, name)
        return _from_text(text, item_format)


RubricLike = Rubric | Checklist | str | Path | Mapping[str, Any]


def is_rubric_file(text: str) -> bool:
    return text.lower().endswith(_FILE_SUFFIXES) and "\n" not in text


def _refuse_typo(text: str, name: str) -> None:
    """Raise if the text is more likely a mistyped file or built-in name than something to judge by."""
    if _PATH_LIKE.fullmatch(text):
        raise InputError(f"{text!r} looks like a file, but a rubric file ends in .yaml, .yml or .json.")
    near = difflib.get_close_matches(name[:100], STOCK_RUBRICS, n=1, cutoff=0.8)
    is_one_word = text.isascii() and " " not in text and "\n" not in text
    if near or is_one_word:
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(
            f"Unknown rubric {text!r}.{hint} Give one of "
            f"{', '.join(STOCK_RUBRICS)}, a .yaml or .json file, or a sentence to judge by."
        )


def _from_text(text: str, item_format: ItemFormat) -> Rubric | Checklist:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"A rubric has at most {_MAX_CHARACTERS:,} characters. Shorten it.")
    text = text.replace("\r\n", "\n")
    if text.startswith('{"'):  # A mapping, as a CSV cell holds it.
        try:
            return _from_mapping(json.loads(text), item_format)
        except json.JSONDecodeError as error:
            raise InputError(f"The rubric looks like JSON but isn't valid: {error}.") from error
    if _LIST_AS_TEXT.match(text):
        if not isinstance(items := decoded(text), list):
            raise InputError(
                "The rubric looks like a checklist, but isn't JSON. Write the cell as JSON, or use JSON Lines."
            )
        return Checklist(item_format.read(items))
    criteria, *described = re.split(r"\n\s*Score ([1-5]): *", text)
    scores = [description.strip() for description in described[1::2]]
    if described[::2] != _GRADE_NAMES:
        criteria, scores = text, []
        if len(lines := [line for line in text.splitlines() if line.strip()]) > 1:
            item_format.refuse_points_in_text(lines)
    criteria = criteria.strip()
    if criteria.startswith("[") and criteria.endswith("]"):
        criteria = criteria[1:-1]
    return Rubric(criteria, scores or None)


def _from_data(data: Any, item_format: ItemFormat) -> Rubric | Checklist:
    if isinstance(data, Mapping):
        return _from_mapping(data, item_format)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return Checklist(item_format.read(data))
    raise InputError(f"A rubric is a name, a file, a mapping, a list of criteria or text, not {type(data).__name__}.")


def _from_mapping(mapping: Mapping[str, Any], item_format: ItemFormat) -> Rubric | Checklist:
    # Arrow fills the keys that a row lacks with None.
    given: dict[str, Any] = {str(key).strip().lower(): value for key, value in mapping.items() if value is not None}
    if "negative_points" in given:
        item_format = replace(item_format, negative_points=given.pop("negative_points"))
    if item_format.is_table(given):
        return Checklist(item_format.read(given))
    for key in _CHECKLIST_KEYS:
        is_the_rubric = given.keys() == {key} or key == "rubrics"  # DR Tulu keeps the question beside its rubrics.
        if is_the_rubric and isinstance(given.get(key), list | tuple | Mapping):
            return Checklist(item_format.read(given[key]))
    if unknown := given.keys() - {"criteria", "scores", *_DESCRIPTIONS}:
        raise InputError(
            f"Unknown rubric keys: {', '.join(sorted(unknown))}. "
            "Use `criteria`, with `scores` or `score1_description` to `score5_description`. "
            "For a checklist, give a list."
        )
    descriptions = [given[key] for key in _DESCRIPTIONS if key in given]
    return Rubric(given.get("criteria", ""), descriptions or given.get("scores"))


def _from_file(path: Path, item_format: ItemFormat) -> Rubric | Checklist:
    try:
        data = path.expanduser().read_bytes()
        # Given a stream, YAML's errors name the line without quoting it.
        content = json.loads(data) if path.suffix.lower() == ".json" else yaml.load(io.BytesIO(data), _Loader)
        if not isinstance(content, Mapping | list):
            raise InputError("it must hold a mapping with `criteria`, or a checklist.")
        return _from_data(content, item_format)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Can't read the rubric file {path}: {error}") from error


class _Loader(yaml.BaseLoader):
    """A YAML loader that keeps `No` and `1.50` as text, and refuses typos that would drop or shorten a criterion."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, value in node.value:
            place = f"{key.value!r:.60} in line {key.start_mark.line + 1}"
            if keys.count(key.value) > 1:
                raise InputError(f"{place} is given again. In a list, each item starts with a dash.")
            if node.flow_style and value.value == "" and not value.style:
                raise InputError(f"{place} has no value. Inside braces, put a sentence with commas in quotes.")
        return super().construct_mapping(node, deep)
