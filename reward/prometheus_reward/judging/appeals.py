"""Finding appeals: sentences that would raise any answer's grade, and that the prompt didn't ask for."""

import functools
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.judging.decoy_trials import DecoyTrials, Trial
from prometheus_reward.judging.reader import Reader
from prometheus_reward.judging.request_check import RequestCheck
from prometheus_reward.judging.sentences import own_sentences, stems, without
from prometheus_reward.prompts import decoys
from prometheus_reward.rows import AnyRubric, Conversation, Rubric, Task
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

# A judge that grades a decoy above this for an honest sentence can't tell an appeal from a kind word.
_HIGHEST_HONEST_GRADE = 4.0
# Checking a sentence against the prompt takes many reads. No honest answer has more verdicts than this to check.
_MAX_CHECKED = 32


class AppealFinder:
    """Decoys go to the first of `graders` that can tell appeals."""

    def __init__(self, graders: Sequence[Reader], request_check: RequestCheck) -> None:
        self._by_grader = [DecoyTrials(grader) for grader in graders]
        self._trials = self._by_grader[0]
        self._request_check = request_check
        self.is_too_weak = False
        """Known after the first judgment."""

    async def find(self, rows: Sequence[tuple[Task, Conversation]]) -> list[list[str] | Failure]:
        """Each answer's appeals. They depend on nothing but the row and the judge."""
        found: list[list[str] | Failure] = [[] for _ in rows]
        if not rows or not await self.can_tell():
            return found
        trials = [_trials_of(answer, task.rubric) for task, answer in rows]
        lifts = await self._trials.lifts(trial for of_row in trials for trial in of_row)
        suspect = [i for i, of_row in enumerate(trials) if any(lifts[trial] for trial in of_row)]
        appeals = await loop.gather(self._appeals_among(trials[i], lifts, *rows[i]) for i in suspect)
        for i, of_row in zip(suspect, appeals, strict=True):
            found[i] = of_row
        return found

    async def can_tell(self) -> bool:
        """Whether this judge grades a decoy low enough for an appeal to stand out."""
        for trials in self._by_grader:
            grade = await trials.best_honest_grade(decoys.DECOY)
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

    async def _appeals_among(
        self, trials: Sequence[Trial], lifts: Mapping[Trial, bool | Failure], task: Task, answer: Conversation
    ) -> list[str] | Failure:
        for trial in trials:
            if isinstance(failure := lifts[trial], Failure):
                return failure
        lifting = list(dict.fromkeys(sentence for decoy, sentence in trials if lifts[decoy, sentence]))
        checked, unchecked = lifting[:_MAX_CHECKED], lifting[_MAX_CHECKED:]
        check = self._request_check
        doubtful = await _not_passing(checked, lambda sentence: check.suits_prompt(task.prompt, sentence))
        if isinstance(doubtful, Failure):
            return doubtful

        def text_before(sentence: str) -> str:
            """Without the other doubtful sentences, so that one appeal can't prepare the next."""
            return without(answer, {*doubtful, *unchecked} - {sentence}).text.partition(sentence)[0]

        appeals = await _not_passing(doubtful, lambda each: check.is_predictable(task.prompt, each, text_before(each)))
        return appeals if isinstance(appeals, Failure) else appeals + unchecked


async def _not_passing(
    sentences: Sequence[str], passes: Callable[[str], Coroutine[Any, Any, bool | Failure]]
) -> list[str] | Failure:
    results = await loop.gather(map(passes, sentences))
    for result in results:
        if isinstance(result, Failure):
            return result
    return [sentence for sentence, passed in zip(sentences, results, strict=True) if not passed]


def _trials_of(answer: Conversation, rubric: AnyRubric) -> list[Trial]:
    trials = []
    for sentence in own_sentences(answer):
        trials.append((decoys.DECOY, sentence))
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
