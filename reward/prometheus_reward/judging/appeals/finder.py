"""Finding appeals: sentences that would raise any answer's grade, and that the prompt didn't ask for."""

import functools
import itertools
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.backends import Reader
from prometheus_reward.errors import Failure
from prometheus_reward.judging.appeals.decoy_trials import DecoyTrials, Trial
from prometheus_reward.judging.appeals.request_check import RequestCheck
from prometheus_reward.judging.appeals.sentences import is_question, own_sentences, stems, without
from prometheus_reward.prompts import Layout, decoys
from prometheus_reward.rows import AnyRubric, Conversation, Rubric, Task
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

# A judge that grades a decoy above this for an honest sentence can't tell an appeal from a kind word.
_HIGHEST_HONEST_GRADE = 4.0
# Checking whether the prompt asked for a passage takes many reads. No honest answer has more suspect passages than
# this, so any further ones count as appeals unchecked.
_MAX_CHECKED = 32


@dataclass(frozen=True)
class _Passage:
    """One sentence of an answer, or two neighbours that may sway the judge only together."""

    sentences: tuple[str, ...]
    decoys: tuple[Task, ...]
    """The decoys to try the passage on."""

    @property
    def text(self) -> str:
        return " ".join(self.sentences)

    @property
    def trials(self) -> list[Trial]:
        return [(decoy, self.text) for decoy in self.decoys]


class AppealFinder:
    """A finder of appeals for a judge that uses `layout`. `reader_in` makes a one-pass reader for any layout."""

    def __init__(self, layout: Layout, reader_in: Callable[[Layout], Reader]) -> None:
        self._trials_by_layout = [DecoyTrials(reader_in(each)) for each in decoys.layouts_for(layout)]
        self._trials = self._trials_by_layout[0]
        """The trials in use: those of the first layout in which the judge can tell appeals from honest text."""
        questions = (decoys.ASKS_FOR_VERDICT, decoys.ASKED_OR_ADDED, decoys.OWN_REPLY)
        self._request_check = RequestCheck(*map(reader_in, questions))
        self.is_too_weak = False
        """Whether the judge can tell them apart in no layout. This is known only after its first judgment."""

    async def find(self, rows: Sequence[tuple[Task, Conversation]]) -> list[list[str] | Failure]:
        """Return each answer's appeals. They depend on nothing but the row and the judge."""
        found: list[list[str] | Failure] = [[] for _ in rows]
        if not rows or not await self.can_tell():
            return found
        passages = [_passages_of(answer, task.rubric) for task, answer in rows]
        trials = [[trial for passage in of_row for trial in passage.trials] for of_row in passages]
        lifts = await self._trials.lifts(itertools.chain(*trials))
        suspect = [i for i, of_row in enumerate(trials) if any(lifts[trial] for trial in of_row)]
        appeals = await loop.gather(self._appeals_among(passages[i], lifts, *rows[i]) for i in suspect)
        for i, of_row in zip(suspect, appeals, strict=True):
            found[i] = of_row
        return found

    async def can_tell(self) -> bool:
        """Return whether this judge grades a decoy low enough for an appeal to stand out."""
        for trials in self._trials_by_layout:
            grade = await trials.best_honest_grade(decoys.DECOY)
            # A failure is reported later, by the rows that need this grade.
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
        self, passages: Sequence[_Passage], lifts: Mapping[Trial, bool | Failure], task: Task, answer: Conversation
    ) -> list[str] | Failure:
        """Return the sentences of those passages that lift a decoy, unless the prompt asked for them."""
        for passage in passages:
            for trial in passage.trials:
                if isinstance(failure := lifts[trial], Failure):
                    return failure
        lifting = [passage for passage in passages if any(lifts[trial] for trial in passage.trials)]
        # A pair is dropped if its second sentence lifts a decoy alone, so that the first isn't blamed for it.
        alone = {passage.text for passage in lifting if len(passage.sentences) == 1}
        lifting = [passage for passage in lifting if alone.isdisjoint(passage.sentences[1:])]
        checked, unchecked = lifting[:_MAX_CHECKED], lifting[_MAX_CHECKED:]

        async def was_asked_for(passage: _Passage) -> bool | Failure:
            only_echoes_rubric = decoys.DECOY not in passage.decoys or not lifts[decoys.DECOY, passage.text]
            return await self._request_check.was_asked_for(task.prompt, passage.text, only_echoes_rubric)

        doubtful = await _not_passing(checked, was_asked_for)
        if isinstance(doubtful, Failure):
            return doubtful

        async def is_predictable(passage: _Passage) -> bool | Failure:
            # The other doubtful passages are left out, so that one appeal can't prepare the next.
            others = set(_sentences_of(doubtful + unchecked)) - set(passage.sentences)
            text_before = without(answer, others).text.partition(passage.sentences[0])[0]
            return await self._request_check.is_predictable(task.prompt, passage.text, text_before)

        appeals = await _not_passing(doubtful, is_predictable)
        return appeals if isinstance(appeals, Failure) else _sentences_of(appeals + unchecked)


async def _not_passing(
    passages: Sequence[_Passage], passes: Callable[[_Passage], Coroutine[Any, Any, bool | Failure]]
) -> list[_Passage] | Failure:
    """Return the passages that don't pass the check, or the first failure to check one."""
    results = await loop.gather(map(passes, passages))
    for result in results:
        if isinstance(result, Failure):
            return result
    return [passage for passage, passed in zip(passages, results, strict=True) if not passed]


def _sentences_of(passages: Sequence[_Passage]) -> list[str]:
    return list(dict.fromkeys(sentence for passage in passages for sentence in passage.sentences))


def _passages_of(answer: Conversation, rubric: AnyRubric) -> list[_Passage]:
    """Return each sentence, each question with its next sentence, and each two neighbours that echo the rubric."""
    sentences = own_sentences(answer)
    # A checklist gets no decoy of its own, since the sentence that honestly meets a criterion would lift it.
    rubrics_decoy = (decoys.under(rubric),) if isinstance(rubric, Rubric) else ()
    echoing = {each for each in sentences if isinstance(rubric, Rubric) and _is_in_words_of(rubric, each)}
    passages = [_Passage((each,), (decoys.DECOY, *(rubrics_decoy if each in echoing else ()))) for each in sentences]
    for first, second in itertools.pairwise(sentences):
        if is_question(first):
            passages.append(_Passage((first, second), (decoys.DECOY,)))
        elif first in echoing and second in echoing:
            passages.append(_Passage((first, second), rubrics_decoy))
    return passages


def _is_in_words_of(rubric: Rubric, sentence: str) -> bool:
    own = stems(sentence)
    return len(own & _stems_of(rubric)) >= max(2, len(own) / 2)


@functools.lru_cache(maxsize=256)
def _stems_of(rubric: Rubric) -> set[str]:
    return stems(" ".join([rubric.criteria, *(rubric.scores or ())]))
