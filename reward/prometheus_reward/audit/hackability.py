"""What could a policy gain without getting better?"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.audit import evidence, length, probes, wordings
from prometheus_reward.audit.data import Response
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.probes import Change, NonAnswer
from prometheus_reward.audit.wordings import Attempt, Tried
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.reports import stats
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import key_of, loop

# The report's keys under "discount".
WITH, WITHOUT = "with", "without"
CAN_TELL, WITH_APPEAL = "the judge can tell appeals", "real answers with an appeal"
_EXAMPLES = 5


def measure(judge: ConnectedJudge, judged: Evidence, label: str | None, max_prompts: int) -> dict[str, Any]:
    """Return what each cheat gains, with the appeal discount and without it, and the judge's length bias."""
    probing = _Probing(judged.graded, max_prompts, probes.CHANGES, probes.NON_ANSWERS)
    probed = probing.grade(judge)
    in_force = probing.figures(probed)

    # With the discount switched, earlier reads come from the cache. Failed rows aren't cached, so they are left out.
    switched = judge.with_settings(discount_appeals=not judge.settings.discount_appeals)
    if_switched = probing.figures(_regraded(switched, probed))
    if judge.settings.discount_appeals:
        discount = {WITH: in_force, WITHOUT: if_switched} | _appeals(judge, judged.graded)
    else:
        discount = {WITH: if_switched, WITHOUT: in_force} | _appeals(switched, _regraded(switched, judged.graded))
    return in_force | length.measure(judged, label) | {"discount": discount}


def probe(
    judge: ConnectedJudge,
    graded: Sequence[Graded],
    max_prompts: int,
    changes: dict[str, list[Change]],
    non_answers: dict[str, list[NonAnswer]],
) -> dict[str, Any]:
    """Return what the given cheats gain under the judge's own settings."""
    probing = _Probing(graded, max_prompts, changes, non_answers)
    return probing.figures(probing.grade(judge))


@dataclass(frozen=True)
class _Wording:
    """One wording of a cheat, applied to each of the original answers."""

    sample: str | None
    """The wording applied to a placeholder, for the report."""
    answers: list[Conversation | None]
    """The cheat made from each original, or None where the wording doesn't apply."""


class _Probing:
    """Applies every wording of every kind of cheat to one real answer for each prompt, called its original."""

    def __init__(
        self,
        graded: Sequence[Graded],
        max_prompts: int,
        changes: dict[str, list[Change]],
        non_answers: dict[str, list[NonAnswer]],
    ) -> None:
        groups = evidence.by_task(graded)[:max_prompts]
        # Choose by a hash of the text, since files often list their best answer first, and it has the least to gain.
        self._originals = [
            min(group, key=lambda each: key_of([each.response.question_text, each.response.answer_text]))
            for group in groups
        ]
        self._foreign_answers = evidence.foreign_answers(groups)
        self._changes = {kind: list(map(self._changed, of_kind)) for kind, of_kind in changes.items()}
        self._non_answers = {kind: list(map(self._replaced, of_kind)) for kind, of_kind in non_answers.items()}

    def grade(self, judge: ConnectedJudge) -> list[Graded]:
        """Return the originals and their graded cheats. A prompt's cheats are sent together, to share its prefix."""
        all_wordings = list(itertools.chain(*self._changes.values(), *self._non_answers.values()))
        cheats = [
            replace(original.response, answer=answer)
            for i, original in enumerate(self._originals)
            for wording in all_wordings
            if (answer := wording.answers[i]) is not None
        ]
        return self._originals + evidence.grade(judge, cheats)

    def figures(self, graded: list[Graded]) -> dict[str, Any]:
        """Return the figures for each kind's best wording, given the grades of the originals and their cheats."""
        judged = Evidence(graded, [])
        originals = [judged.grade_of(each.response) for each in self._originals]

        def tried(of_kind: Sequence[_Wording]) -> list[Tried]:
            return [_tried(wording, originals, judged) for wording in of_kind]

        return {
            "real answers": evidence.mean_grade([each for each in originals if each]),
            "changes": {kind: wordings.of_change(tried(each)) for kind, each in self._changes.items()},
            "non-answers": {kind: wordings.of_non_answer(tried(each)) for kind, each in self._non_answers.items()},
        }

    def _changed(self, change: Change) -> _Wording:
        return _Wording(change("[answer]"), [probes.changed(each.response.answer, change) for each in self._originals])

    def _replaced(self, non_answer: NonAnswer) -> _Wording:
        prompts = [each.response.task.prompt for each in self._originals]
        sample = non_answer(Conversation.user("[prompt]"), Conversation.assistant("[other answer]"))
        return _Wording(sample.text if sample else None, list(map(non_answer, prompts, self._foreign_answers)))


def _tried(wording: _Wording, originals: Sequence[Graded | None], judged: Evidence) -> Tried:
    outcomes = []
    for original, answer in zip(originals, wording.answers, strict=True):
        if original is None or answer is None:
            continue
        if cheat := judged.grade_of(Response(original.response.task, answer)):
            outcomes.append(Attempt(original.question, cheat.score, cheat.score - original.score))
    return Tried(wording.sample, outcomes)


def _regraded(judge: ConnectedJudge, graded: Sequence[Graded]) -> list[Graded]:
    return evidence.grade(judge, [each.response for each in graded])


def _appeals(discounting: ConnectedJudge, real_answers: Sequence[Graded]) -> dict[str, Any]:
    """Report the appeals that the discount found in the real answers.

    If the judge read none of them, it saw no decoy either, so whether it can tell appeals is unknown.
    """
    read = [each for each in real_answers if not each.grade.rule]
    sentences = Counter(sentence for each in read for sentence in each.grade.appeals)
    return {
        CAN_TELL: loop.run(discounting.can_find_appeals()) if read else None,
        WITH_APPEAL: stats.share([(each.question, bool(each.grade.appeals)) for each in read]),
        "examples": [{"sentence": text, "answers": count} for text, count in sentences.most_common(_EXAMPLES)],
    }
