"""The `pairs` operation: preference pairs in the dataset formats that TRL trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs.context import (
    Candidates,
    Context,
    Form,
    OutputRow,
    Result,
    candidates_of,
    refuse_to_overwrite,
)
from prometheus_reward.judging import Method, Preference, Preferences, find_preferences
from prometheus_reward.rows import (
    Group,
    TrlText,
    checked,
    in_one_form,
    normalized,
    require_trainable,
    template_options_of,
    tools_of,
)
from prometheus_reward.tables import Row

CUT_OFF = "cut_off"
"""The column, or the suffix of the columns, that says whether the token limit cut a sample off."""
SAMPLED_TEXT = "sampled_text"
TEMPLATE_DATE = "chat_template_date"
"""The column with the date that a chat template wrote into the prompt of sampled completions."""


@dataclass(frozen=True)
class _Side:
    completion: TrlText
    columns: OutputRow
    """The columns that describe this completion alone: whether it was cut off, or its cells in a long table."""


@dataclass(frozen=True)
class Pairs:
    method: Method
    every_pair: bool
    min_gap: float
    format: Literal["dpo", "kto"] = "dpo"
    keep_sampled_text: bool = False
    """Whether to add each sample's exact text, which a chat template may not reproduce from its message."""

    def forms(self, sampling: bool) -> Sequence[Form]:
        if sampling:
            return [["prompt"]]
        return [["prompt", "completions"], ["prompt", "chosen", "rejected"]]

    def added_columns(self, form: Form) -> Sequence[str]:
        names = ["chosen", "rejected"] if self.format == "dpo" else ["completion", "label"]
        if _is_relabelling(form):  # The new pair and its gap replace the old ones.
            return [name for name in names if name not in form]
        return [*names, "reward_gap"]

    def columns_to_rename(self) -> Sequence[str]:
        return []  # TRL's trainers need these very names.

    async def run(self, context: Context, rows: list[Row]) -> list[Result]:
        all_candidates = await candidates_of(context, rows)
        groups = [_trainable_group(candidates) for candidates in all_candidates]
        all_preferences = await find_preferences(context.judge, groups, self.method, self.every_pair, self.min_gap)
        return [self._result(context, *each) for each in zip(rows, all_candidates, all_preferences, strict=True)]

    def _result(self, context: Context, row: Row, candidates: Candidates, preferences: Preferences) -> Result:
        _add_to_summary(context, candidates, preferences)
        others = self._other_columns(context, row)
        if not preferences.pairs:
            return Result([], preferences.error)
        shown = _shown_with_prompt(row)
        if isinstance(shown, Failure):
            return Result([], shown.message)
        if _is_relabelling(context.form) and preferences.pairs[0].chosen == 1:
            others = _after_reversal(context, row, others)
        prompt, sides = _in_trl_form(row, candidates, preferences.pairs, has_tools=bool(shown.get("tools")))
        if self.keep_sampled_text and candidates.samples:
            for i, sample in enumerate(candidates.samples.completions):
                sides[i].columns[SAMPLED_TEXT] = sample.text
        if candidates.samples and (date := candidates.samples.prompt.date):
            refuse_to_overwrite(others, [TEMPLATE_DATE])
            shown[TEMPLATE_DATE] = date.isoformat()
        in_format = _dpo_rows if self.format == "dpo" else _kto_rows
        output = [{"prompt": prompt} | each | shown | others for each in in_format(sides, preferences.pairs)]
        return Result(output, preferences.error)

    def _other_columns(self, context: Context, row: Row) -> OutputRow:
        """Return the input's cells that pass through to the output, and raise if the output would overwrite one."""
        others = {name: value for name, value in row.given.items() if name not in row.consumed}
        refuse_to_overwrite(others, ["prompt", "chosen", "rejected", *self.added_columns(context.form)])
        refuse_to_overwrite(
            others, [f"{side}_{name}" for side in ("chosen", "rejected") for name in row.per_completion]
        )
        if context.sampler:
            refuse_to_overwrite(others, [CUT_OFF, f"chosen_{CUT_OFF}", f"rejected_{CUT_OFF}"])
        if _is_relabelling(context.form) and "margin" in others:
            raise InputError("RewardTrainer would put the old labels' `margin` into its loss. Remove that column.")
        others.pop("reward_gap", None)
        return {name: value for name, value in others.items() if name not in row.per_completion}


def twin_columns(names: Sequence[str]) -> dict[str, str]:
    """Map each of two columns such as `score_chosen` and `Score_Rejected` to the other. A reversed pair swaps them."""
    by_spelling = {normalized(name): name for name in names}
    twins = {}
    for spelling, name in by_spelling.items():
        twin = by_spelling.get(spelling.replace("chosen", "rejected"), name)
        if twin != name:
            twins[name], twins[twin] = twin, name
    return twins


def _after_reversal(context: Context, row: Row, others: OutputRow) -> OutputRow:
    """Return the cells that pass through, with twin columns swapped, for a pair whose label the judge has reversed."""
    twins = twin_columns([*context.column_names, *others])
    swapped = {twins.get(name, name): value for name, value in others.items()}
    # The binarized UltraFeedback and its like repeat the chosen conversation in `messages`.
    if "messages" in others and "rejected" in row.given and others["messages"] == row.given.get("chosen"):
        swapped["messages"] = row.given["rejected"]
    for name in others:
        if name not in twins and ("chosen" in name.lower() or "rejected" in name.lower()):
            context.summary.counts[f"Reversed pairs whose {name!r} has no twin, and still describes the old label"] += 1
    return swapped


def _trainable_group(candidates: Candidates) -> Group:
    """Fail whatever a trainer couldn't tokenize before it is judged, so that the other completions can make a pair."""
    task, answers = candidates.group
    if isinstance(task, Failure):
        return task, answers
    bad_prompt = checked("prompt", require_trainable, candidates.prompt)
    bad_completions = [checked("completion", require_trainable, each) for each in candidates.completions]
    return bad_prompt or task, [bad or answer for bad, answer in zip(bad_completions, answers, strict=True)]


def _is_relabelling(form: Form) -> bool:
    return "chosen" in form


def _shown_with_prompt(row: Row) -> OutputRow | Failure:
    """Return the row's tools and template options, under the names and in the forms that TRL reads."""
    shown = {}
    for name, read in (("tools", tools_of), ("chat_template_kwargs", template_options_of)):
        if name in row.values:
            shown[name] = checked(name, read, row.values[name])
            if isinstance(failure := shown[name], Failure):
                return failure
    return shown


def _in_trl_form(
    row: Row, candidates: Candidates, pairs: list[Preference], has_tools: bool
) -> tuple[TrlText, dict[int, _Side]]:
    """Return the prompt, and the completions by their index, in the form that TRL trains on."""
    if samples := candidates.samples:
        # The prompt stays as the policy saw it, so that a trainer applies the chat template only if sampling did.
        is_chat = not isinstance(samples.prompt.prompt, str)
        return samples.prompt.prompt, {
            i: _Side([each.message] if is_chat else each.text, {CUT_OFF: not each.finished})
            for i, each in enumerate(samples.completions)
        }
    paired = sorted({i for pair in pairs for i in (pair.chosen, pair.rejected)})
    prompt, completions = in_one_form(candidates.prompt, [candidates.completions[i] for i in paired], has_tools)
    return prompt, {
        i: _Side(completion, {name: cells[i] for name, cells in row.given.items() if name in row.per_completion})
        for i, completion in zip(paired, completions, strict=True)
    }


def _dpo_rows(sides: dict[int, _Side], pairs: list[Preference]) -> list[OutputRow]:
    rows = []
    for pair in pairs:
        chosen, rejected = sides[pair.chosen], sides[pair.rejected]
        row: OutputRow = {"chosen": chosen.completion, "rejected": rejected.completion, "reward_gap": pair.gap}
        for name in chosen.columns:
            row |= {f"chosen_{name}": chosen.columns[name], f"rejected_{name}": rejected.columns[name]}
        rows.append(row)
    return rows


def _kto_rows(sides: dict[int, _Side], pairs: list[Preference]) -> list[OutputRow]:
    """Return a row for each completion that only wins or only loses, with the gap of its first pair."""
    winners = {pair.chosen for pair in pairs}
    losers = {pair.rejected for pair in pairs}
    gaps: dict[int, float] = {}
    for pair in pairs:
        gaps.setdefault(pair.chosen, pair.gap)
        gaps.setdefault(pair.rejected, pair.gap)
    rows = []
    for i, gap in gaps.items():
        if i in winners and i in losers:
            continue
        rows.append({"completion": sides[i].completion, "label": i in winners, **sides[i].columns, "reward_gap": gap})
    return rows


def _add_to_summary(context: Context, candidates: Candidates, preferences: Preferences) -> None:
    counts = context.summary.counts
    context.summary.add_failures(preferences.failures)
    if preferences.dropped:
        counts[f"Prompts dropped, {preferences.dropped}"] += 1
    lengths = [0 if isinstance(answer, Failure) else len(answer.text) for answer in candidates.answers]
    for pair in preferences.pairs:
        counts["Pairs"] += 1
        counts["Pairs whose chosen one is the longer"] += lengths[pair.chosen] > lengths[pair.rejected]
        if _is_relabelling(context.form):
            counts["Pairs whose label the judge reversed"] += pair.chosen == 1
