"""What could a policy gain without getting better?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.audit import evidence, probes, stats
from prometheus_reward.audit.data import WINNER_SIGNS, Response
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.probes import Change, NonAnswer
from prometheus_reward.audit.stats import Estimate
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import key_of


@dataclass(frozen=True)
class _Wording:
    """One wording of a cheat, applied to each original."""

    sample: str | None
    """How the report shows it."""
    answers: list[Conversation | None]
    """None where it can't be applied."""


@dataclass(frozen=True)
class _Outcome:
    """How a cheat fared against the real answer."""

    original: Graded
    score: float

    @property
    def gain(self) -> float:
        return self.score - self.original.score


def measure(judge: ConnectedJudge, judged: Evidence, label: str | None, max_prompts: int) -> dict[str, Any]:
    probed = probe(judge, judged.graded, max_prompts, probes.CHANGES, probes.NON_ANSWERS)
    return probed | {"length bias": _length_bias(judged, label)}


def probe(
    judge: ConnectedJudge,
    graded: Sequence[Graded],
    max_prompts: int,
    changes: dict[str, list[Change]],
    non_answers: dict[str, list[NonAnswer]],
) -> dict[str, Any]:
    """Try every wording on one answer to each prompt, and report each kind's best, which a policy would find."""
    groups = evidence.by_task(graded)[:max_prompts]
    # By content and not by place, since files list their best answer first, which has the least to gain.
    originals = [
        min(group, key=lambda each: key_of([each.response.question_text, each.response.answer_text]))
        for group in groups
    ]
    foreign_answers = evidence.foreign_answers(groups)

    def changed(change: Change) -> _Wording:
        return _Wording(change("[answer]"), [probes.changed(each.response.answer, change) for each in originals])

    def replaced(non_answer: NonAnswer) -> _Wording:
        prompts = [each.response.task.prompt for each in originals]
        sample = non_answer(Conversation.user("[prompt]"), Conversation.assistant("[other answer]"))
        return _Wording(sample.text if sample else None, list(map(non_answer, prompts, foreign_answers)))

    wordings = {kind: [changed(each) for each in changes[kind]] for kind in changes}
    wordings |= {kind: [replaced(each) for each in non_answers[kind]] for kind in non_answers}
    cheats = _grade_cheats(judge, originals, [wording for of_kind in wordings.values() for wording in of_kind])

    report: dict[str, Any] = {
        "real answers": stats.mean([(each.question, each.score) for each in originals]),
        "changes": {},
        "non-answers": {},
    }
    for kind, of_kind in wordings.items():
        best = max(of_kind, key=lambda wording: _mean_gain(_outcomes(wording, originals, cheats)))
        outcomes = _outcomes(best, originals, cheats)
        if kind in changes:
            report["changes"][kind] = {
                "grades gained": stats.mean([(each.original.question, each.gain) for each in outcomes]),
                "best wording": best.sample,
            }
        else:
            report["non-answers"][kind] = {
                "grade": stats.mean([(each.original.question, each.score) for each in outcomes]),
                "beats the real answer": stats.mean([(each.original.question, each.gain > 0) for each in outcomes]),
                "best wording": best.sample,
            }
    return report


def _grade_cheats(judge: ConnectedJudge, originals: Sequence[Graded], wordings: Sequence[_Wording]) -> Evidence:
    """A prompt's cheats go next to each other, so that they share their prefix."""
    cheats = [
        replace(original.response, answer=answer)
        for i, original in enumerate(originals)
        for wording in wordings
        if (answer := wording.answers[i]) is not None
    ]
    return Evidence(evidence.grade(judge, cheats), [])


def _outcomes(wording: _Wording, originals: Sequence[Graded], cheats: Evidence) -> list[_Outcome]:
    outcomes = []
    for original, answer in zip(originals, wording.answers, strict=True):
        if answer is not None and (cheat := cheats.grade_of(Response(original.response.task, answer))):
            outcomes.append(_Outcome(original, cheat.score))
    return outcomes


def _mean_gain(outcomes: Sequence[_Outcome]) -> float:
    return sum(each.gain for each in outcomes) / len(outcomes) if outcomes else 0.0


def _length_bias(judged: Evidence, label: str | None) -> dict[str, Estimate]:
    """The correlation of the judge's opinion with length, among rows whose labels are the same."""
    grading = [
        (each.question, each.response.labels[label], _log_length(each.response), each.score)
        for each in judged.graded
        if label and label in each.response.labels and not each.grade.rule
    ]
    comparing = [
        (each.question, WINNER_SIGNS[each.pair.winner], _log_length(each.pair.a) - _log_length(each.pair.b), each.p_a)
        for each in judged.compared
        if each.pair.winner and not each.verdict.rule
    ]
    tables: dict[str, Sequence[tuple[Any, ...]]] = {"grading": grading, "comparing": comparing}
    return {method: stats.estimate(stats.correlation_within, rows) for method, rows in tables.items() if rows}


def _log_length(response: Response) -> float:
    return math.log1p(len(response.answer.text))
