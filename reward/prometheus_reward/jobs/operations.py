"""What `score`, `compare`, `best-of-n` and `pairs` do with a batch of rows."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs.context import Candidates, Context, groups_of
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.judging import Method, Preferences, find_preferences
from prometheus_reward.results import Grade, Verdict
from prometheus_reward.rows import answer_of, in_prompts_form
from prometheus_reward.tables import Row

Record = dict[str, Any]
Forms = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Result:
    """What comes of one input row."""

    records: list[Record]
    error: str | None


class Operation(Protocol):
    def forms(self, sampling: bool) -> Forms:
        """The sets of columns that it can work from."""

    def reserves(self, form: Sequence[str]) -> Sequence[str]:
        """The columns that it writes, which the input must not have."""

    async def run(self, context: Context, rows: list[Row]) -> list[Result]: ...


@dataclass(frozen=True)
class Score:
    def forms(self, sampling: bool) -> Forms:
        return [["prompt", "completion"]]

    def reserves(self, form: Sequence[str]) -> Sequence[str]:
        return ["score", "reward", "probs", "feedback", "rule", "error"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        grades = await context.judging.grade([(context.task(r), answer_of(r.values.get("completion"))) for r in rows])
        return [
            _with_result(row, grade, self.reserves(context.form), context.summary)
            for row, grade in zip(rows, grades, strict=True)
        ]


@dataclass(frozen=True)
class Compare:
    def forms(self, sampling: bool) -> Forms:
        return [["prompt", "completion_a", "completion_b"]]

    def reserves(self, form: Sequence[str]) -> Sequence[str]:
        return ["p_a", "winner", "feedback", "rule", "error"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        verdicts = await context.judging.compare(
            [
                (context.task(r), answer_of(r.values.get("completion_a")), answer_of(r.values.get("completion_b")))
                for r in rows
            ]
        )
        context.summary.counts.update(f"Winner {verdict.winner}" for verdict in verdicts if verdict.winner)
        return [
            _with_result(row, verdict, self.reserves(context.form), context.summary)
            for row, verdict in zip(rows, verdicts, strict=True)
        ]


@dataclass(frozen=True)
class BestOfN:
    method: Method = "absolute"

    def forms(self, sampling: bool) -> Forms:
        return [["prompt"] if sampling else ["prompt", "completions"]]

    def reserves(self, form: Sequence[str]) -> Sequence[str]:
        return ["completions"] * ("completions" not in form) + ["completion", "best", "rewards", "error"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        groups = await groups_of(context, rows)
        rankings = await context.judging.rank([(g.task, list(map(answer_of, g.texts))) for g in groups], self.method)
        results = []
        for row, group, ranked in zip(rows, groups, rankings, strict=True):
            error = group.task.message if isinstance(group.task, Failure) else ranked.error
            best = None if ranked.best is None else group.texts[ranked.best]
            values = [group.texts] * bool(context.sampler) + [best, ranked.best, ranked.rewards, error]
            results.append(_extended(row, dict(zip(self.reserves(context.form), values, strict=True))))
            context.summary.add_failures(ranked.failures)
        return results


@dataclass(frozen=True)
class Pairs:
    method: Method
    every_pair: bool
    min_gap: float
    format: Literal["dpo", "kto"] = "dpo"

    def forms(self, sampling: bool) -> Forms:
        given = [["prompt", "completions"], ["prompt", "chosen", "rejected"], ["chosen", "rejected"]]
        return [["prompt"]] if sampling else given

    def reserves(self, form: Sequence[str]) -> Sequence[str]:
        written = ["chosen", "rejected"] if self.format == "dpo" else ["completion", "label"]
        # Relabelling replaces the pair, and with it the gap.
        return [name for name in written if name not in form] + ["reward_gap"] * ("chosen" not in form)

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        groups = await groups_of(context, rows)
        answered = [(group.task, list(map(answer_of, group.texts))) for group in groups]
        found = await find_preferences(context.judging, answered, self.method, self.every_pair, self.min_gap)
        return [self._result(context, *each) for each in zip(rows, groups, found, strict=True)]

    def _result(self, context: Context, row: Row, group: Candidates, found: Preferences) -> Result:
        counts = context.summary.counts
        context.summary.add_failures(found.failures)
        if found.dropped:
            counts[f"Prompts dropped, {found.dropped}"] += 1
        refuse_clash(row.given, self.reserves(context.form))
        consumed = {"reward_gap", *(context.found[name] for name in context.form)}
        rest = {name: value for name, value in row.given.items() if name not in consumed}
        refuse_clash(rest, ["prompt", "chosen", "rejected"])
        if "chosen" in context.form and "margin" in rest:
            raise InputError("RewardTrainer would put the old labels' `margin` into its loss. Remove that column.")
        records: list[Record] = []
        labelled: set[int] = set()
        for pair in found.pairs:
            chosen, rejected = (in_prompts_form(group.prompt, group.texts[i]) for i in (pair.chosen, pair.rejected))
            counts["Pairs"] += 1
            counts["Pairs whose chosen one is the longer"] += len(str(answer_of(chosen))) > len(
                str(answer_of(rejected))
            )
            if "chosen" in context.form:
                counts["Pairs whose label the judge reversed"] += pair.chosen == 1
                rest = _sides_swapped(rest) if pair.chosen == 1 else rest
            if self.format == "dpo":
                records.append({"chosen": chosen, "rejected": rejected, "reward_gap": pair.gap})
                continue
            # With every pair, a middling completion both wins and loses, so it is neither good nor bad.
            winners, losers = ({getattr(p, side) for p in found.pairs} for side in ("chosen", "rejected"))
            for index, text in ((pair.chosen, chosen), (pair.rejected, rejected)):
                if index not in labelled | (winners & losers):
                    labelled.add(index)
                    records.append({"completion": text, "label": index in winners, "reward_gap": pair.gap})
        return Result([{"prompt": group.prompt} | record | rest for record in records], found.error)


def _sides_swapped(row: Record) -> Record:
    """Columns such as `score_chosen` and `score_rejected` follow their completions."""
    twins = {name: name.replace("chosen", "rejected") for name in row if "chosen" in name}
    twins |= {twin: name for name, twin in twins.items()}
    return {name: row.get(twins.get(name, name), value) for name, value in row.items()}


def _with_result(row: Row, result: Grade | Verdict, names: Sequence[str], summary: Summary) -> Result:
    if result.rule:
        summary.counts[f"Failed by rule, {result.rule}"] += 1
    return _extended(row, {name: getattr(result, name) for name in names})


def _extended(row: Row, added: Record) -> Result:
    refuse_clash(row.given, added)
    error = added["error"]
    return Result([row.given | added | {"error": error and f"{row.position}: {error}"}], error)


def refuse_clash(given: Container[str], written: Iterable[str]) -> None:
    if clash := next((name for name in written if name in given), None):
        raise InputError(f"The output would overwrite the input's column {clash!r}. Rename or remove that column.")
