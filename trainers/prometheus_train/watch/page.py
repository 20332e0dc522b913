"""Writes a run's report.html."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.reports import render, with_roles, write_page
from prometheus_reward.runtime import Ranks
from prometheus_reward.versus import section_of
from prometheus_train.watch.curves import Curve, Log, evaluation_curves, training_curves
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation
from prometheus_train.watch.run_findings import Findings
from prometheus_train.watch.samples import WatchedSample

logger = logging.getLogger(__name__)

FILE = "report.html"
_MOST_CURVES = 24  # In each of the two sections. A checklist may have hundreds of tags.
_MIN_SECONDS_BETWEEN = 30
_MAX_SHARE_OF_TIME = 0.01  # Writing the page may take this share of the run's time.
_SHOWN = 8
_MOST_CHARACTERS = 4000


@dataclass
class Page:
    judges: dict[str, str]
    """A description of each judge, by its name."""
    status: str = "Starting."
    log: Log = ()
    examples: list[dict[str, Any]] = field(default_factory=list)
    versus: dict[str, Any] | None = None
    _due_at: float = 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def write(self, findings: Findings) -> None:
        if Ranks().rank != 0:
            return
        started = time.monotonic()
        try:
            write_page(findings.folder / FILE, self._html(findings))
        except Exception as error:  # A fault in the report must not stop the training.
            logger.warning("Can't write %s: %s: %s", findings.folder / FILE, type(error).__name__, error)
        now = time.monotonic()
        self._due_at = now + max(_MIN_SECONDS_BETWEEN, (now - started) / _MAX_SHARE_OF_TIME)

    def _html(self, findings: Findings) -> str:
        of_training = training_curves(self.log)
        return render(
            "prometheus_train.watch/report.html.jinja",
            name=findings.folder.resolve().name,
            page=self,
            unit=findings.unit,
            is_heldout=findings.is_heldout,
            findings=findings.all(),
            missing=list(self._missing(findings, of_training)),
            of_evaluations=_plots(evaluation_curves(findings.evaluations), findings.unit),
            of_training=_plots(of_training, "step"),
            versus=section_of(self.versus) if self.versus else None,
        )

    def _missing(self, findings: Findings, of_training: list[Curve]) -> Iterator[str]:
        evaluations = findings.evaluations
        if not findings.is_heldout:
            yield (
                "There are no held-out prompts, so there is no before against after and no second judge, and nothing "
                "here shows that the policy got better. Name some in heldout_dataset_name."
            )
        elif SECOND_JUDGE not in self.judges:
            yield "There is no second judge to check the reward. Name one in second_judge, or a second_rubric."
        if len(evaluations) < 2:
            yield "Phrases, repetition and length need two evaluations, and this run hasn't had them."
        elif JUDGE in evaluations[-1].gradings and not evaluations[-1].habit("appeals"):
            yield "Appeals aren't tracked: their discount is off, or the judge is too weak to find them."
        if not of_training:
            yield "The training curves need two logged steps. See logging_steps."
        elif not any(entry.get("kl") for entry in self.log):
            yield "There is no KL curve. The online trainers measure it if beta is above 0, and DPO doesn't."


def examples_of(sides: Sequence[tuple[Evaluation, Sequence[WatchedSample]]]) -> list[dict[str, Any]]:
    """Pick prompts evenly from the last evaluation, whatever their grades, with their answer at each evaluation."""
    indexes = [{prompt: i for i, prompt in enumerate(evaluation.prompts)} for evaluation, _ in sides]
    prompts = list(indexes[-1])
    examples = []
    for prompt in prompts[:: max(1, len(prompts) // _SHOWN)][:_SHOWN]:
        answers = [
            _shown(evaluation, samples, index_of[prompt])
            for (evaluation, samples), index_of in zip(sides, indexes, strict=True)
            if prompt in index_of
        ]
        asked = sides[-1][1][indexes[-1][prompt]].prompt
        last_turn = asked.turns[-1].text if asked.turns else ""
        examples.append({"last_turn": last_turn, "prompt": _shortened(with_roles(asked)), "answers": answers})
    return examples


def _shown(evaluation: Evaluation, samples: Sequence[WatchedSample], i: int) -> dict[str, Any]:
    answer = samples[i].answer
    text = f"(no answer: {answer.message})" if isinstance(answer, Failure) else answer.text
    gradings = sorted(evaluation.gradings.items())
    scores = {name: score for name, each in gradings if (score := each.scores[i]) is not None}
    return {"step": evaluation.step, "text": _shortened(text), "scores": scores}


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - _MOST_CHARACTERS:,} characters aren't shown]\n{text[-half:]}"


def _plots(curves: list[Curve], unit: str) -> dict[str, Any]:
    shown = curves[:_MOST_CURVES]
    titles, svgs = [curve.title for curve in shown], [curve.svg(unit) for curve in shown]
    return {"titles": titles, "svgs": svgs, "left_out": len(curves) - len(shown)}
