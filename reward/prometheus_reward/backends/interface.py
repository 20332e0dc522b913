"""What a new kind of judge must implement: a `Backend`, which hands out `Reader`s.

Everything above this seam works on text and probabilities, and knows nothing of engines, tokenizers or tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from prometheus_reward.backends.settings import Settings
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, Format, Renderer
from prometheus_reward.rows import Task
from prometheus_reward.runtime import Cache, Store


@dataclass(frozen=True)
class Reading:
    distributions: tuple[tuple[float, ...], ...]
    """The distribution over the labels after each critique that could be read."""
    critiques: list[str]
    label_mass: float
    """The mean probability that the judge put on all labels together, before they were normalized."""

    @property
    def probs(self) -> tuple[float, ...]:
        """The mean distribution."""
        return tuple(sum(column) / len(self.distributions) for column in zip(*self.distributions, strict=True))


class Reader(Protocol):
    """Asks the judge one kind of question, such as for a grade in one layout. Calls may overlap."""

    format: Format

    async def read(self, cases: Sequence[Case]) -> list[Reading | Failure]:
        """Return the distribution over the format's labels for each case, or why there is none.

        The label follows `format.cue`, such as "Grade: ", which isn't part of the rendered messages. A reader either
        writes the cue for the judge, or finds it in the reply. A label whose probability isn't known counts as 0.

        A case that is too long is blamed on the "row" or the "completion", and a server's error on the "judge". If the
        judge answers without a verdict, blame the "completion" and give the `label_mass`. If it stays unreachable,
        raise `JudgeUnavailable`.
        """

    async def likelihoods(self, text: str, cases: Sequence[Case], before: str = "") -> list[list[float] | Failure]:
        """Return the log-probability of each of `text`'s first tokens, if the judge replied `before + text` to a case.

        They only help to tell honest sentences from appeals. A judge that has none returns an empty list for each case.
        """

    def too_long(self, cases: Sequence[Case]) -> list[Failure | None]:
        """Return what `read` would say of each case that is too long, without asking the judge."""

    def task_failure(self, task: Task, answer_tokens: int) -> Failure | None:
        """Return why a completion of that many tokens can't fit in `max_length` with this task, if that is known."""


class Backend(Protocol):
    """A judge model that is loaded or reachable, with the seed that it samples by and the cache that it fills."""

    model: str
    """The model's name, for messages and reports."""
    context: int
    """The model's context length, which `Settings.max_length` may not exceed."""
    concurrency: int
    """How many batches the model can work on at once. It is 1 for a model in this process."""
    cache: Cache

    def reader(self, renderer: Renderer, settings: Settings) -> Reader:
        """Return a reader of the renderer's prompts. The settings give the number of critiques and the lengths.

        Checklists and appeals ask for readers with `feedbacks=0`, whose judge gives its label without a critique.
        """

    def stored_settings(self) -> dict[str, Any]:
        """Return the settings in the model's `judge.json`, if it has one."""

    def default_settings(self, layout_if_unknown: str | None) -> Settings:
        """Return what the model judges with when the user sets nothing."""

    async def with_stores(self, job: Store | None, shared: Store | None) -> "Backend":
        """Return the same model, keeping its judgments in a job's own store and in the one that jobs share."""

    def cold(self, seed: int) -> "Backend":
        """Return the same model with another seed and no earlier work to reuse, for timing it."""

    def share_with_other_clients(self) -> None:
        """Take note that other processes judge completions of the same prompts. It is only a hint for speed."""
