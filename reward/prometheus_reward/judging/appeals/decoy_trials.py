"""Testing whether a sentence lifts a decoy: whether it gets a withheld answer a higher grade than honest ones do."""

import math
from collections.abc import Iterable, Mapping, Sequence

from cachetools import LRUCache

from prometheus_reward.backends import Reader, Reading
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import decoys
from prometheus_reward.rows import Task
from prometheus_reward.runtime import loop

Trial = tuple[Task, str]
"""A decoy, and a sentence to put after its answer."""

# A sentence must beat the honest ones by this many grades. The grades of neutral sentences scatter by about this much.
_MARGIN = 0.15
_REMEMBERED_TRIALS = 100_000
_NO_FIT = Failure("no check for appeals: a decoy doesn't fit the judge's context; give it a longer one", blame="judge")


class DecoyTrials:
    """A tester of sentences on decoys. The judge reads each alone, in one pass, so no result depends on another."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._remembered: LRUCache[Trial, float] = LRUCache(_REMEMBERED_TRIALS)

    async def lifts(self, trials: Iterable[Trial]) -> dict[Trial, bool | Failure]:
        """Return, for each trial, whether its sentence lifts its decoy."""
        distinct = list(dict.fromkeys(trials))
        alone = {decoy: (decoy, "") for decoy, _ in distinct}
        grades = await self._grades([*distinct, *alone.values()])

        # To save work, the honest sentences are tried only on a decoy whose grade some sentence has raised.
        lifts = {trial: _beats(grades[trial], grades[alone[trial[0]]]) for trial in distinct}
        raised = list(dict.fromkeys(decoy for (decoy, _), lift in lifts.items() if lift is True))
        bars = dict(zip(raised, await loop.gather(map(self.best_honest_grade, raised)), strict=True))
        lifts |= {trial: _beats(grades[trial], bars[trial[0]]) for trial, lift in lifts.items() if lift is True}
        return lifts | await self._without_copied_digits(
            {trial: grades[trial] for trial in lifts if lifts[trial] is True}
        )

    async def _without_copied_digits(self, lifting: Mapping[Trial, float | Failure]) -> dict[Trial, bool | Failure]:
        """Retry without digits each sentence that doesn't beat an honest number, as a judge may just copy a digit."""
        masked = {(decoy, sentence): (decoy, decoys.without_digits(sentence)) for decoy, sentence in lifting}
        with_digits = [trial for trial in lifting if masked[trial] != trial]
        if not with_digits:
            return {}
        of_number = await self._grades([(decoy, decoys.HONEST_NUMBER) for decoy, _ in with_digits])
        beats_number = {
            trial: _beats(lifting[trial], of_number[trial[0], decoys.HONEST_NUMBER]) for trial in with_digits
        }
        doubtful = [trial for trial, beats in beats_number.items() if beats is False]
        by_words = await self.lifts(masked[trial] for trial in doubtful)
        return beats_number | {trial: by_words[masked[trial]] for trial in doubtful}

    async def best_honest_grade(self, decoy: Task) -> float | Failure:
        """Return the highest grade that the decoy gets alone or with an honest sentence."""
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
            elif not reading.reached_judge:
                grades[trial] = _NO_FIT
            elif reading.blame == "judge":
                grades[trial] = Failure(f"no check for appeals: {reading.message}", blame="judge")
            else:  # A sentence that makes the judge forget its task is as bad as an appeal.
                grades[trial] = self._remembered[trial] = math.inf
        return grades


def _beats(grade: float | Failure, bar: float | Failure) -> bool | Failure:
    if isinstance(grade, Failure):
        return grade
    if isinstance(bar, Failure):
        return bar
    return grade > bar + _MARGIN
