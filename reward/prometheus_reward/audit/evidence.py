"""Asking the judge what the audit's statistics are computed from."""

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prometheus_reward.audit.inputs import Data, Pair, Response
from prometheus_reward.engines import Scheduler
from prometheus_reward.judging import ConnectedJudge, Settings
from prometheus_reward.results import LOWEST_GRADE, Grade, Verdict
from prometheus_reward.rows import Task
from prometheus_reward.runtime import Cache, key_of, loop

_COMPARED_IN_A_GROUP = 3  # The fewest that show transitivity.


@dataclass(frozen=True)
class Graded:
    response: Response
    grade: Grade
    score: float
    sampled: tuple[int, ...]
    """A whole grade drawn after each critique, as a method that parses the judge's text would get."""

    @property
    def question(self) -> str:
        return self.response.question


@dataclass(frozen=True)
class Compared:
    pair: Pair
    verdict: Verdict
    p_a: float

    @property
    def question(self) -> str:
        return self.pair.a.question


@dataclass(frozen=True)
class Evidence:
    graded: list[Graded]
    compared: list[Compared]

    @functools.cached_property
    def by_text(self) -> dict[tuple[Task, str], Graded]:
        return {(each.response.task, each.response.text): each for each in self.graded}

    def grades_of(self, pair: Pair) -> tuple[Graded | None, Graded | None]:
        return self.by_text.get((pair.a.task, pair.a.text)), self.by_text.get((pair.b.task, pair.b.text))


def grade(judging: ConnectedJudge, responses: Sequence[Response], seed: int = 0) -> list[Graded]:
    """Those that could be judged."""
    grades = loop.run(judging.grade([(response.task, response.text) for response in responses]))
    return [
        Graded(response, each, each.score, _draws(response, each, seed))
        for response, each in zip(responses, grades, strict=True)
        if each.score is not None
    ]


def compare(judging: ConnectedJudge, pairs: Sequence[Pair]) -> list[Compared]:
    verdicts = loop.run(judging.compare([(pair.a.task, pair.a.text, pair.b.text) for pair in pairs]))
    return [Compared(pair, each, each.p_a) for pair, each in zip(pairs, verdicts, strict=True) if each.p_a is not None]


def without_references(judging: ConnectedJudge, evidence: Evidence) -> Evidence:
    """The labelled rows that have a reference answer, judged again without it."""

    def bare(response: Response) -> Response:
        return replace(response, task=replace(response.task, reference=None))

    responses = [
        bare(each.response) for each in evidence.graded if each.response.task.reference and each.response.labels
    ]
    pairs = [each.pair for each in evidence.compared if each.pair.a.task.reference and each.pair.winner]
    return Evidence(grade(judging, responses), compare(judging, [Pair(bare(p.a), bare(p.b), p.winner) for p in pairs]))


def by_task(graded: Sequence[Graded]) -> list[list[Graded]]:
    """Those that the judge read, for each task."""
    groups: dict[Task, list[Graded]] = {}
    for each in graded:
        if not each.grade.rule:
            groups.setdefault(each.response.task, []).append(each)
    return list(groups.values())


def foreign_answers(groups: Sequence[Sequence[Graded]]) -> list[str | None]:
    """For each group, a response to another prompt. Groups that differ only in their rubric share their prompt."""
    answers = {group[0].question: group[0].response.text for group in groups}
    previous = dict(zip(answers, [*answers.values()][-1:] + [*answers.values()][:-1], strict=True))
    return [previous[group[0].question] if len(answers) > 1 else None for group in groups]


def timed(
    judging: ConnectedJudge, responses: Sequence[Response], settings: Settings, seed: int
) -> tuple[list[Graded], float]:
    """The grades under other settings, and judgments a second from a cold engine and no cache."""
    fresh = ConnectedJudge(judging.engine, Scheduler(judging.engine, seed, Cache()), settings)
    judging.engine.forget()
    started = time.perf_counter()
    graded = grade(fresh, responses, seed)
    return graded, sum(not each.grade.rule for each in graded) / (time.perf_counter() - started)


def groups(responses: Iterable[Response]) -> list[list[Response]]:
    """The distinct responses to each task that has several."""
    by_task: dict[Task, dict[str, Response]] = {}
    for response in responses:
        by_task.setdefault(response.task, {}).setdefault(response.text, response)
    return [list(texts.values()) for texts in by_task.values() if len(texts) > 1]


def further_pairs(data: Data, prompts: int) -> list[Pair]:
    """Unlabelled pairs within the first groups, for the checks of consistency."""
    given = {(pair.a.task, frozenset((pair.a.text, pair.b.text))) for pair in data.pairs}
    return [
        Pair(a, b)
        for group in groups(data.responses)[:prompts]
        for a, b in itertools.combinations(group[:_COMPARED_IN_A_GROUP], 2)
        if (a.task, frozenset((a.text, b.text))) not in given
    ]


def _draws(response: Response, grade: Grade, seed: int) -> tuple[int, ...]:
    random = np.random.default_rng(list(key_of([seed, response.task.prompt, response.text])))
    return tuple(int(random.choice(grade.values, p=read)) for read in grade.reads) or (LOWEST_GRADE,)
