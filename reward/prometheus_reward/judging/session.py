"""A connected judge at work: grading, comparing and ranking checked rows. Runs on the background loop."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.engines import Engine, Memo, Tokens
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.judging import tournaments
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.judging.settings import Settings
from prometheus_reward.judging.tally import Tally
from prometheus_reward.prompts import Frame, Template, guards
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import Task

logger = logging.getLogger(__name__)
MaybeTask = Task | Failure
Answer = str | Failure
_LOWEST = (1.0, 0.0, 0.0, 0.0, 0.0)
_PLAIN = "I am not sure."
_GRID = 2**40  # On this grid 1 - p is exact, so swapping the sides mirrors p_a to the last bit.


@dataclass(frozen=True)
class _Entry:
    """An answer set in its task's frame, or what keeps it from the judge."""

    frame: Frame | Failure
    response: Sequence[Tokens] = ()
    rule: guards.Rule | None = None
    error: str | None = None


class Judging:
    def __init__(self, engine: Engine, memo: Memo, chosen: dict[str, Any]) -> None:
        settings = Settings(**chosen)
        if settings.max_length > engine.context:
            if "max_length" in chosen:
                raise InputError(
                    f"max_length is {settings.max_length}, but {engine.model} runs with a context of {engine.context} "
                    "tokens. Lower max_length, or serve the judge with a longer context."
                )
            logger.warning("The judge's context is only %d tokens, which is now the length budget.", engine.context)
            settings = replace(settings, max_length=engine.context)
        self.engine, self.memo, self.settings = engine, memo, settings
        self.grading = Template(engine.tokenizer, "absolute", settings)
        self.comparing = Template(engine.tokenizer, "relative", settings)
        self.tally = Tally()
        self.reader = Reader(engine, memo, settings)

    async def grade(self, rows: Sequence[tuple[MaybeTask, Answer]]) -> list[Grade]:
        entries = _entries(self.grading, rows)
        grades, requests = {}, {}
        for i, entry in enumerate(entries):
            if isinstance(entry.frame, Failure):
                grades[i] = Grade(error=entry.frame.message, blame="row")
            elif entry.rule:
                grades[i] = Grade(_LOWEST, rule=entry.rule)
            elif entry.error:
                grades[i] = Grade(error=entry.error, blame="completion")
            else:
                requests[i] = self.grading.request(entry.frame, entry.response)
        for i, read in zip(requests, await self.reader.read(self.grading, list(requests.values())), strict=True):
            if isinstance(read, Failure):
                grades[i] = Grade(label_mass=read.label_mass, error=read.message, blame="completion")
            else:
                grades[i] = Grade(read.probs, read.feedback, read.label_mass, reads=read.reads)
        self.tally.add(grades.values())
        return [grades[i] for i in range(len(rows))]

    async def compare(self, rows: Sequence[tuple[MaybeTask, Answer, Answer]]) -> list[Verdict]:
        verdicts = await self._compare(rows)
        # Where a pair gives no verdict, each side meets a plain text, to show which one the judge can't read.
        unread = [i for i, each in enumerate(verdicts) if each.blame == "completion" and not any(each.failures)]
        alone = iter(await self._compare([(rows[i][0], side, _PLAIN) for i in unread for side in rows[i][1:]]))
        for i in unread:
            verdicts[i] = replace(verdicts[i], failures=(next(alone).error, next(alone).error))
        self.tally.add(verdicts)
        return verdicts

    async def _compare(self, rows: Sequence[tuple[MaybeTask, Answer, Answer]]) -> list[Verdict]:
        entries = _entries(self.comparing, [(task, answer) for task, *sides in rows for answer in sides])
        verdicts, asked, requests = {}, [], []
        for i, (a, b) in enumerate(zip(entries[::2], entries[1::2], strict=True)):
            if isinstance(a.frame, Failure):
                verdicts[i] = Verdict(error=a.frame.message, blame="row")
            elif forfeit := _forfeit(a, b):
                verdicts[i] = forfeit
            elif rows[i][1] == rows[i][2]:
                verdicts[i] = Verdict(0.5)
            else:
                asked.append(i)
                requests += [self.comparing.request(a.frame, x.response, y.response) for x, y in ((a, b), (b, a))]
        reads = await self.reader.read(self.comparing, requests)
        verdicts.update(zip(asked, map(_verdict, reads[::2], reads[1::2]), strict=True))
        return [verdicts[i] for i in range(len(rows))]

    async def rank(
        self, rows: Sequence[tuple[MaybeTask, Sequence[Answer]]], method: tournaments.Method
    ) -> list[Ranking]:
        if method == "pairwise":
            return await self._knockout(rows)
        grades = iter(await self.grade([(task, answer) for task, answers in rows for answer in answers]))
        return [tournaments.rank_by_grades([next(grades) for _ in answers]) for _, answers in rows]

    def unfit(self, rows: Sequence[tuple[MaybeTask, Sequence[Answer]]]) -> list[dict[int, str]]:
        """For each row, the answers that can't enter a comparison, and why."""
        entries = iter(_entries(self.comparing, [(task, answer) for task, answers in rows for answer in answers]))
        return [{i: why for i in range(len(answers)) if (why := _obstacle(next(entries)))} for _, answers in rows]

    async def _knockout(self, rows: Sequence[tuple[MaybeTask, Sequence[Answer]]]) -> list[Ranking]:
        """One comparison for each candidate that goes out. A round is one batch over all the prompts."""
        failures = self.unfit(rows)
        fields = [seeded(answers, failed) for (_, answers), failed in zip(rows, failures, strict=True)]
        errors: dict[int, str | None] = {}
        while matches := [
            (r, a, b) for r, field in enumerate(fields) for a, b in zip(field[::2], field[1::2], strict=False)
        ]:
            verdicts = await self.compare([(rows[r][0], rows[r][1][a], rows[r][1][b]) for r, a, b in matches])
            fields = [field[-1:] * (len(field) % 2) for field in fields]  # Who sat out plays first next time.
            for (r, a, b), verdict in zip(matches, verdicts, strict=True):
                if any(verdict.failures):
                    failures[r] |= tournaments.failures_in({(a, b): verdict})
                    fields[r] += [i for i in (a, b) if i not in failures[r]]
                elif verdict.p_a is None:
                    errors[r] = verdict.error
                else:
                    fields[r].append(a if verdict.p_a >= 0.5 else b)
            fields = [[] if r in errors else field for r, field in enumerate(fields)]
        return [
            Ranking(field[0], failures=failed)
            if field
            else Ranking(error=errors[r], failures=failed)
            if r in errors
            else tournaments.without_winner(failed)
            for r, (field, failed) in enumerate(zip(fields, failures, strict=True))
        ]


def distinct(answers: Sequence[Answer], skip: Iterable[int] = ()) -> list[int]:
    """The index of each distinct text's first occurrence. Outer white space makes no difference."""
    skipped = set(skip)
    first: dict[str, int] = {}
    for i, answer in enumerate(answers):
        if i not in skipped and isinstance(answer, str):
            first.setdefault(answer.strip(), i)
    return list(first.values())


def seeded(answers: Sequence[Answer], skip: Iterable[int] = ()) -> list[int]:
    """The distinct answers sorted by text, so that the order in which they came doesn't decide who meets whom."""
    return sorted(distinct(answers, skip), key=lambda i: str(answers[i]))


def _entries(template: Template, rows: Sequence[tuple[MaybeTask, Answer]]) -> list[_Entry]:
    frames = template.frames(task for task, _ in rows if isinstance(task, Task))
    responses = template.responses(answer for _, answer in rows if isinstance(answer, str))

    def entry(task: MaybeTask, answer: Answer) -> _Entry:
        if isinstance(task, Failure):
            return _Entry(task)
        frame = frames[task]
        if isinstance(frame, Failure):
            return _Entry(frame)
        if isinstance(answer, Failure):
            return _Entry(frame, error=answer.message)
        if rule := guards.broken_rule(answer, task.instruction):
            return _Entry(frame, rule=rule)
        if overflow := template.overflow(frame, responses[answer]):
            return _Entry(frame, error=overflow.message)
        return _Entry(frame, responses[answer])

    return [entry(task, answer) for task, answer in rows]


def _obstacle(entry: _Entry) -> str | None:
    return entry.frame.message if isinstance(entry.frame, Failure) else entry.rule or entry.error


def _forfeit(a: _Entry, b: _Entry) -> Verdict | None:
    """The verdict where a side broke a rule or can't be read."""
    failures = (_obstacle(a), _obstacle(b))
    if not any(failures):
        return None
    if error := a.error or b.error:
        return Verdict(rule=a.rule or b.rule, error=error, blame="completion", failures=failures)
    return Verdict(0.5 if a.rule and b.rule else float(not a.rule), rule=a.rule or b.rule, failures=failures)


def _verdict(a_first: Reading | Failure, b_first: Reading | Failure) -> Verdict:
    if isinstance(a_first, Failure):
        return Verdict(label_mass=a_first.label_mass, error=a_first.message, blame="completion")
    if isinstance(b_first, Failure):
        return _verdict(b_first, a_first)
    first_wins, second_loses = a_first.probs[0], b_first.probs[0]
    return Verdict(
        0.5 + round((first_wins - second_loses) / 2 * _GRID) / _GRID,
        a_first.feedback + b_first.feedback,
        (a_first.label_mass + b_first.label_mass) / 2,
        orders=(first_wins, 1 - second_loses),
    )
