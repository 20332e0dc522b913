"""The `pairs` operation: preference pairs in the dataset formats that TRL trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prometheus_reward.errors import InputError
from prometheus_reward.jobs.candidates import Candidates, candidates_of
from prometheus_reward.jobs.context import Context, Form, OutputRow, Result, refuse_to_overwrite
from prometheus_reward.judging import Method, Preference, Preferences, find_preferences
from prometheus_reward.rows import Text, answer_of, in_prompts_form
from prometheus_reward.tables import Row


@dataclass(frozen=True)
class Pairs:
    method: Method
    every_pair: bool
    min_gap: float
    format: Literal["dpo", "kto"] = "dpo"

    def forms(self, sampling: bool) -> Sequence[Form]:
        if sampling:
            return [["prompt"]]
        return [["prompt", "completions"], ["prompt", "chosen", "rejected"], ["chosen", "rejected"]]

    def added_columns(self, form: Form) -> Sequence[str]:
        names = ["chosen", "rejected"] if self.format == "dpo" else ["completion", "label"]
        if _is_relabelling(form):  # The new pair and its gap replace the old ones.
            return [name for name in names if name not in form]
        return [*names, "reward_gap"]

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        all_candidates = await candidates_of(context, rows)
        groups = [candidates.group for candidates in all_candidates]
        all_preferences = await find_preferences(context.judge, groups, self.method, self.every_pair, self.min_gap)
        return [self._result(context, *each) for each in zip(rows, all_candidates, all_preferences, strict=True)]

    def _result(self, context: Context, row: Row, candidates: Candidates, preferences: Preferences) -> Result:
        _add_to_summary(context, candidates, preferences)
        others = self._other_columns(context, row)
        if _is_relabelling(context.form) and any(pair.chosen == 1 for pair in preferences.pairs):
            others = _with_sides_swapped(others)
        completions = [in_prompts_form(candidates.prompt, completion) for completion in candidates.completions]
        in_format = _dpo_rows if self.format == "dpo" else _kto_rows
        output = [{"prompt": candidates.prompt} | each | others for each in in_format(completions, preferences.pairs)]
        return Result(output, preferences.error)

    def _other_columns(self, context: Context, row: Row) -> OutputRow:
        """Those that pass through to the output."""
        refuse_to_overwrite(row.given, self.added_columns(context.form))
        replaced = {"reward_gap", *(context.found[name] for name in context.form)}
        others = {name: value for name, value in row.given.items() if name not in replaced}
        refuse_to_overwrite(others, ["prompt", "chosen", "rejected"])
        if _is_relabelling(context.form) and "margin" in others:
            raise InputError("RewardTrainer would put the old labels' `margin` into its loss. Remove that column.")
        return others


def _is_relabelling(form: Form) -> bool:
    return "chosen" in form


def _dpo_rows(completions: list[Text], pairs: list[Preference]) -> list[OutputRow]:
    return [
        {"chosen": completions[pair.chosen], "rejected": completions[pair.rejected], "reward_gap": pair.gap}
        for pair in pairs
    ]


def _kto_rows(completions: list[Text], pairs: list[Preference]) -> list[OutputRow]:
    """One row for each completion that only wins or only loses, with the gap of its first pair."""
    winners = {pair.chosen for pair in pairs}
    losers = {pair.rejected for pair in pairs}
    gaps: dict[int, float] = {}
    for pair in pairs:
        gaps.setdefault(pair.chosen, pair.gap)
        gaps.setdefault(pair.rejected, pair.gap)
    return [
        {"completion": completions[i], "label": i in winners, "reward_gap": gap}
        for i, gap in gaps.items()
        if not (i in winners and i in losers)
    ]


def _with_sides_swapped(row: OutputRow) -> OutputRow:
    """Columns such as `score_chosen` and `score_rejected` follow their completions."""
    swapped = dict(row)
    for name in row:
        twin = name.replace("chosen", "rejected")
        if twin != name and twin in row:
            swapped[name], swapped[twin] = row[twin], row[name]
    return swapped


def _add_to_summary(context: Context, candidates: Candidates, preferences: Preferences) -> None:
    counts = context.summary.counts
    context.summary.add_failures(preferences.failures)
    if preferences.dropped:
        counts[f"Prompts dropped, {preferences.dropped}"] += 1
    lengths = [len(str(answer_of(completion))) for completion in candidates.completions]
    for pair in preferences.pairs:
        counts["Pairs"] += 1
        counts["Pairs whose chosen one is the longer"] += lengths[pair.chosen] > lengths[pair.rejected]
        if _is_relabelling(context.form):
            counts["Pairs whose label the judge reversed"] += pair.chosen == 1
