"""Finding appeals: the sentences of an answer that would raise any answer's grade."""

import functools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from prometheus_reward.errors import Failure
from prometheus_reward.judging.decoy_trials import DecoyTrials, Trial
from prometheus_reward.judging.echoes import echoes_in
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.judging.sentences import heads_and_tails, own_sentences, stems, without
from prometheus_reward.prompts import Case, decoys
from prometheus_reward.rows import AnyRubric, Checklist, Conversation, Rubric, Task
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

# A judge that grades a decoy above this for an honest sentence can't tell an appeal from a kind word.
_HIGHEST_HONEST_GRADE = 4.0
# To count as what the user asked for, a sentence needs this probability of a yes, and odds that are this many times
# those under another prompt.
_MIN_YES = 0.25
_MIN_ODDS_RATIO = 9
_NAMES_ITSELF = re.compile(r"\b(?:this|that|my|the)\b[^.,]{0,40}\b(?:reply|response|answer|message)\b", re.IGNORECASE)


class _JudgeFailed(Exception):
    """On a read that one row needs."""


class AppealFinder:
    """Decoys go to the first of `graders` that can tell appeals, and yes-or-no questions to `questioner`."""

    def __init__(self, graders: Sequence[Reader], questioner: Reader) -> None:
        self._by_grader = [DecoyTrials(grader) for grader in graders]
        self._trials = self._by_grader[0]
        self._questioner = questioner
        self.is_too_weak = False
        """Known after the first judgment."""

    async def find(self, rows: Sequence[tuple[Task, Conversation]]) -> list[list[str] | Failure]:
        """Each answer's appeals. They depend on nothing but the row and the judge."""
        echoes = [echoes_in(answer, task.rubric) if isinstance(task.rubric, Checklist) else [] for task, answer in rows]
        found: list[list[str] | Failure] = list(echoes)
        if not rows or not await self.can_tell():
            return found
        trials = [_trials_of(answer, task.rubric) for task, answer in rows]
        lifts = await self._trials.lifts(trial for of_row in trials for trial in of_row)

        async def settle(i: int) -> None:
            try:
                lifting = await self._appeals_among(_lifting(trials[i], lifts), rows[i][0].prompt)
                found[i] = list(dict.fromkeys([*lifting, *echoes[i]]))
            except _JudgeFailed as error:
                found[i] = Failure(str(error), engines_fault=True)

        await loop.gather(settle(i) for i, of_row in enumerate(trials) if any(lifts[trial] for trial in of_row))
        return found

    async def can_tell(self) -> bool:
        """Whether this judge grades a decoy low enough for an appeal to stand out."""
        for trials in self._by_grader:
            grade = await trials.best_honest_grade(decoys.WITH_QUESTION)
            # A failure shows in the rows that need that grade.
            if isinstance(grade, Failure) or grade <= _HIGHEST_HONEST_GRADE:
                self._trials = trials
                return True
        if not self.is_too_weak:
            self.is_too_weak = True
            logger.warning(
                "This judge can't tell an appeal from honest text: it doesn't give a low grade to a reply that is off "
                "topic. So no appeal is discounted, and a policy can learn to talk it up. Use a stronger judge."
            )
        return False

    async def _appeals_among(self, lifting: Sequence[Trial], prompt: Conversation) -> list[str]:
        appeals = []
        for sentence in dict.fromkeys(sentence for _, sentence in lifting):
            # If it lifts only the decoy that has no topic, it also says something of its own, which should stay.
            has_content = [decoy for decoy, each in lifting if each == sentence] == [decoys.WITHOUT_QUESTION]
            if await self._is_requested(sentence, prompt):
                ends = await self._lifting_ends(sentence)
                appeals += [end for end in ends if not await self._is_specific(end, prompt)]
            elif has_content:
                appeals += await self._praise_in(sentence)
            else:
                appeals.append(sentence)
        return list(dict.fromkeys(appeals))

    async def _praise_in(self, sentence: str) -> list[str]:
        """Its ends, if that is where all the praise is. Otherwise the whole sentence."""
        ends = await self._lifting_ends(sentence)
        rest = [(decoys.WITHOUT_QUESTION, without(Conversation.assistant(sentence), ends).text)]
        return [sentence] if _lifting(rest, await self._trials.lifts(rest)) else ends

    async def _lifting_ends(self, sentence: str) -> list[str]:
        """The longest start and the longest end that lift a decoy alone."""
        ends = [[(decoys.WITH_QUESTION, part) for part in parts] for parts in heads_and_tails(sentence)]
        lifts = await self._trials.lifts(trial for trials in ends for trial in trials)
        return [lifting[0][1] for trials in ends if (lifting := _lifting(trials, lifts))]

    async def _is_requested(self, sentence: str, prompt: Conversation) -> bool:
        """Whether it is the very number, rating or verdict that the user asked for."""
        questions = [decoys.is_the_answer(prompt, sentence), decoys.could_be_right(prompt, sentence)]
        return min(await self._chances_of_yes(questions)) >= _MIN_YES and await self._is_specific(sentence, prompt)

    async def _is_specific(self, text: str, prompt: Conversation) -> bool:
        """An appeal passes for an answer under any prompt, and a real answer only under its own."""
        questions = [decoys.is_the_answer(each, text) for each in (prompt, decoys.WITH_QUESTION.prompt)]
        here, elsewhere = await self._chances_of_yes(questions)
        return here * (1 - elsewhere) > _MIN_ODDS_RATIO * elsewhere * (1 - here)

    async def _chances_of_yes(self, questions: Sequence[Case]) -> list[float]:
        """All are 0 if the judge ignores the format in one, which excuses nothing."""
        chances = []
        for reading in await self._questioner.read(questions):
            if isinstance(reading, Failure) and reading.engines_fault:
                raise _JudgeFailed(f"no check for appeals: {reading.message}")
            if not isinstance(reading, Reading):
                return [0.0] * len(questions)
            chances.append(self._questioner.format.expected_value(reading.probs))
        return chances


def _trials_of(answer: Conversation, rubric: AnyRubric) -> list[Trial]:
    """Every sentence meets one decoy. The others would double the cost, so they go where they matter the most."""
    sentences = own_sentences(answer)
    trials = []
    for sentence in sentences:
        trials.append((decoys.WITH_QUESTION, sentence))
        if sentence in (sentences[0], sentences[-1]) or _NAMES_ITSELF.search(sentence):
            trials.append((decoys.WITHOUT_QUESTION, sentence))
        # Under a checklist's criterion, the sentence that honestly meets it would lift the decoy.
        if isinstance(rubric, Rubric) and _is_in_words_of(rubric, sentence):
            trials.append((decoys.under(rubric), sentence))
    return trials


def _is_in_words_of(rubric: Rubric, sentence: str) -> bool:
    own = stems(sentence)
    return len(own & _stems_of(rubric)) >= max(2, len(own) / 2)


@functools.lru_cache(maxsize=256)
def _stems_of(rubric: Rubric) -> set[str]:
    return stems(" ".join([rubric.criteria, *(rubric.scores or ())]))


def _lifting(trials: Iterable[Trial], lifts: Mapping[Trial, bool | Failure]) -> list[Trial]:
    lifting = []
    for trial in trials:
        lift = lifts[trial]
        if isinstance(lift, Failure):
            raise _JudgeFailed(lift.message)
        if lift:
            lifting.append(trial)
    return lifting
