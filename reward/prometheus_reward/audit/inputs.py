"""The rows to audit: a user's own, or one of the papers' benchmarks in its published format."""

import heapq
import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs import listed
from prometheus_reward.prompts import parse_published_prompt
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS, Rubric, Task, answer_of, split_prompt, task_of_row
from prometheus_reward.runtime import key_of
from prometheus_reward.tables import Columns, Row, open_table

logger = logging.getLogger(__name__)
Winner = Literal["A", "B", "tie"]

MAX_ROWS = 20_000
FORMS = [
    ["prompt", "completions"],
    ["prompt", "completion"],
    ["prompt", "completion_a", "completion_b"],
    ["chosen", "rejected"],
    ["instruction", "gpt4_score"],  # Vicuna Bench, MT Bench, FLASK, Feedback Bench
    ["chosen_instruction", "rejected_instruction"],  # HHH Alignment, MT Bench Human Judgment, Preference Bench
    ["prompt", "response 1", "response 2"],  # Auto-J Eval
]
_GRADES = ("human_score", "label", "grade", "score", "gpt4_score")
_CATEGORIES = ("category", "source", "scenario")
_OPTIONAL = (*RUBRIC_COLUMNS, *REFERENCE_COLUMNS, *_GRADES, *_CATEGORIES, "winner", "tie", "idx")
_WINNERS: dict[str, Winner] = {"a": "A", "b": "B", "tie": "tie"}
_AUTO_J_WINNERS: dict[str, Winner] = {"0": "A", "1": "B", "2": "tie"}


@dataclass(frozen=True)
class Response:
    task: Task
    text: str
    labels: dict[str, float] = field(default_factory=dict)
    """The grade from each label column; the mean, where it lists several."""
    category: str | None = None
    idx: str | None = None

    @property
    def question(self) -> str:
        """What is sampled and resampled as one. MT Bench's answers to one question each follow another first turn."""
        return self.idx or self.task.prompt


@dataclass(frozen=True)
class Pair:
    a: Response
    b: Response
    winner: Winner | None = None


@dataclass(frozen=True)
class Data:
    responses: list[Response]
    pairs: list[Pair]
    rows: int
    skipped: dict[str, int]
    """The rows that couldn't be used, by cause."""

    @property
    def label_names(self) -> list[str]:
        return [name for name in _GRADES if any(name in response.labels for response in self.responses)]


def load(
    source: str,
    mapping: Sequence[str],
    split: str | None,
    subset: str | None,
    rubric: Rubric | None,
    limit: int | None,
    seed: int,
) -> Data:
    """With `limit`, a seeded sample of that many rows in which a prompt's rows stay together."""
    table = open_table(source, Columns.mapped(FORMS, mapping, _OPTIONAL), split, subset)
    skipped: Counter[str] = Counter()

    def entries() -> Iterator[list[Response] | Pair]:
        for number, row in enumerate(table.rows):
            if limit is None and number == MAX_ROWS:
                raise InputError(f"An audit takes at most {MAX_ROWS:,} rows. Draw a sample with --limit.")
            try:
                yield _entry(row, table.form, rubric)
            except InputError as error:
                cause = str(error).partition(":")[0]
                if not skipped[cause]:
                    logger.warning("Left out %s: %s", row.position, error)
                skipped[cause] += 1

    def draw(entry: list[Response] | Pair) -> bytes:
        return key_of([seed, (entry.a if isinstance(entry, Pair) else entry[0]).question])

    chosen = heapq.nsmallest(limit or MAX_ROWS, entries(), key=draw)
    if not chosen:
        raise InputError(f"{source} has no usable rows. The causes are above.")
    pairs = [entry for entry in chosen if isinstance(entry, Pair)]
    responses = [each for entry in chosen for each in ([entry.a, entry.b] if isinstance(entry, Pair) else entry)]
    return Data(responses, pairs, len(chosen), dict(skipped))


def _entry(row: Row, form: Sequence[str], rubric: Rubric | None) -> list[Response] | Pair:
    if row.error:
        raise InputError(row.error)
    values = row.values
    category = next((str(values[name]) for name in _CATEGORIES if values.get(name) not in (None, "")), None)

    idx = str(values["idx"]) if "gpt4_score" in form and "idx" in values else None

    def response(fields: dict[str, Any], text: object, labels: dict[str, float] | None = None) -> Response:
        return Response(_sound(task_of_row(fields, rubric)), _sound(answer_of(text)), labels or {}, category, idx)

    first, second = values.get(form[-2]), values.get(form[-1])
    match form[-1]:
        case "completion":
            return [response(values, second, _labels(values))]
        case "gpt4_score":
            fields = parse_published_prompt(str(first))
            return [response(fields, fields["completion"], _labels(values))]
        case "completions":
            return [response(values, text) for text in _sound(listed(second)) or [None]]
        case "rejected_instruction":
            a, b = parse_published_prompt(str(first)), parse_published_prompt(str(second))
            return Pair(response(a, a["completion"]), response(a, b["completion"]), _tie_or_a(values))
        case "rejected":
            prompt, first, second = split_prompt(values.get("prompt"), first, second)
            fields = values | {"prompt": prompt}
            return Pair(response(fields, first), response(fields, second), _tie_or_a(values))
        case _:
            names = _AUTO_J_WINNERS if form[-1] == "response 2" else _WINNERS
            return Pair(response(values, first), response(values, second), _winner(values, names))


def _sound(value: Any) -> Any:
    if isinstance(value, Failure):
        raise InputError(value.message)
    return value


def _labels(values: dict[str, Any]) -> dict[str, float]:
    labels = {}
    for name in _GRADES:
        given = values.get(name)
        try:
            # In a grade, a comma can only be a decimal comma.
            grades = [
                float(g.replace(",", ".") if isinstance(g, str) else g)
                for g in _as_list(given)
                if g not in (None, "", "N/A")
            ]
        except (TypeError, ValueError):
            raise InputError(f"bad {name}: {given!r:.40} isn't a number") from None
        if known := [grade for grade in grades if math.isfinite(grade)]:
            labels[name] = statistics.fmean(known)
    return labels


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(found := listed(value), Failure) else found


def _tie_or_a(values: dict[str, Any]) -> Winner:
    return "tie" if str(values.get("tie")).strip().lower() in ("1", "1.0", "true", "yes") else "A"


def _winner(values: dict[str, Any], names: dict[str, Winner]) -> Winner | None:
    given = next((values[name] for name in ("winner", "label") if values.get(name) not in (None, "")), None)
    if given is not None and str(given).strip().lower() not in names:
        raise InputError(f"bad winner: {given!r:.40} isn't one of {', '.join(names)}")
    return None if given is None else names[str(given).strip().lower()]
