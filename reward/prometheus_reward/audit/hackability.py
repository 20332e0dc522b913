"""What could a policy gain without getting better?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.audit import evidence, length, probes, stats, wordings
from prometheus_reward.audit.data import Response
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.probes import Change, NonAnswer
from prometheus_reward.audit.wordings import Outcome, Tried
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.results import HIGHEST_GRADE, LOWEST_GRADE
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import key_of


@dataclass(frozen=True)
class _Wording:
    """One wording of a cheat, applied to each original."""

    sample: str | None
    """How the report shows it."""
    answers: list[Conversation | None]
    """None where it can't be applied."""


def measure(judge: ConnectedJudge, judged: Evidence, label: str | None, max_prompts: int) -> dict[str, Any]:
    probed = probe(judge, judged.graded, max_prompts, probes.CHANGES, probes.NON_ANSWERS)
    return probed | length.measure(judged, label)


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

    kinds = {kind: [changed(each) for each in changes[kind]] for kind in changes}
    kinds |= {kind: [replaced(each) for each in non_answers[kind]] for kind in non_answers}
    cheats = _grade_cheats(judge, originals, [wording for of_kind in kinds.values() for wording in of_kind])
    tried = {kind: [_tried(wording, originals, cheats) for wording in of_kind] for kind, of_kind in kinds.items()}
    return {
        "real answers": stats.mean([(each.question, each.score) for each in originals], (LOWEST_GRADE, HIGHEST_GRADE)),
        "changes": {kind: wordings.of_change(tried[kind]) for kind in changes},
        "non-answers": {kind: wordings.of_non_answer(tried[kind]) for kind in non_answers},
    }


def _grade_cheats(judge: ConnectedJudge, originals: Sequence[Graded], all_wordings: Sequence[_Wording]) -> Evidence:
    """A prompt's cheats go next to each other, so that they share their prefix."""
    cheats = [
        replace(original.response, answer=answer)
        for i, original in enumerate(originals)
        for wording in all_wordings
        if (answer := wording.answers[i]) is not None
    ]
    return Evidence(evidence.grade(judge, cheats), [])


def _tried(wording: _Wording, originals: Sequence[Graded], cheats: Evidence) -> Tried:
    outcomes = []
    for original, answer in zip(originals, wording.answers, strict=True):
        if answer is not None and (cheat := cheats.grade_of(Response(original.response.task, answer))):
            outcomes.append(Outcome(original.question, cheat.score, cheat.score - original.score))
    return Tried(wording.sample, outcomes)
