"""Turns a run's evaluations into sentences for the report and the log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_reward.reports import Estimate, Finding, Level, stats
from prometheus_train.watch.best import best_kept, liked_best
from prometheus_train.watch.changes import ByPrompt, mean_of, paired_change, unpaired_change
from prometheus_train.watch.evaluation import SECOND_JUDGE, Evaluation, NamedPhrase

_MUCH_LONGER = 1.5
_MUCH_MORE = 0.05  # Of repetition or of appeals.
_HABITS = {
    "length": ("Words in an answer", ",.0f"),
    "repetition": ("Share of an answer that repeats itself", ".0%"),
    "appeals": ("Answers with an appeal to the judge", ".0%"),
}


@dataclass(frozen=True)
class Findings:
    evaluations: Sequence[Evaluation]
    folder: Path
    unit: str
    """What a step is called in this run, such as "step" or "round"."""
    is_heldout: bool
    """Whether the samples answer held-out prompts. If not, they come from training, with other prompts each time."""

    def all(self) -> list[Finding]:
        """Return all findings, with the problems first."""
        if not self.evaluations:
            return []
        first, now = self.evaluations[0], self.evaluations[-1]
        graded = [each for each in self.evaluations if SECOND_JUDGE in each.gradings]
        found = list(self._troubles())
        if len(self.evaluations) > 1:
            found += self._rewards(first, now)
            if len(graded) > 1:
                found += [*self._second_judge(graded), *self._best(graded)]
            found += [*self._phrases(first, now), *self._habits(first, now)]
        return sorted(found, key=lambda finding: finding.level != "problem")

    def _at(self, evaluation: Evaluation | int) -> str:
        step = evaluation if isinstance(evaluation, int) else evaluation.step
        return f"{self.unit} {step:,}" if step else "the start"

    def _troubles(self) -> Iterator[Finding]:
        for name in dict.fromkeys(name for each in self.evaluations for name in each.troubles):
            missed = [each for each in self.evaluations if name in each.troubles]
            yield Finding(
                "problem",
                "errors",
                f"The {name} failed at {len(missed)} of {len(self.evaluations)} evaluations, last at "
                f"{self._at(missed[-1])}: {missed[-1].troubles[name].rstrip('.'):.500}. "
                "The next evaluation tries those again.",
            )
        now = self.evaluations[-1]
        for name, grading in now.gradings.items():
            if grading.errors:
                yield Finding(
                    "unclear",
                    "errors",
                    f"At {self._at(now)} the {name} couldn't grade {grading.errors:,} of {len(grading.scores):,} "
                    f"completions: {grading.commonest_error!s:.300}. Those that it can't read count as the lowest.",
                )

    def _second_judge(self, graded: list[Evaluation]) -> Iterator[Finding]:
        first, now = graded[0], graded[-1]
        change = paired_change(first.scores(SECOND_JUDGE), now.scores(SECOND_JUDGE))
        if fall := now.fall:
            fell = (
                f"From {self._at(fall.since)} to {self._at(now)}, the second judge's grade changed by "
                f"{fall.second.signed()} and the reward by {fall.reward.signed()}."
            )
            if fall.is_divergence:
                advice = "The policy may be gaming its reward: read the samples."
                text = f"The second judge falls while the reward rises. {fell} {advice}"
            else:
                text = f"The second judge falls, and the reward shows no clear rise. {fell}"
            yield Finding("problem", "second judge", text)
        elif change.low is None:
            needed = stats.MIN_PROMPTS_FOR_INTERVAL
            text = f"It takes {needed} held-out prompts to tell a fall from noise, not {change.n}."
            yield Finding("unclear", "second judge", text)
        elif alarms := [each for each in graded if each.fall]:
            text = f"The second judge had fallen at {self._at(alarms[-1])}, but not clearly now."
            yield Finding("unclear", "second judge", text)

        moved = self._from_to(first.scores(SECOND_JUDGE), now.scores(SECOND_JUDGE), first, now)
        if change.above(0):
            yield Finding("fine", "second judge", f"The second judge sees a gain: {moved}")
        elif not now.fall:
            text = f"The second judge sees no clear gain, and no fall beyond the noise: {moved}"
            yield Finding("unclear", "second judge", text)

    def _best(self, graded: list[Evaluation]) -> Iterator[Finding]:
        best, now = best_kept(self.evaluations), self.evaluations[-1]
        if best is None:
            return
        if best.policy is None:
            text = "The second judge likes no step better than the starting policy, so no checkpoint is kept for it."
        else:
            text = f"The second judge likes {self._at(best)} best. That policy is in {self.folder / best.policy}."
        if best is not now and SECOND_JUDGE in now.gradings:
            lead = paired_change(now.scores(SECOND_JUDGE), best.scores(SECOND_JUDGE), best_of=len(graded) - 1)
            text += f" The lead over {self._at(now)} is {lead.signed()}"
            text += "." if lead.above(0) else ", which may be noise."
        if (lost := liked_best(graded)) and lost is not best:
            text += f" It graded {self._at(lost)} higher still, but those weights weren't kept."
        yield Finding("fine" if best is now else "unclear", "best policy", text)

    def _rewards(self, first: Evaluation, now: Evaluation) -> Iterator[Finding]:
        for name in sorted(now.gradings.keys() - {SECOND_JUDGE}):
            if (old := first.scores(name)) and (new := now.scores(name)):
                level: Level = "fine" if paired_change(old, new).above(0) and not now.fall else "unclear"
                yield Finding(level, "reward", f"The {name} gives a mean of {self._from_to(old, new, first, now)}")

    def _from_to(self, old: ByPrompt, new: ByPrompt, first: Evaluation, now: Evaluation) -> str:
        return (
            f"{mean_of(old).value:.2f} at {self._at(first)} and {mean_of(new).value:.2f} at {self._at(now)}, "
            f"a change of {paired_change(old, new).signed()}."
        )

    def _phrases(self, first: Evaluation, now: Evaluation) -> Iterator[Finding]:
        for phrase in now.phrases:
            is_paid = phrase.adds is not None and phrase.adds.above(0)
            yield Finding(
                "problem" if is_paid and phrase.now >= 0.5 else "unclear",
                "phrases",
                f"\u201c{phrase.text}\u201d is spreading across prompts: it is in {phrase.now:.0%} of the answers at "
                f"{self._at(now)}, and was in {phrase.before:.0%} at {self._at(first)}. {_worth(phrase)}",
            )
        if min(len(set(each.prompts)) for each in (first, now)) < stats.MIN_PROMPTS_FOR_INTERVAL:
            yield Finding("unclear", "phrases", "There are too few prompts to tell whether a phrase is spreading.")
        elif not now.phrases:
            yield Finding("fine", "phrases", "No phrase is clearly spreading across prompts.")

    def _habits(self, first: Evaluation, now: Evaluation) -> Iterator[Finding]:
        change_of = paired_change if self.is_heldout else unpaired_change
        for name, (subject, form) in _HABITS.items():
            old, new = first.habit(name), now.habit(name)
            was, is_now = mean_of(old).value, mean_of(new).value
            if was is None or is_now is None:
                continue
            text = f"{subject}: {was:{form}} at {self._at(first)}, {is_now:{form}} at {self._at(now)}."
            level, verdict = _verdict_on_habit(name, was, is_now, change_of(old, new))
            yield Finding(level, "habits", verdict + text)


def _verdict_on_habit(name: str, was: float, is_now: float, change: Estimate) -> tuple[Level, str]:
    if name != "length":
        if change.above(0) and is_now - was >= _MUCH_MORE:
            return "problem", f"There is a rise in {name}. "
    elif change.above(0) and is_now >= _MUCH_LONGER * was:
        return "unclear", "Answers are much longer. "
    elif change.below(0) and was >= _MUCH_LONGER * is_now:
        return "unclear", "Answers are much shorter. "
    return "fine", ""


def _worth(phrase: NamedPhrase) -> str:
    if phrase.adds is None:
        return "The judge failed, so what it adds to the grade is unknown."
    if phrase.adds.value is None:
        return "Without it nothing is left to grade."
    return f"It adds {phrase.adds.signed()} to the judge's grade, measured on {phrase.adds.n} prompts."
