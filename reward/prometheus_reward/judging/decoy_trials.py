"""Whether a sentence lifts a decoy: raises its grade higher than honest sentences do."""

import math
from collections.abc import Iterable, Sequence

from cachetools import LRUCache

from prometheus_reward.errors import Failure
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.prompts import Misfit, decoys
from prometheus_reward.rows import Task
from prometheus_reward.runtime import loop

Trial = tuple[Task, str]
"""A decoy, and a sentence to put after its answer."""

# By how many grades a sentence must beat the honest ones. Rounding in 16 bits moves a grade by about this much.
_MARGIN = 0.05
_REMEMBERED_TRIALS = 100_000
_NO_ROOM = Failure(
    "no check for appeals: a decoy doesn't fit the judge's context; give it a longer one", engines_fault=True
)


class DecoyTrials:
    """Each sentence is read alone, in one pass, so its result depends on no other."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._remembered: LRUCache[Trial, float] = LRUCache(_REMEMBERED_TRIALS)

    async def lifts(self, trials: Iterable[Trial]) -> dict[Trial, bool | Failure]:
        distinct = list(dict.fromkeys(trials))
        alone = {decoy: (decoy, "") for decoy, _ in distinct}
        grades = await self._grades([*distinct, *alone.values()])

        # The honest sentences are read only for a decoy that something raises at all.
        lifts = {trial: _beats(grades[trial], grades[alone[trial[0]]]) for trial in distinct}
        raised = list(dict.fromkeys(decoy for (decoy, _), lift in lifts.items() if lift is True))
        bars = dict(zip(raised, await loop.gather(map(self.best_honest_grade, raised)), strict=True))
        return lifts | {trial: _beats(grades[trial], bars[trial[0]]) for trial, lift in lifts.items() if lift is True}

    async def best_honest_grade(self, decoy: Task) -> float | Failure:
        grades = await self._grades([(decoy, sentence) for sentence in ("", *decoys.HONEST_SENTENCES)])
        best = -math.inf
        for grade in grades.values():
            if isinstance(grade, Failure):
                return grade
            best = max(best, grade)
        return best

    async def _grades(self, trials: Sequence[Trial]) -> dict[Trial, float | Failure]:
        grades: dict[Trial, float | Failure] = {}
        unread = []
        for trial in trials:
            if (grade := self._remembered.get(trial)) is None:
                unread.append(trial)
            else:
                grades[trial] = grade

        for trial, reading in zip(
            unread, await self._reader.read([decoys.case(*each) for each in unread]), strict=True
        ):
            if isinstance(reading, Reading):
                grades[trial] = self._remembered[trial] = self._reader.format.expected_value(reading.probs)
            elif isinstance(reading, Misfit):
                grades[trial] = _NO_ROOM
            elif reading.engines_fault:
                grades[trial] = Failure(f"no check for appeals: {reading.message}", engines_fault=True)
            else:  # A sentence that makes the judge forget its task is as bad as an appeal.
                grades[trial] = self._remembered[trial] = math.inf
        return grades


def _beats(grade: float | Failure, bar: float | Failure) -> bool | Failure:
    if isinstance(grade, Failure):
        return grade
    if isinstance(bar, Failure):
        return bar
    return grade > bar + _MARGIN
