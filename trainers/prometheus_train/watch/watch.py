"""Watches one run: each evaluation is graded, searched for spreading phrases, stored and reported."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_reward import JudgeError
from prometheus_reward.runtime import Ranks, on_rank_zero, write_json
from prometheus_reward.versus import in_words
from prometheus_train.watch import before_after
from prometheus_train.watch.best import Keeper, Save, best_kept
from prometheus_train.watch.changes import mean_of
from prometheus_train.watch.curves import Log
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation, History, NamedPhrase
from prometheus_train.watch.graders import FunctionGrader, Grader, JudgeGrader, Panel
from prometheus_train.watch.page import FILE, Page, examples_of
from prometheus_train.watch.phrases import Spread, spreading_phrases, worth_of
from prometheus_train.watch.run_findings import Findings
from prometheus_train.watch.samples import Row, WatchedSample, id_of
from prometheus_train.watch.words import habits_of

logger = logging.getLogger(__name__)

Policy = str | Save
"""The folder within the run's that holds a step's weights, or how to save them if they turn out to be the best."""


class Watch:
    """Grades a run's evaluations, keeps its best policy, and writes its report.

    Every rank must make each call, except `training_logged` and `reporting_a_stop`.

    `heldout` has a row for each completion that is sampled at the start and at the end. Without any, the evaluations
    are of the training's own samples, which aren't graded again. `unit` is what the steps are called.
    """

    def __init__(
        self,
        folder: Path,
        heldout: Sequence[Row],
        judge: JudgeGrader,
        second: JudgeGrader | None = None,
        functions: Sequence[FunctionGrader] = (),
        unit: str = "step",
    ) -> None:
        judges = {JUDGE: judge, SECOND_JUDGE: second} if second else {JUDGE: judge}
        graders: dict[str, Grader] = {**judges, **{f"reward function {each.name}": each for each in functions}}
        self.history = History(folder)
        self._panel = Panel(graders if heldout else {}, self.history)
        self._keeper = Keeper(folder, self.history)
        self._page = Page({name: grader.in_words for name, grader in judges.items()})
        self._folder, self._judge, self._unit = folder, judge, unit
        self._is_heldout, self._source = bool(heldout), id_of(heldout)

    # What a recipe calls, in this order

    def resume(self, step: int) -> None:
        """Carry on from this step, which is 0 for a new run."""
        self.history.load(step, self._source)
        self._panel.forget_others()
        self._keeper.resume(step)
        self._report()

    def begin(self, before: Sequence[WatchedSample]) -> None:
        """Record the starting policy's samples. The judge grades them later, since `compare` does that anyway."""
        if self.history.at(0) is None:
            self._add(0, before)
        self._panel.grade(skip=JUDGE)
        self._report()
        self._log_findings(problems_only=True)

    def evaluate(self, step: int, samples: Sequence[WatchedSample], policy: Policy | None = None) -> None:
        now = self._add(step, samples)
        self._analyse(now, samples, policy)
        self._report()
        if means := [f"{name} {mean_of(scores).value:.2f}" for name in now.gradings if (scores := now.scores(name))]:
            logger.info("Held-out means at %s %d: %s.", self._unit, step, ", ".join(means))
        self._log_findings(problems_only=True)

    def training_logged(self, log: Log, status: str) -> None:
        self._page.log, self._page.status = log, status
        if self._page.is_due:
            self._page.write(self._findings)

    def checkpoint_saved(self, step: int) -> None:
        self._keeper.checkpoint = step
        self._keeper.delete_outdated()

    def compare(self, step: int, after: Sequence[WatchedSample], policy: Policy, pairwise: bool) -> None:
        """Run the last evaluation, compare it with the first, and write heldout.json."""
        first, before = self.history.evaluations[0], self.history.samples(0)
        now = self._add(step, after)
        outcomes = before_after.compare(self._judge, before, after)
        first.add(JUDGE, self._judge.grading_from([outcome.grade_b for outcome in outcomes]))
        now.add(JUDGE, self._judge.grading_from([outcome.grade_a for outcome in outcomes]))
        self.history.save(first)
        self._keeper.checkpoint = step
        self._analyse(now, after, policy)

        summary = before_after.summary_of(outcomes, pairwise) | self._summary_of_others(first, now)
        rows = before_after.rows_of(outcomes, before, after)
        on_rank_zero(lambda: write_json(self._folder / "heldout.json", summary | {"rows": rows}))
        self._page.versus = summary["versus"]
        before_after.log_examples(outcomes)
        logger.info("\n%s", "\n".join(in_words(summary["versus"])))

    def finish(self) -> None:
        self._page.status = "Finished."
        self._report()
        self._log_findings(problems_only=False)
        if not self._is_heldout:
            logger.info("Without `heldout_dataset_name`, there is no before against after.")
        logger.info("The report is %s.", self._folder / FILE)

    @contextmanager
    def reporting_a_stop(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._page.status += " The run has stopped here."
            self._page.write(self._findings)
            raise

    # An evaluation's steps

    def _add(self, step: int, samples: Sequence[WatchedSample]) -> Evaluation:
        """Return the step's evaluation. If a restarted run comes to the same samples again, it keeps their grades."""
        samples_id = id_of([sample.completion for sample in samples])
        evaluation = self.history.at(step)
        if evaluation is None or evaluation.samples_id != samples_id:
            prompts = [sample.prompt_id for sample in samples]
            evaluation = Evaluation(step, self._source, samples_id, prompts, habits_of(samples))
            self.history.add(evaluation, samples)
        return evaluation

    def _analyse(self, now: Evaluation, samples: Sequence[WatchedSample], policy: Policy | None) -> None:
        self._panel.grade()
        first = self.history.evaluations[0]
        if first is not now:
            before = self.history.samples(first.step)
            spreads = on_rank_zero(lambda: spreading_phrases(before, samples))
            now.phrases = [self._measure_phrase(spread, now, samples) for spread in spreads]
        if callable(policy):
            self._keeper.keep_if_best(now, policy)
        else:
            now.policy = policy
        now.fall = self._panel.fall_to(now)
        self.history.save(now)
        self._keeper.delete_outdated()

    def _measure_phrase(self, spread: Spread, now: Evaluation, samples: Sequence[WatchedSample]) -> NamedPhrase:
        scores = now.gradings[JUDGE].scores if JUDGE in now.gradings else None
        try:
            adds = None if JUDGE in now.troubles else worth_of(spread.words, samples, scores, self._judge)
        except JudgeError:
            adds = None
        return NamedPhrase(spread.text, spread.before, spread.now, adds)

    # Telling the user

    @property
    def _findings(self) -> Findings:
        return Findings(self.history.evaluations, self._folder, self._unit, self._is_heldout)

    def _report(self) -> None:
        evaluations = self.history.evaluations
        if evaluations:
            shown = {each.step: each for each in (evaluations[0], best_kept(evaluations), evaluations[-1]) if each}
            self._page.examples = examples_of([(each, self.history.samples(step)) for step, each in shown.items()])
        self._page.write(self._findings)

    def _log_findings(self, problems_only: bool) -> None:
        if Ranks().rank != 0:
            return
        for finding in self._findings.all():
            if finding.level == "problem":
                logger.warning("Warning: %s", finding.text)
            elif not problems_only:
                logger.info("%s", finding.text)

    def _summary_of_others(self, first: Evaluation, now: Evaluation) -> dict[str, Any]:
        """Return what heldout.json holds besides the judge's figures."""
        summary = {"others": self._panel.gains(first, now), "phrases": now.phrases}
        if kept := best_kept(self.history.evaluations):
            return summary | {
                "diverged": bool(now.fall and now.fall.is_divergence) if SECOND_JUDGE in now.gradings else None,
                "best": {self._unit: kept.step, "folder": kept.policy},
            }
        return summary
