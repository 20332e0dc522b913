"""Grading, comparing and ranking checked rows. Its coroutines must run on the background loop."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.backends import Backend, Reader, Settings
from prometheus_reward.errors import Failure
from prometheus_reward.judging import composite, grading
from prometheus_reward.judging.appeals import AppealFinder, discount
from prometheus_reward.judging.composite import Rows, by_rubric
from prometheus_reward.judging.ranking import Knockout, Match, Method, Tournament, rank_by_grades
from prometheus_reward.judging.tally import Tally
from prometheus_reward.prompts import Layout, Renderer, load_layout
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import Checklist, Conversation, Group, MaybeAnswer, MaybeTask, Task, WeightedRubrics

_NEUTRAL_ANSWER = Conversation.assistant("I am not sure.")


class ConnectedJudge:
    """A judge whose model is ready. All commands, rewards and `Judge` itself get their results from one of these."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.model, self.cache, self.concurrency = backend.model, backend.cache, backend.concurrency
        self._layout = load_layout(settings.layout)
        self.grader = backend.reader(Renderer(self._layout, "grading"), settings)
        self.comparer = backend.reader(Renderer(self._layout, "comparing"), settings)
        self.tally = Tally()
        self.appeal_finder: AppealFinder | None = None
        if settings.discount_appeals:
            self.appeal_finder = AppealFinder(self._layout, lambda layout: self._in_one_pass(layout, backend.context))

    def with_settings(self, **changes: Any) -> "ConnectedJudge":
        """Return a judge on the same model and cache, with some other settings."""
        return ConnectedJudge(self.backend, replace(self.settings, **changes))

    @functools.cached_property
    def checker(self) -> Reader:
        """For a checklist's criteria. A yes or a no needs no critique."""
        if self._layout.checking is None:
            return self.grader
        return self._in_one_pass(self._layout.checking, self.settings.max_length)

    @property
    def finds_appeals(self) -> bool:
        """Whether the discount is on and the judge hasn't proved too weak for it, which shows at its first judgment."""
        return self.appeal_finder is not None and not self.appeal_finder.is_too_weak

    async def can_find_appeals(self) -> bool:
        """Return `finds_appeals`, after trying the judge if it hasn't judged yet."""
        return self.appeal_finder is not None and await self.appeal_finder.can_tell()

    @property
    def settings_in_words(self) -> str:
        appeals = "discounted" if self.finds_appeals else "not discounted"
        return f"feedbacks {self.settings.feedbacks}, layout {self.settings.layout}, appeals {appeals}"

    def in_words(self, rubric: str) -> str:
        return f"Judge {self.model}, {self.settings_in_words}. Rubric: {rubric:.200}"

    async def grade(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
        blended = functools.partial(composite.weighted_grades, grade=self._grade_by_one)
        grades = await by_rubric(rows, WeightedRubrics, blended, otherwise=self._grade_by_one)
        self.tally.add(rows, grades)
        return grades

    async def compare(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
        verdicts = await self._compare(rows)
        self.tally.add(rows, verdicts)
        return verdicts

    async def rank(self, groups: Sequence[Group], method: Method) -> list[Ranking]:
        if method == "pairwise":
            return [knockout.ranking for knockout in await self._play_out(groups, Knockout)]
        grades = iter(await self.grade([(task, answer) for task, answers in groups for answer in answers]))
        return [rank_by_grades([next(grades) for _ in answers]) for _, answers in groups]

    async def tournaments(self, groups: Sequence[Group]) -> list[Tournament]:
        """Each group's, played to its end."""
        tournaments = await self._play_out(groups, Tournament)
        # An answer without an opponent hasn't been read, and mustn't win if it can't be.
        unopposed = [
            (tournament, task, answers[player], player)
            for tournament, (task, answers) in zip(tournaments, groups, strict=True)
            if not tournament.verdicts
            for player in tournament.players
        ]
        verdicts = await self._compare([(task, answer, _NEUTRAL_ANSWER) for _, task, answer, _ in unopposed])
        for (tournament, _, _, player), verdict in zip(unopposed, verdicts, strict=True):
            if verdict.blame == "judge":
                tournament.error = verdict.error
            elif verdict.error:
                tournament.fail(player, verdict.error)
        return tournaments

    def unfit_to_compare(self, groups: Sequence[Group]) -> list[dict[int, str]]:
        """For each group, the answers that can't enter a comparison, by index, and why."""
        all_unfit = []
        for task, answers in groups:
            unfit: dict[int, str] = {}
            for reader, questions in self._questions(task, self.comparer):
                found = grading.failures_before_reading(reader, list(itertools.product(questions, answers)))
                for i, failure in zip(itertools.cycle(range(len(answers))), found):
                    if failure:
                        unfit.setdefault(i, failure.message)
            all_unfit.append(dict(sorted(unfit.items())))
        return all_unfit

    def task_failure(self, task: MaybeTask, method: Method, answer_tokens: int = 0) -> Failure | None:
        """Return why the task can't be judged with a completion of that length, if it can't."""
        for reader, questions in self._questions(task, self.grader if method == "absolute" else self.comparer):
            for question in questions:
                if (
                    failure := question
                    if isinstance(question, Failure)
                    else reader.task_failure(question, answer_tokens)
                ):
                    return failure
        return None

    def _questions(self, task: MaybeTask, reader: Reader) -> list[tuple[Reader, Sequence[MaybeTask]]]:
        """For each of its rubrics, who is asked and what. `reader` is for those that aren't checklists."""
        if not isinstance(task, Task):
            return [(reader, [task])]
        questions: list[tuple[Reader, Sequence[MaybeTask]]] = []
        for part in composite.tasks_of_rubrics(task):
            if isinstance(part.rubric, Checklist):
                questions.append((self.checker, composite.tasks_of_criteria(part, self._layout)))
            else:
                questions.append((reader, [part]))
        return questions

    async def _grade_by_one(self, rows: Rows) -> list[Grade]:
        """By one rubric or checklist."""
        grades = await self._grade_as_given(rows)
        if self.appeal_finder:
            return await discount.grades(rows, grades, self.appeal_finder, self._grade_as_given)
        return grades

    async def _grade_as_given(self, rows: Rows) -> list[Grade]:
        """Appeals and all."""

        async def by_checklist(rows: Rows) -> list[Grade]:
            return await composite.checklist_grades(rows, self._layout, functools.partial(grading.grades, self.checker))

        return await by_rubric(rows, Checklist, by_checklist, otherwise=functools.partial(grading.grades, self.grader))

    async def _compare(self, rows: Rows) -> list[Verdict]:
        blended = functools.partial(composite.weighted_verdicts, compare=self._compare_by_one)
        return await by_rubric(rows, WeightedRubrics, blended, otherwise=self._compare_by_one)

    async def _compare_by_one(self, rows: Rows) -> list[Verdict]:
        by_grades = functools.partial(composite.checklist_verdicts, grade=self._grade_by_one)
        return await by_rubric(rows, Checklist, by_grades, otherwise=self._compare_side_by_side)

    async def _compare_side_by_side(self, rows: Rows) -> list[Verdict]:
        as_given = functools.partial(grading.verdicts, self.comparer)
        verdicts = await as_given(rows)
        if self.appeal_finder:
            verdicts = await discount.verdicts(rows, verdicts, self.appeal_finder, as_given)

        # Where the judge gave no verdict, each side meets a neutral answer, to show which one it can't read.
        unclear = [
            i for i, verdict in enumerate(verdicts) if verdict.blame == "completion" and not any(verdict.failures)
        ]
        alone = await as_given([(rows[i][0], side, _NEUTRAL_ANSWER) for i in unclear for side in rows[i][1:]])
        for i, a_alone, b_alone in zip(unclear, alone[::2], alone[1::2], strict=True):
            if "judge" in (a_alone.blame, b_alone.blame):
                verdicts[i] = a_alone if a_alone.blame == "judge" else b_alone
            else:
                verdicts[i] = replace(verdicts[i], failures=(a_alone.error, b_alone.error))
        return verdicts

    async def _play_out[Contest: (Knockout, Tournament)](
        self, groups: Sequence[Group], kind: type[Contest]
    ) -> list[Contest]:
        """Each round is one batch of comparisons over all the groups."""
        all_unfit = self.unfit_to_compare(groups)
        contests = [kind(answers, unfit) for (_, answers), unfit in zip(groups, all_unfit, strict=True)]
        while any(contest.matches for contest in contests):
            played = await self.play(groups, [contest.matches for contest in contests])
            for contest, verdicts in zip(contests, played, strict=True):
                contest.finish_round(verdicts)
        return contests

    async def play(self, groups: Sequence[Group], schedules: Sequence[Sequence[Match]]) -> list[dict[Match, Verdict]]:
        """The verdict of each match in each group's schedule."""
        rows = [
            (task, answers[a], answers[b])
            for (task, answers), matches in zip(groups, schedules, strict=True)
            for a, b in matches
        ]
        verdicts = iter(await self.compare(rows))
        return [{match: next(verdicts) for match in matches} for matches in schedules]

    def _in_one_pass(self, layout: Layout, max_length: int) -> Reader:
        settings = replace(self.settings, feedbacks=0, max_length=max_length)
        return self.backend.reader(Renderer(layout, "grading"), settings)
