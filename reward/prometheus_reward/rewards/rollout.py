"""What a trainer and its judge rewards tell each other. It goes around the functions that may wrap a reward."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from prometheus_reward.errors import InputError
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import MaybeAnswer, Text

Origin = list[int]
"""The rollout's rows that one judged row stands for: one, or several that can't be told apart."""


@dataclass(frozen=True)
class Sampled:
    """A completion as TRL passes it, and its answer as the policy's tokenizer and chat template tell it."""

    completion: Text
    answer: MaybeAnswer
    tools: Sequence[Mapping[str, Any]] = ()
    """The schemas that the policy saw. The judge gets these, whatever the dataset's `tools` column says."""


@dataclass(frozen=True)
class HeadStart:
    """Judging that began before the trainer asked for the rewards. A reward uses it only for the very same rows."""

    rows: list[Any]
    work: Future[Any]


class Rollout:
    """One rank's rows. The trainer passes `prompts` and `completions` to its reward functions while this is open."""

    # Not a context variable, which a wrapper's own threads wouldn't inherit.
    current: ClassVar["Rollout | None"] = None

    def __init__(
        self, prompts: Sequence[Text], sampled: Sequence[Sampled], head_starts: dict[Any, HeadStart], is_training: bool
    ) -> None:
        self.sampled = sampled
        self.is_training = is_training
        self.head_starts = head_starts
        """By reward."""
        self.prompts = [_own_copy(prompt) for prompt in prompts]
        self.completions = [_own_copy(each.completion) for each in sampled]
        self.failed = [False] * len(sampled)
        self.unjudged = [False] * len(sampled)
        self.needs_groups = False
        """Whether a reward compared completions within their groups."""
        self._texts = _texts(self.prompts, self.completions)
        # Held here too, since a wrapper may replace the lists' items, and a freed object's id is used again.
        self._given = (tuple(self.prompts), tuple(self.completions))
        self._row_by_id = {id(each): row for side in self._given for row, each in enumerate(side)}

    @contextmanager
    def opened(self) -> Iterator[None]:
        outer, Rollout.current = Rollout.current, self
        try:
            yield
        finally:
            Rollout.current = outer

    def origins(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[Origin]:
        """Where a reward's rows come from. A wrapper may have left some out, reordered them or changed them."""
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

    def report(self, origin: Origin, outcome: Outcome) -> None:
        for row in origin:
            if outcome.failure:
                self.failed[row] = True
            elif outcome.reward is None:
                self.unjudged[row] = True


class _OwnText(str):
    """Equal strings may be one object, but no two of these are."""


def _own_copy(text: Text) -> Text:
    """An object whose identity tells its row, and which a wrapper may edit without harm to the original."""
    return _OwnText(text) if isinstance(text, str) else copy.deepcopy(text)


def _texts(prompts: Sequence[Text], completions: Sequence[Text]) -> list[tuple[str, str]]:
    return [(_last_text(p), _last_text(c)) for p, c in zip(prompts, completions, strict=True)]


def _last_text(text: Any) -> str:
    """The same for messages and for the text that a wrapper took out of them."""
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        return str(text[-1].get("content"))
    return str(text)
