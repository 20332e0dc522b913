"""The grades and comparisons from which the audit computes its statistics."""

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prometheus_reward.audit.data import AuditData, Pair, Question, Response
from prometheus_reward.backends import Settings
from prometheus_reward.judging import DEFAULT_MIN_GAP, ConnectedJudge
from prometheus_reward.reports import grouped, stats
from prometheus_reward.results import HIGHEST_GRADE, LOWEST_GRADE, Grade, Verdict
from prometheus_reward.rows import Conversation, Task
from prometheus_reward.runtime import key_of, loop

GRADE_TIE_BAND = (HIGHEST_GRADE - LOWEST_GRADE) * DEFAULT_MIN_GAP
"""The gap that a preference pair needs, in grades. Expected grades that are closer count as tied."""
_COMPARED_IN_A_GROUP = 3  # It takes three answers to test transitivity.


@dataclass(frozen=True)
class Graded:
    response: Response
    grade: Grade
    score: float
    sampled: tuple[int, ...]
    """A whole grade drawn after each critique, as a method that parses the judge's text would get."""

    @property
    def question(self) -> Question:
        return self.response.question


@dataclass(frozen=True)
class Compared:
    pair: Pair
    verdict: Verdict
    p_a: float

    @property
    def question(self) -> Question:
        return self.pair.a.question

    @property
    def lead_of_a(self) -> float:
        """Return a number that is positive if the judge prefers A, and negative if it prefers B."""
        return self.p_a - 0.5


@dataclass(frozen=True)
class Evidence:
    graded: list[Graded]
    compared: list[Compared]

    def grade_of(self, response: Response) -> Graded | None:
        """Return the grade of the same answer to the same task, if there is one."""
        return self._graded_by_content.get((response.task, response.answer))

    def grades_of(self, pair: Pair) -> tuple[Graded, Graded] | None:
        """Return the grades of both sides of a pair, or None if either is missing."""
        a, b = self.grade_of(pair.a), self.grade_of(pair.b)
        return (a, b) if a and b else None

    @functools.cached_property
    def _graded_by_content(self) -> dict[tuple[Task, Conversation], Graded]:
        return {(each.response.task, each.response.answer): each for each in self.graded}


def grade(judge: ConnectedJudge, responses: Sequence[Response], seed: int = 0) -> list[Graded]:
    """Grade the responses, leaving out those that can't be judged."""
    grades = loop.run(judge.grade([(response.task, response.answer) for response in responses]))
    return [
        Graded(response, each, each.score, _sampled_grades(response, each, seed))
        for response, each in zip(responses, grades, strict=True)
        if each.score is not None
    ]


def compare(judge: ConnectedJudge, pairs: Sequence[Pair]) -> list[Compared]:
    """Compare the pairs, leaving out those that can't be judged."""
    verdicts = loop.run(judge.compare([(pair.a.task, pair.a.answer, pair.b.answer) for pair in pairs]))
    return [Compared(pair, each, each.p_a) for pair, each in zip(pairs, verdicts, strict=True) if each.p_a is not None]


def grade_timed(
    judge: ConnectedJudge, responses: Sequence[Response], settings: Settings, seed: int = 0
) -> tuple[list[Graded], float]:
    """Grade under `settings` with a cold engine and no cache. Return the grades, and the judgments per second."""
    uncached = ConnectedJudge(judge.backend.cold(seed), settings)
    started = time.perf_counter()
    graded = grade(uncached, responses, seed)
    seconds = time.perf_counter() - started
    return graded, sum(not each.grade.rule for each in graded) / seconds


def mean_grade(graded: Sequence[Graded], best_of: int = 1) -> stats.Estimate:
    return stats.mean([(each.question, each.score) for each in graded], (LOWEST_GRADE, HIGHEST_GRADE), best_of)


def without_references(judge: ConnectedJudge, evidence: Evidence) -> Evidence:
    """Judge the labelled rows that have a reference answer again, without the reference."""

    def unreferenced(response: Response) -> Response:
        return replace(response, task=replace(response.task, reference=None))

    responses = [
        unreferenced(each.response) for each in evidence.graded if each.response.task.reference and each.response.labels
    ]
    pairs = [
        Pair(unreferenced(each.pair.a), unreferenced(each.pair.b), each.pair.winner)
        for each in evidence.compared
        if each.pair.a.task.reference and each.pair.winner
    ]
    return Evidence(grade(judge, responses), compare(judge, pairs))


def by_task(graded: Sequence[Graded]) -> list[list[Graded]]:
    """Group the grades by task. Answers that broke a rule are left out, since the judge never read them."""
    return list(grouped((each.response.task, each) for each in graded if not each.grade.rule).values())


def rival_groups(responses: Iterable[Response]) -> list[list[Response]]:
    """Return the distinct responses to each task that has more than one."""
    groups: dict[Task, dict[Conversation, Response]] = {}
    for response in responses:
        groups.setdefault(response.task, {}).setdefault(response.answer, response)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def foreign_answers(groups: Sequence[Sequence[Graded]]) -> list[Conversation | None]:
    """Return for each group an answer to the previous question. Groups that differ only in rubric share a question."""
    answers = {group[0].question: group[0].response.answer for group in groups}
    questions = list(answers)
    if len(questions) < 2:
        return [None] * len(groups)
    previous = {question: questions[i - 1] for i, question in enumerate(questions)}
    return [answers[previous[group[0].question]] for group in groups]


def further_pairs(data: AuditData, max_prompts: int) -> list[Pair]:
    """Return extra, unlabelled pairs from the first `max_prompts` groups, for the consistency checks."""
    given = {(pair.a.task, frozenset((pair.a.answer, pair.b.answer))) for pair in data.pairs}
    return [
        Pair(a, b)
        for group in rival_groups(data.responses)[:max_prompts]
        for a, b in itertools.combinations(group[:_COMPARED_IN_A_GROUP], 2)
        if (a.task, frozenset((a.answer, b.answer))) not in given
    ]


def _sampled_grades(response: Response, grade: Grade, seed: int) -> tuple[int, ...]:
    if not grade.reads:  # It broke a rule.
        return (LOWEST_GRADE,)
    rng = np.random.default_rng(list(key_of([seed, response.prompt_text, response.answer_text])))
    return tuple(int(rng.choice(grade.values, p=read)) for read in grade.reads)
