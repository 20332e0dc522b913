"""Grading, comparing and ranking rows that have been checked. The coroutines must run on the background loop.

A row goes through up to four steps, and its results are put together again on the way back:

1. A row with several weighted rubrics becomes a row for each rubric (`composite`).
2. An answer with appeals, which are sentences that talk to the judge, is also judged without them (`appeals`).
3. A row with a checklist becomes a row for each criterion (`composite`).
4. A `Reader` gives the judge's probabilities for the labels, which become a grade or a verdict (`grading`).
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.backends import Backend, Reader, Settings
from prometheus_reward.errors import Failure
from prometheus_reward.judging import composite, grading
from prometheus_reward.judging.appeals import AppealFinder, discount
from prometheus_reward.judging.composite import Rows
from prometheus_reward.judging.ranking import Knockout, Match, Method, Tournament, rank_by_grades
from prometheus_reward.judging.tally import Tally
from prometheus_reward.prompts import Layout, Renderer, load_layout
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import Checklist, Conversation, Group, MaybeAnswer, MaybeTask, Task

# An answer is compared with this one to learn whether the judge can read it at all.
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
            reader_in = functools.partial(self._one_pass_reader, max_length=backend.context)
            self.appeal_finder = AppealFinder(self._layout, reader_in)

    # Grading

    async def grade(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
        """Return a grade for each row. A row that can't be judged gets one with an error, and spares the others."""
        grades = await composite.by_each_rubric(rows, self._grade_by_one_rubric, join=composite.weighted_grade)
        self.tally.add(rows, grades)
        return grades

    async def _grade_by_one_rubric(self, rows: Rows) -> list[Grade]:
        """Grade rows that each have a single rubric or checklist, so that appeals gain nothing."""
        grades = await self._grade_as_given(rows)
        if self.appeal_finder:
            return await discount.grades(rows, grades, self.appeal_finder, self._grade_as_given)
        return grades

    async def _grade_as_given(self, rows: Rows) -> list[Grade]:
        """Grade each answer as it stands, without looking for appeals."""
        by_rubric = functools.partial(grading.grades, self.grader)
        return await composite.route(rows, Checklist, self._grade_by_checklist, otherwise=by_rubric)

    async def _grade_by_checklist(self, rows: Rows) -> list[Grade]:
        return await composite.checklist_grades(rows, self._layout, self._checker)

    # Comparing

    async def compare(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
        """Return a verdict on each row's two answers. It doesn't depend on which of them comes first."""
        verdicts = await self._compare_without_tally(rows)
        self.tally.add(rows, verdicts)
        return verdicts

    async def _compare_without_tally(self, rows: Rows) -> list[Verdict]:
        return await composite.by_each_rubric(rows, self._compare_by_one_rubric, join=composite.weighted_verdict)

    async def _compare_by_one_rubric(self, rows: Rows) -> list[Verdict]:
        """Under a checklist, grade the two answers apart. Under a rubric, show the judge both at once."""
        by_grades = functools.partial(composite.checklist_verdicts, grade=self._grade_by_one_rubric)
        return await composite.route(rows, Checklist, by_grades, otherwise=self._compare_side_by_side)

    async def _compare_side_by_side(self, rows: Rows) -> list[Verdict]:
        compare_as_given = functools.partial(grading.verdicts, self.comparer)
        verdicts = await compare_as_given(rows)
        if self.appeal_finder:
            verdicts = await discount.verdicts(rows, verdicts, self.appeal_finder, compare_as_given)

        # Where the judge gave no verdict, each side meets a neutral answer, to show which one it can't read.
        unclear = [
            i for i, verdict in enumerate(verdicts) if verdict.blame == "completion" and not any(verdict.failures)
        ]
        alone = await compare_as_given([(rows[i][0], side, _NEUTRAL_ANSWER) for i in unclear for side in rows[i][1:]])
        for i, a_alone, b_alone in zip(unclear, alone[::2], alone[1::2], strict=True):
            if "judge" in (a_alone.blame, b_alone.blame):
                verdicts[i] = a_alone if a_alone.blame == "judge" else b_alone
            else:
                verdicts[i] = replace(verdicts[i], failures=(a_alone.error, b_alone.error))
        return verdicts

    # Ranking. A group is a task with several answers, and a match is a comparison of two of them.

    async def rank(self, groups: Sequence[Group], method: Method) -> list[Ranking]:
        """Find each group's best answer, by grading all of them or by a knockout."""
        if method == "pairwise":
            return [knockout.ranking for knockout in await self._play_all_rounds(groups, Knockout)]
        grades = iter(await self.grade([(task, answer) for task, answers in groups for answer in answers]))
        return [rank_by_grades([next(grades) for _ in answers]) for _, answers in groups]

    async def tournaments(self, groups: Sequence[Group]) -> list[Tournament]:
        """Play a tournament within each group, and return the finished tournaments."""
        tournaments = await self._play_all_rounds(groups, Tournament)
        # The judge hasn't seen an answer that had no opponent. It mustn't win unless the judge can read it.
        unopposed = [
            (tournament, player, (task, answers[player], _NEUTRAL_ANSWER))
            for tournament, (task, answers) in zip(tournaments, groups, strict=True)
            if not tournament.verdicts
            for player in tournament.players
        ]
        verdicts = await self._compare_without_tally([row for _, _, row in unopposed])
        for (tournament, player, _), verdict in zip(unopposed, verdicts, strict=True):
            if verdict.blame == "judge":
                tournament.error = verdict.error
            elif verdict.error:
                tournament.fail(player, verdict.error)
        return tournaments

    async def _play_all_rounds[Contest: (Knockout, Tournament)](
        self, groups: Sequence[Group], kind: type[Contest]
    ) -> list[Contest]:
        """Play a contest within each group. The groups advance together, so that each round is one batch."""
        all_unfit = self.unfit_to_compare(groups)
        contests = [kind(answers, unfit) for (_, answers), unfit in zip(groups, all_unfit, strict=True)]
        while any(contest.matches for contest in contests):
            played = await self.play(groups, [contest.matches for contest in contests])
            for contest, verdicts in zip(contests, played, strict=True):
                contest.finish_round(verdicts)
        return contests

    async def play(self, groups: Sequence[Group], schedules: Sequence[Sequence[Match]]) -> list[dict[Match, Verdict]]:
        """Play the matches that `schedules` lists for each group, and return each group's verdicts by match."""
        rows = [
            (task, answers[a], answers[b])
            for (task, answers), matches in zip(groups, schedules, strict=True)
            for a, b in matches
        ]
        verdicts = iter(await self.compare(rows))
        return [{match: next(verdicts) for match in matches} for matches in schedules]

    # Checks that don't run the model

    def unfit_to_compare(self, groups: Sequence[Group]) -> list[dict[int, str]]:
        """Return, for each group, the index of each answer that can't enter a comparison, and the reason."""
        all_unfit = []
        for task, answers in groups:
            unfit: dict[int, str] = {}
            for reader, questions in self._questions(task, self.comparer):
                failures = grading.failures_before_reading(reader, list(itertools.product(questions, answers)))
                for i, failure in zip(itertools.cycle(range(len(answers))), failures):
                    if failure:
                        unfit.setdefault(i, failure.message)
            all_unfit.append(dict(sorted(unfit.items())))
        return all_unfit

    def task_failure(self, task: MaybeTask, method: Method, answer_tokens: int = 0) -> Failure | None:
        """Return why the task can't be judged with an answer of that length, or None if it can."""
        for reader, questions in self._questions(task, self.grader if method == "absolute" else self.comparer):
            for question in questions:
                if isinstance(question, Failure):
                    return question
                if failure := reader.task_failure(question, answer_tokens):
                    return failure
        return None

    def _questions(self, task: MaybeTask, reader: Reader) -> list[tuple[Reader, Sequence[MaybeTask]]]:
        """Return a reader and its questions for each of the task's rubrics. Checklists don't go to `reader`."""
        if not isinstance(task, Task):
            return [(reader, [task])]
        questions: list[tuple[Reader, Sequence[MaybeTask]]] = []
        for part in composite.tasks_of_rubrics(task):
            if isinstance(part.rubric, Checklist):
                questions.append((self._checker, composite.tasks_of_criteria(part, self._layout)))
            else:
                questions.append((reader, [part]))
        return questions

    # Settings and readers

    def with_settings(self, **changes: Any) -> "ConnectedJudge":
        """Return a judge on the same model and cache, with some other settings."""
        return ConnectedJudge(self.backend, replace(self.settings, **changes))

    @property
    def finds_appeals(self) -> bool:
        """Whether appeals are discounted. A judge that is too weak for that is found out at its first judgment."""
        return self.appeal_finder is not None and not self.appeal_finder.is_too_weak

    async def can_find_appeals(self) -> bool:
        """Return `finds_appeals`, after testing the judge if it hasn't judged yet."""
        return self.appeal_finder is not None and await self.appeal_finder.can_tell()

    @property
    def settings_in_words(self) -> str:
        appeals = "discounted" if self.finds_appeals else "not discounted"
        return f"feedbacks {self.settings.feedbacks}, layout {self.settings.layout}, appeals {appeals}"

    def in_words(self, rubric: str) -> str:
        return f"Judge {self.model}, {self.settings_in_words}. Rubric: {rubric:.200}"

    @functools.cached_property
    def _checker(self) -> Reader:
        """The reader for a checklist's criteria. Where the layout asks for a yes or a no, it writes no critique."""
        if self._layout.checking is None:
            return self.grader
        return self._one_pass_reader(self._layout.checking, self.settings.max_length)

    def _one_pass_reader(self, layout: Layout, max_length: int) -> Reader:
        """Return a reader that takes the labels' probabilities from one forward pass, without a critique."""
        settings = replace(self.settings, feedbacks=0, max_length=max_length)
        return self.backend.reader(Renderer(layout, "grading"), settings)
