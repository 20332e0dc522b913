"""The operations that add columns to each row: `score`, `compare` and `best-of-n`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.jobs.context import Context, Form, OutputRow, Result, candidates_of, refuse_to_overwrite, renamed
from prometheus_reward.judging import Method
from prometheus_reward.results import CriterionGrade, Grade, Verdict
from prometheus_reward.tables import Row


@dataclass(frozen=True)
class Score:
    def forms(self, sampling: bool) -> Sequence[Form]:
        return [["prompt", "completion"]]

    def added_columns(self, form: Form) -> Sequence[str]:
        return ["score", "reward", "probs", "feedback", "appeals", "rule", "error"]

    def columns_to_rename(self) -> Sequence[str]:
        return [*self.added_columns(()), "criteria", "rubric_scores"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        grades = await context.judge.grade([(context.task(row), context.answer(row, "completion")) for row in rows])
        names = self.added_columns(context.form)
        return [_with_fields(context, row, grade, names) for row, grade in zip(rows, grades, strict=True)]


@dataclass(frozen=True)
class Compare:
    def forms(self, sampling: bool) -> Sequence[Form]:
        return [["prompt", "completion_a", "completion_b"]]

    def added_columns(self, form: Form) -> Sequence[str]:
        return ["p_a", "winner", "feedback", "appeals_a", "appeals_b", "rule", "error"]

    def columns_to_rename(self) -> Sequence[str]:
        return [*self.added_columns(()), "criteria_a", "criteria_b", "rubric_p_a"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        pairs = [
            (context.task(row), context.answer(row, "completion_a"), context.answer(row, "completion_b"))
            for row in rows
        ]
        verdicts = await context.judge.compare(pairs)
        context.summary.counts.update(f"Winner {verdict.winner}" for verdict in verdicts if verdict.winner)
        names = self.added_columns(context.form)
        return [_with_fields(context, row, verdict, names) for row, verdict in zip(rows, verdicts, strict=True)]


@dataclass(frozen=True)
class BestOfN:
    method: Method = "absolute"

    def forms(self, sampling: bool) -> Sequence[Form]:
        return [["prompt"]] if sampling else [["prompt", "completions"]]

    def added_columns(self, form: Form) -> Sequence[str]:
        return [
            name for name in ("completions", "completion", "best", "rewards", "unread", "error") if name not in form
        ]

    def columns_to_rename(self) -> Sequence[str]:
        return ["best", "rewards", "unread", "error"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        all_candidates = await candidates_of(context, rows)
        rankings = await context.judge.rank([candidates.group for candidates in all_candidates], self.method)
        results = []
        for row, candidates, ranking in zip(rows, all_candidates, rankings, strict=True):
            values = {
                "completions": candidates.completions,
                "completion": None if ranking.best is None else candidates.completions[ranking.best],
                "best": ranking.best,
                "rewards": ranking.rewards,
                "unread": [{"index": i, "cause": cause} for i, cause in sorted(ranking.failures.items())],
                "error": candidates.task.message if isinstance(candidates.task, Failure) else ranking.error,
            }
            added = {name: values[name] for name in self.added_columns(context.form)}
            results.append(_with_columns(context, row, added))
            context.summary.add_failures(ranking.failures)
        return results


def _with_fields(context: Context, row: Row, result: Grade | Verdict, names: Sequence[str]) -> Result:
    """Add the result's fields of these names to the row as columns."""
    if result.rule:
        context.summary.counts[f"Failed by rule, {result.rule}"] += 1
    return _with_columns(context, row, {name: getattr(result, name) for name in names} | _breakdown_columns(result))


def _breakdown_columns(result: Grade | Verdict) -> OutputRow:
    """Return the columns that only a row with a checklist or several rubrics gets."""
    if isinstance(result, Grade):
        parts = {"criteria": _as_cell(result.criteria), "rubric_scores": result.rubrics}
    else:
        parts = {
            "criteria_a": _as_cell(result.criteria_a),
            "criteria_b": _as_cell(result.criteria_b),
            "rubric_p_a": result.rubrics,
        }
    return {name: cell for name, cell in parts.items() if cell}


def _as_cell(criteria: list[CriterionGrade]) -> list[dict[str, Any]]:
    return [asdict(criterion) | {"tags": list(criterion.tags)} for criterion in criteria]


def _with_columns(context: Context, row: Row, added: OutputRow) -> Result:
    error = added["error"]
    if error:
        added["error"] = f"{row.position}: {error}"
    output = renamed(added, context.output_names)
    # The check at the start saw only the first rows, and not the columns that a checklist adds.
    refuse_to_overwrite(row.given, output, can_rename=added.keys() - {"completion", "completions"})
    return Result([row.given | output], error)
