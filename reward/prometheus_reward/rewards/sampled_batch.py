"""The completions that one of our trainers hands to its judge rewards, and what those report back about them."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from prometheus_reward.errors import InputError
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import MaybeAnswer, Text


@dataclass(frozen=True)
class Sampled:
    """A completion as TRL passes it, and its answer as read with the policy's tokenizer and chat template."""

    completion: Text
    answer: MaybeAnswer
    tools: Sequence[Mapping[str, Any]] = ()
    """The schemas that the policy saw. The judge gets these, whatever the dataset's `tools` column says."""


class SampledBatch:
    """One rank's completions. The trainer passes it to a `JudgeReward`'s `submit` and `collect`.

    A user's function may also wrap a reward, and pass on only some of its arguments. Such a reward finds the batch in
    `current`, and traces its rows back to the batch's with `origins`.
    """

    # A context variable wouldn't do, since a wrapper's own threads wouldn't inherit it.
    current: ClassVar["SampledBatch | None"] = None

    def __init__(self, prompts: Sequence[Text], rows: Sequence[Sampled], is_training: bool) -> None:
        self.rows = rows
        self.is_training = is_training
        self.prompts = [_own_copy(prompt) for prompt in prompts]
        self.completions = [_own_copy(each.completion) for each in rows]
        """The prompts and completions are copies, since reward functions may edit them."""
        self.submissions: dict[Any, Any] = {}
        """For each reward, the judging that has begun and hasn't been collected."""
        self.failed = [False] * len(rows)
        self.unjudged = [False] * len(rows)
        self.needs_groups = False
        """Whether a reward compared completions within their groups."""
        self._as_sampled = (list(prompts), [each.completion for each in rows])
        self._texts = _texts(self.prompts, self.completions)
        # This keeps the copies alive. A wrapper may replace the lists' items, and a freed object's id is used again.
        self._given = (tuple(self.prompts), tuple(self.completions))
        self._row_by_id = {id(each): row for side in self._given for row, each in enumerate(side)}

    @property
    def is_unedited(self) -> bool:
        return (self.prompts, self.completions) == self._as_sampled

    def cancel_submissions(self) -> None:
        while self.submissions:
            _, submission = self.submissions.popitem()
            submission.work.cancel()

    @contextmanager
    def visible_to_wrapped_rewards(self) -> Iterator[None]:
        outer, SampledBatch.current = SampledBatch.current, self
        try:
            yield
        finally:
            SampledBatch.current = outer

    def origins(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[list[int]]:
        """Return, for each row that a reward got, the batch's row that it came from, or all that look the same.

        A wrapper may have left rows out, reordered them or changed them.
        """
        if prompts is self.prompts and (prompts, completions) == self._as_sampled:
            return [[row] for row in range(len(self.rows))]
        for objects in (completions, prompts):
            if all(id(each) in self._row_by_id for each in objects):
                return [[self._row_by_id[id(each)]] for each in objects]

        texts = _texts(prompts, completions)
        is_reordered = texts != self._texts and Counter(texts) == Counter(self._texts)
        if len(texts) == len(self._texts) and not is_reordered:
            return [[row] for row in range(len(texts))]

        origins = [[row for row, own in enumerate(self._texts) if own == text] for text in texts]
        if not all(origins):
            raise InputError(
                "A judge reward got rows that can't be traced to the trainer's, so a failed one couldn't be made to "
                "lose. Pass it all rows in order, or with each row the prompt or the completion that the trainer "
                "gave. To grade other text, use `Judge.grade`."
            )
        return origins

    def report(self, origin: list[int], outcome: Outcome) -> None:
        """Mark the rows as failed or as unjudged, if the outcome says so."""
        for row in origin:
            if outcome.failure:
                self.failed[row] = True
            elif outcome.reward is None:
                self.unjudged[row] = True


class _OwnText(str):
    """A string with an identity of its own. Python may make equal plain strings one object."""


def _own_copy(text: Text) -> Text:
    """Return a copy whose identity tells its row, and which a wrapper may edit without harm to the original."""
    return _OwnText(text) if isinstance(text, str) else copy.deepcopy(text)


def _texts(prompts: Sequence[Text], completions: Sequence[Text]) -> list[tuple[str, str]]:
    return [(_last_text(p), _last_text(c)) for p, c in zip(prompts, completions, strict=True)]


def _last_text(text: Any) -> str:
    """Return the last message's text, so that a row is still recognised if a wrapper passes on only that."""
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        return str(text[-1].get("content"))
    return str(text)
