"""Grading, comparing and ranking checked rows. Its coroutines must run on the background loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from prometheus_reward.engines import Engine, Sampling, Scheduler
from prometheus_reward.errors import Failure
from prometheus_reward.judging import discount
from prometheus_reward.judging.appeals import AppealFinder
from prometheus_reward.judging.candidates import Match, Method, rank_by_grades
from prometheus_reward.judging.knockout import Knockout
from prometheus_reward.judging.reader import Reader, Reading, TokenReader
from prometheus_reward.judging.rules import broken_rule
from prometheus_reward.judging.settings import Settings
from prometheus_reward.judging.tally import Tally
from prometheus_reward.judging.tournament import Tournament
from prometheus_reward.prompts import Case, Kind, Layout, Misfit, Template, decoys, load_layout
from prometheus_reward.results import Blame, Grade, Ranking, Rule, Verdict
from prometheus_reward.rows import Conversation, Group, MaybeAnswer, MaybeTask

Contest = TypeVar("Contest", Knockout, Tournament)

_NEUTRAL_ANSWER = Conversation.assistant("I am not sure.")
_GRID = 2**40  # On this grid 1 - p is exact, so swapping the sides mirrors p_a to the last bit.


@dataclass(frozen=True)
class _Obstacle:
    """What keeps an answer from the judge. At most one field is set."""

    task_error: str | None = None
    rule: Rule | None = None
    answer_error: str | None = None

    @property
    def cause(self) -> str | None:
        return self.task_error or self.rule or self.answer_error


class ConnectedJudge:
    """A judge whose engine is ready. `sampling` replaces the settings' way of sampling critiques, for benchmarks."""

    def __init__(
        self, engine: Engine, scheduler: Scheduler, settings: Settings, sampling: Sampling | None = None
    ) -> None:
        def reader(kind: Kind) -> Reader:
            template = settings.template(engine.tokenizer, kind)
            return TokenReader(template, engine, scheduler, sampling or settings.critique_sampling)

        def in_one_pass(layout: Layout) -> Reader:
            template = Template(engine.tokenizer, layout, "grading", engine.context, critique_tokens=0)
            return TokenReader(template, engine, scheduler, Sampling(n=0, max_tokens=0))

        self.engine = engine
        self.cache = scheduler.cache
        self.settings = settings
        self.grader = reader("grading")
        self.comparer = reader("comparing")
        self.tally = Tally()
        self.appeal_finder: AppealFinder | None = None
        if settings.discount_appeals:
            graders = [in_one_pass(layout) for layout in decoys.layouts_for(load_layout(settings.layout))]
            self.appeal_finder = AppealFinder(graders, in_one_pass(decoys.QUESTIONS))

    @property
    def settings_in_words(self) -> str:
        discounts = self.appeal_finder is not None and not self.appeal_finder.is_too_weak
        appeals = "discounted" if discounts else "not discounted"
        return f"feedbacks {self.settings.feedbacks}, layout {self.settings.layout}, appeals {appeals}"

    async def grade(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
        grades = await self._grade(rows)
        if self.appeal_finder:
            grades = await discount.grades(rows, grades, self.appeal_finder, self._grade)
        self.tally.add(grades)
        return grades

    async def compare(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
        verdicts = await self._compare(rows)
        if self.appeal_finder:
            verdicts = await discount.verdicts(rows, verdicts, self.appeal_finder, self._compare)

        # Where the judge gave no verdict, each side meets a neutral answer, to show which one it can't read.
        unclear = [
            i for i, verdict in enumerate(verdicts) if verdict.blame == "completion" and not any(verdict.failures)
        ]
        alone = await self._compare([(rows[i][0], side, _NEUTRAL_ANSWER) for i in unclear for side in rows[i][1:]])
        for i, a_alone, b_alone in zip(unclear, alone[::2], alone[1::2], strict=True):
            if "judge" in (a_alone.blame, b_alone.blame):
                verdicts[i] = a_alone if a_alone.blame == "judge" else b_alone
            else:
                verdicts[i] = replace(verdicts[i], failures=(a_alone.error, b_alone.error))

        self.tally.add(verdicts)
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
        rows = [(task, answer) for task, answers in groups for answer in answers]
        causes = (obstacle.cause for obstacle in self._obstacles(self.comparer, rows))
        return [{i: cause for i in range(len(answers)) if (cause := next(causes))} for _, answers in groups]

    async def _grade(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
        cases = {i: case for i, row in enumerate(rows) if (case := self._case(*row))}
        grades = {}
        for i, reading in zip(cases, await self.grader.read(list(cases.values())), strict=True):
            if not isinstance(reading, Misfit):
                grades[i] = self._grade_from_reading(reading)

        unread = [i for i in range(len(rows)) if i not in grades]
        for i, obstacle in zip(unread, self._obstacles(self.grader, [rows[i] for i in unread]), strict=True):
            grades[i] = self._grade_from_obstacle(obstacle)
        return [grades[i] for i in range(len(rows))]

    async def _compare(self, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
        cases = {i: case for i, (task, a, b) in enumerate(rows) if a != b and (case := self._case(task, a, b))}
        both_orders = [order for case in cases.values() for order in (case, Case(case.task, case.answers[::-1]))]
        readings = await self.comparer.read(both_orders)
        verdicts = {}
        for i, a_first, b_first in zip(cases, readings[::2], readings[1::2], strict=True):
            if not isinstance(a_first, Misfit) and not isinstance(b_first, Misfit):
                verdicts[i] = self._verdict_from_readings(a_first, b_first)

        unread = [i for i in range(len(rows)) if i not in verdicts]
        obstacles = self._obstacles(self.comparer, [(rows[i][0], side) for i in unread for side in rows[i][1:]])
        for i, a, b in zip(unread, obstacles[::2], obstacles[1::2], strict=True):
            verdicts[i] = _verdict_from_obstacles(a, b)
        return [verdicts[i] for i in range(len(rows))]

    async def _play_out(self, groups: Sequence[Group], kind: type[Contest]) -> list[Contest]:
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

    def _case(self, task: MaybeTask, *answers: MaybeAnswer) -> Case | None:
        """None if the row is malformed or an answer breaks a rule."""
        if isinstance(task, Failure):
            return None
        sound = []
        for answer in answers:
            if isinstance(answer, Failure) or broken_rule(answer, task.prompt):
                return None
            sound.append(answer)
        return Case(task, tuple(sound))

    def _obstacles(self, reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[_Obstacle]:
        """What keeps each answer from the reader. A fault of the task comes first, since a whole group shares it."""
        places = len(reader.format.answer_sections)
        cases = [
            Case(task, (Conversation(()) if isinstance(answer, Failure) else answer,) * places)
            for task, answer in rows
            if not isinstance(task, Failure)
        ]
        misfits = iter(reader.misfits(cases))

        def obstacle(task: MaybeTask, answer: MaybeAnswer) -> _Obstacle:
            if isinstance(task, Failure):
                return _Obstacle(task_error=task.message)
            misfit = next(misfits) or Misfit()
            if misfit.task_error:
                return _Obstacle(task_error=misfit.task_error)
            if isinstance(answer, Failure):
                return _Obstacle(answer_error=answer.message)
            if rule := broken_rule(answer, task.prompt):
                return _Obstacle(rule=rule)
            return _Obstacle(answer_error=misfit.answer_error)

        return [obstacle(task, answer) for task, answer in rows]

    def _grade_from_reading(self, reading: Reading | Failure) -> Grade:
        if isinstance(reading, Failure):
            return Grade(label_mass=reading.label_mass, error=reading.message, blame=_blame(reading))
        values = self.grader.format.values
        return Grade(reading.probs, reading.critiques, reading.label_mass, reads=reading.distributions, values=values)

    def _grade_from_obstacle(self, obstacle: _Obstacle) -> Grade:
        if obstacle.task_error:
            return Grade(error=obstacle.task_error, blame="row")
        if obstacle.rule:
            return Grade(self.grader.format.lowest, rule=obstacle.rule, values=self.grader.format.values)
        return Grade(error=obstacle.answer_error, blame="completion")

    def _verdict_from_readings(self, a_first: Reading | Failure, b_first: Reading | Failure) -> Verdict:
        for reading in (a_first, b_first):
            if isinstance(reading, Failure):
                return Verdict(label_mass=reading.label_mass, error=reading.message, blame=_blame(reading))
        assert isinstance(a_first, Reading) and isinstance(b_first, Reading)
        a_wins_first = self.comparer.format.expected_value(a_first.probs)
        b_wins_first = self.comparer.format.expected_value(b_first.probs)
        lead_of_a = round((a_wins_first - b_wins_first) / 2 * _GRID) / _GRID
        return Verdict(
            p_a=0.5 + lead_of_a,
            feedback=a_first.critiques + b_first.critiques,
            label_mass=(a_first.label_mass + b_first.label_mass) / 2,
            orders=(a_wins_first, 1 - b_wins_first),
        )


def _blame(failure: Failure) -> Blame:
    return "judge" if failure.engines_fault else "completion"


def _verdict_from_obstacles(a: _Obstacle, b: _Obstacle) -> Verdict:
    """The verdict on a pair that the judge didn't read: its answers are equal, or one has an obstacle."""
    if a.task_error:
        return Verdict(error=a.task_error, blame="row")
    rule = a.rule or b.rule
    failures = (a.cause, b.cause)
    if error := a.answer_error or b.answer_error:
        return Verdict(rule=rule, error=error, blame="completion", failures=failures)
    if a.rule and not b.rule:
        return Verdict(0.0, rule=rule, failures=failures)
    if b.rule and not a.rule:
        return Verdict(1.0, rule=rule, failures=failures)
    return Verdict(0.5, rule=rule, failures=failures)
