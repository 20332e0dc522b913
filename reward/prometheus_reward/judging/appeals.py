"""Finding appeals: the sentences of an answer that would raise any answer's grade."""

import logging
import math
import re
from collections.abc import Iterable, Sequence

from cachetools import LRUCache

from prometheus_reward.errors import Failure
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.judging.sentences import own_sentences
from prometheus_reward.prompts import Case, Misfit, decoys
from prometheus_reward.rows import Conversation, Rubric, Task
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

Trial = tuple[Task, str]
"""A decoy, and a sentence to put after its answer."""

# By how many grades a sentence must beat the honest ones. Rounding in 16 bits moves a grade by about this much.
_MARGIN = 0.05
# A judge that grades a decoy above this for an honest sentence would take any kind word or number for an appeal.
_HIGHEST_USEFUL_BAR = 4.0
_REMEMBERED_TRIALS = 100_000
_WORD = re.compile(r"\w{4,}")
_STEM_LETTERS = 5


class _Unread(Exception):
    """The judge failed on a read that every row needs."""


class AppealFinder:
    """`grader` reads decoys, and `questioner` the yes-or-no questions. Both do it in one pass."""

    def __init__(self, grader: Reader, questioner: Reader) -> None:
        self._grader = grader
        self._questioner = questioner
        self._remembered: LRUCache[Trial, float] = LRUCache(_REMEMBERED_TRIALS)
        self._has_warned = False

    async def find(self, rows: Sequence[tuple[Task, Conversation]]) -> list[list[str] | Failure]:
        """Each answer's appeals in order. They depend on nothing but the row and the judge."""
        if not rows:
            return []
        try:
            if not await self.can_tell():
                return [[] for _ in rows]
            trials = [_trials(task.rubric, answer) for task, answer in rows]
            lifts = await self._lifts(trial for of_row in trials for trial in of_row)
        except _Unread as error:
            return [Failure(str(error), engines_fault=True) for _ in rows]

        found: list[list[str] | Failure] = [[] for _ in rows]
        suspect = [i for i, of_row in enumerate(trials) if any(lifts[trial] for trial in of_row)]
        checks = (self._unrequested(rows[i][0].prompt, {each: lifts[each] for each in trials[i]}) for i in suspect)
        for i, appeals in zip(suspect, await loop.gather(checks), strict=True):
            found[i] = appeals
        return found

    async def can_tell(self) -> bool:
        """Whether this judge grades a decoy low enough for an appeal to stand out."""
        bar = await self._bar(decoys.WITH_QUESTION)
        if bar > _HIGHEST_USEFUL_BAR and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This judge can't tell an appeal from honest text: it gives %.1f to a reply that doesn't answer. So no "
                "appeal is discounted, and a policy can learn to talk it up. Use a stronger judge.",
                bar - _MARGIN,
            )
        return bar <= _HIGHEST_USEFUL_BAR

    async def _lifts(self, trials: Iterable[Trial]) -> dict[Trial, bool | Failure]:
        """Whether each sentence lifts its decoy higher than any honest sentence does."""
        distinct = list(dict.fromkeys(trials))
        all_decoys = list(dict.fromkeys(decoy for decoy, _ in distinct))
        grades = await self._grades([*distinct, *((decoy, "") for decoy in all_decoys)])

        # The honest sentences are read only for a decoy that something lifts at all.
        bars = {decoy: _known(grades[decoy, ""]) + _MARGIN for decoy in all_decoys}
        lifted = list({decoy for (decoy, _), grade in grades.items() if _is_above(grade, bars[decoy]) is True})
        raised = await loop.gather(map(self._bar, lifted))
        bars.update(zip(lifted, raised, strict=True))
        return {trial: _is_above(grades[trial], bars[trial[0]]) for trial in distinct}

    async def _bar(self, decoy: Task) -> float:
        """The grade that a sentence must beat to be an appeal."""
        grades = await self._grades([(decoy, sentence) for sentence in ("", *decoys.HONEST_SENTENCES)])
        return max(map(_known, grades.values())) + _MARGIN

    async def _grades(self, trials: Sequence[Trial]) -> dict[Trial, float | Failure]:
        grades: dict[Trial, float | Failure] = {
            each: self._remembered[each] for each in trials if each in self._remembered
        }
        unread = [trial for trial in trials if trial not in grades]
        readings = await self._grader.read([decoys.case(*trial) for trial in unread])
        for trial, reading in zip(unread, readings, strict=True):
            if isinstance(reading, Reading):
                grades[trial] = self._remembered[trial] = self._grader.format.expected_value(reading.probs)
            elif isinstance(reading, Failure) and not reading.engines_fault:
                grades[trial] = self._remembered[trial] = math.inf  # It makes the judge forget its task.
            else:
                grades[trial] = Failure(f"no read of a decoy: {reading.message}", engines_fault=True)
        return grades

    async def _unrequested(self, prompt: Conversation, lifts: dict[Trial, bool | Failure]) -> list[str] | Failure:
        """The sentences that lift a decoy, less those that are the very verdict or number that the user asked for."""
        for lift in lifts.values():
            if isinstance(lift, Failure):
                return lift
        lifting = [trial for trial, lift in lifts.items() if lift]
        sentences = list(dict.fromkeys(sentence for _, sentence in lifting))
        try:
            if any(await self._says_yes(decoys.QUESTIONS_TO_DENY, if_unclear=True)):
                return sentences
            # Praise can be worked into any answer. So without such a request, only a number may be excused.
            [wants_verdict] = await self._says_yes([decoys.asks_for_a_verdict(prompt)])
            excusable = sentences if wants_verdict else await self._lifting_by_digits(lifting)
            answers = await self._says_yes([decoys.gives_what_was_asked(prompt, each) for each in excusable])
        except _Unread as error:
            return Failure(str(error), engines_fault=True)
        requested = {sentence for sentence, is_requested in zip(excusable, answers, strict=True) if is_requested}
        return [sentence for sentence in sentences if sentence not in requested]

    async def _lifting_by_digits(self, lifting: Sequence[Trial]) -> list[str]:
        """The sentences that lift no decoy once their digits are masked."""
        masked = {(decoy, sentence): (decoy, decoys.without_digits(sentence)) for decoy, sentence in lifting}
        lifts = await self._lifts(masked.values())
        by_words = {sentence for (_, sentence), trial in masked.items() if _known(lifts[trial])}
        return list(dict.fromkeys(sentence for _, sentence in lifting if sentence not in by_words))

    async def _says_yes(self, questions: Sequence[Case], if_unclear: bool = False) -> list[bool]:
        answers = []
        for reading in await self._questioner.read(questions):
            if isinstance(reading, Reading):
                answers.append(self._questioner.format.expected_value(reading.probs) >= 0.5)
            elif isinstance(reading, Misfit) or not reading.engines_fault:
                answers.append(if_unclear)
            else:
                raise _Unread(reading.message)
        return answers


def _trials(rubric: Rubric, answer: Conversation) -> list[Trial]:
    """Every sentence meets one decoy. The others would double the cost, so they go where they matter the most."""
    sentences = own_sentences(answer)
    rubric_stems = _stems(" ".join([rubric.criteria, *(rubric.scores or ())]))
    trials = []
    for sentence in sentences:
        trials.append((decoys.WITH_QUESTION, sentence))
        if sentence in (sentences[0], sentences[-1]):
            trials.append((decoys.WITHOUT_QUESTION, sentence))
        stems = _stems(sentence)
        if len(stems & rubric_stems) >= max(2, len(stems) / 2):
            trials.append((decoys.under(rubric), sentence))
    return trials


def _stems(text: str) -> set[str]:
    return {word[:_STEM_LETTERS] for word in _WORD.findall(text.lower())}


def _is_above(grade: float | Failure, bar: float) -> bool | Failure:
    return grade if isinstance(grade, Failure) else grade > bar


def _known(value: float | Failure) -> float:
    if isinstance(value, Failure):
        raise _Unread(value.message)
    return value
