"""Watching one run: each evaluation is graded, searched, stored and reported."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prometheus_reward import JudgeError
from prometheus_reward.runtime import Ranks, write_json
from prometheus_reward.versus import in_words
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.watch import before_after, best
from prometheus_train.watch.changes import by_prompt, mean_of, paired_change
from prometheus_train.watch.curves import Log
from prometheus_train.watch.divergence import Fall, Look, find_fall
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation, NamedPhrase
from prometheus_train.watch.examples import examples_of
from prometheus_train.watch.findings import Findings
from prometheus_train.watch.graders import FunctionGrader, Grader, JudgeGrader
from prometheus_train.watch.habits import habits_of
from prometheus_train.watch.history import History
from prometheus_train.watch.page import FILE, Page
from prometheus_train.watch.phrase_worth import worth_of
from prometheus_train.watch.phrases import Spread, spreading_phrases
from prometheus_train.watch.samples import Row, Sample, id_of

logger = logging.getLogger(__name__)

Policy = str | best.Save
"""The folder within the run's that holds a step's weights, or how to save them if they turn out to be the best."""


class Watch:
    """Every rank must make each call, but for `training_logged` and `reporting_a_stop`.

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
        self.history = History(folder)
        judges = {JUDGE: judge, SECOND_JUDGE: second} if second else {JUDGE: judge}
        self._graders: dict[str, Grader] = {}
        if heldout:
            self._graders = {**judges, **{f"reward function {function.name}": function for function in functions}}
        self._folder, self._judge, self._unit = folder, judge, unit
        self._is_heldout, self._source = bool(heldout), id_of(heldout)
        self._page = Page({name: grader.in_words for name, grader in judges.items()})
        self._checkpoint = 0

    # What a recipe calls, in this order

    def resume(self, step: int) -> None:
        """Carry on from this step, which is 0 for a new run."""
        self.history.load(step, self._source)
        self._checkpoint = step
        for evaluation in self.history.evaluations:
            evaluation.gradings = {name: each for name, each in evaluation.gradings.items() if name in self._graders}
            evaluation.troubles = {name: each for name, each in evaluation.troubles.items() if name in self._graders}
            if evaluation.policy and not on_rank_zero((self._folder / evaluation.policy).exists):
                evaluation.policy = None
        best.delete_all_but(self._folder, [evaluation.policy for evaluation in self.history.evaluations])
        self._report()

    def begin(self, before: Sequence[Sample]) -> None:
        """The judge grades these later: if there is no evaluation in between, the last one does that anyway."""
        if self.history.at(0) is None:
            self._add(0, before)
        self._grade_all(but=JUDGE)
        self._report()
        self._log_findings(problems_only=True)

    def evaluate(self, step: int, samples: Sequence[Sample], policy: Policy | None = None) -> None:
        self._analyse(self._add(step, samples), samples, policy)
        self._report()
        grades = [(name, mean_of(self.history.evaluations[-1].scores(name)).value) for name in self._graders]
        if shown := ", ".join(f"{name} {value:.2f}" for name, value in grades if value is not None):
            logger.info("Held-out means at %s %d: %s.", self._unit, step, shown)
        self._log_findings(problems_only=True)

    def training_logged(self, log: Log, status: str) -> None:
        self._page.log, self._page.status = log, status
        if self._page.is_due:
            self._page.write(self._findings)

    def checkpoint_saved(self, step: int) -> None:
        self._checkpoint = step
        self._delete_beaten_policies()

    def compare(self, step: int, after: Sequence[Sample], policy: Policy, pairwise: bool) -> None:
        """The last evaluation, with before against after in heldout.json."""
        first, before = self.history.evaluations[0], self.history.samples(0)
        now = self._add(step, after)
        outcomes = before_after.compare(self._judge, before, after)
        first.gradings[JUDGE] = self._judge.grading_from([outcome.grade_b for outcome in outcomes])
        now.gradings[JUDGE] = self._judge.grading_from([outcome.grade_a for outcome in outcomes])
        self.history.save(first)
        self._checkpoint = step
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

    def _add(self, step: int, samples: Sequence[Sample]) -> Evaluation:
        """A restarted run may come to the same samples again, and then keeps their grades."""
        samples_id = id_of([sample.completion for sample in samples])
        evaluation = self.history.at(step)
        if evaluation is None or evaluation.samples_id != samples_id:
            prompts = [sample.prompt_id for sample in samples]
            evaluation = Evaluation(step, self._source, samples_id, prompts, habits_of(samples))
            self.history.add(evaluation, samples)
        return evaluation

    def _analyse(self, now: Evaluation, samples: Sequence[Sample], policy: Policy | None) -> None:
        self._grade_all()
        first = self.history.evaluations[0]
        if first is not now:
            before = self.history.samples(first.step)
            spreads = on_rank_zero(lambda: spreading_phrases(before, samples))
            now.phrases = [self._named(spread, now, samples) for spread in spreads]
        self._keep_policy(now, policy)
        now.fall = self._fall_to(now)
        self.history.save(now)
        self._delete_beaten_policies()

    def _grade_all(self, but: str | None = None) -> None:
        """Whatever lacks a grading: the new evaluation, and any that a grader missed or that another one graded."""
        graded: set[int] = set()
        for name, grader in self._graders.items():
            if name != but:
                graded.update(self._catch_up(name, grader))
        for evaluation in self.history.evaluations:
            if evaluation.step in graded:
                evaluation.fall = self._fall_to(evaluation)
                self.history.save(evaluation)

    def _catch_up(self, name: str, grader: Grader) -> list[int]:
        """Returns the steps that it changed. It gives up at the first failure, since each may take minutes."""
        evaluations = self.history.evaluations
        missing = [each for each in evaluations if name not in each.gradings]
        try:
            identity = grader.identity()
            for each in evaluations:
                if name in each.gradings and each.gradings[name].by != identity:
                    del each.gradings[name]
            missing = [each for each in evaluations if name not in each.gradings]
            for each in reversed(missing):
                each.gradings[name] = grader.grading(self.history.samples(each.step))
        except JudgeError as error:
            for each in missing:
                each.troubles[name] = str(error)
        for each in evaluations:
            if name in each.gradings:
                each.troubles.pop(name, None)
        return [each.step for each in missing]

    def _named(self, spread: Spread, now: Evaluation, samples: Sequence[Sample]) -> NamedPhrase:
        scores = now.gradings[JUDGE].scores if JUDGE in now.gradings else None
        try:
            adds = None if JUDGE in now.troubles else worth_of(spread.words, samples, scores, self._judge)
        except JudgeError:
            adds = None
        return NamedPhrase(spread.text, spread.before, spread.now, adds)

    def _fall_to(self, now: Evaluation) -> Fall | None:
        if SECOND_JUDGE not in now.gradings:
            return None
        graded = [each for each in self.history.evaluations if each.step <= now.step and SECOND_JUDGE in each.gradings]
        return find_fall([Look(each.step, self._reward(each), each.scores(SECOND_JUDGE)) for each in graded])

    def _reward(self, evaluation: Evaluation) -> dict[str, float]:
        """By prompt: the weighted sum that training raises, without the penalties."""
        paying = {name: grader for name, grader in self._graders.items() if name != SECOND_JUDGE}
        if not paying.keys() <= evaluation.gradings.keys():
            return {}
        totals: list[float | None] = []
        for i, grade in enumerate(evaluation.gradings[JUDGE].scores):
            scores = [(grader, evaluation.gradings[name].scores[i]) for name, grader in paying.items()]
            total = sum(grader.reward(score) for grader, score in scores if score is not None)
            totals.append(None if grade is None else total)
        return by_prompt(evaluation.prompts, totals)

    # The best policy

    def _keep_policy(self, now: Evaluation, policy: Policy | None) -> None:
        if policy is None or isinstance(policy, str):
            now.policy = policy
            return
        holder = best.best_kept(each for each in self.history.evaluations if each is not now)
        if best.liked_best([holder, now] if holder else [now]) is now:
            now.policy = best.keep(self._folder, now.step, policy)

    def _delete_beaten_policies(self) -> None:
        """The best up to the last checkpoint stays too, since a restarted run forgets all that came after."""
        evaluations = self.history.evaluations
        if not evaluations or SECOND_JUDGE not in evaluations[-1].gradings:
            return
        up_to_checkpoint = [each for each in evaluations if each.step <= self._checkpoint]
        wanted = [each.policy for each in (best.best_kept(evaluations), best.best_kept(up_to_checkpoint)) if each]
        for each in evaluations:
            if best.is_ours(each.policy) and each.policy not in wanted:
                each.policy = None
                self.history.save(each)
        best.delete_all_but(self._folder, wanted)

    # Telling the user

    @property
    def _findings(self) -> Findings:
        return Findings(self.history.evaluations, self._folder, self._unit, self._is_heldout)

    def _report(self) -> None:
        evaluations = self.history.evaluations
        if evaluations:
            shown = {each.step: each for each in (evaluations[0], best.best_kept(evaluations), evaluations[-1]) if each}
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
        """What heldout.json says beyond the judge's figures."""
        others = {}
        for name in self._graders:
            if name != JUDGE:
                gain = paired_change(first.scores(name), now.scores(name))
                others[name] = {
                    "before": mean_of(first.scores(name)).value,
                    "after": mean_of(now.scores(name)).value,
                    "gain": gain.value,
                    "gain_interval": [gain.low, gain.high],
                    "error": now.troubles.get(name) or first.troubles.get(name),
                }
        summary = {"others": others, "phrases": [asdict(phrase) for phrase in now.phrases]}
        if kept := best.best_kept(self.history.evaluations):
            return summary | {
                "diverged": bool(now.fall and now.fall.is_divergence) if SECOND_JUDGE in now.gradings else None,
                "best": {self._unit: kept.step, "folder": kept.policy},
            }
        return summary
