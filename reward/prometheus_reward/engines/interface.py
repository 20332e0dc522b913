"""The two operations that every engine has: sample, and read the log-probabilities of given tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from prometheus_reward.engines.tokenizer import Tokenizer, Tokens
from prometheus_reward.errors import Failure


@dataclass(frozen=True)
class Request:
    tokens: Tokens
    group: int = 0
    """Requests of one group share a long prefix, so they are best served together."""
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    n: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    """For benchmarks, which fix the length."""


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    finished: bool
    """Whether the model ended it. The end-of-sequence token is not in `tokens`."""


class Engine(Protocol):
    model: str
    tokenizer: Tokenizer
    context: int
    """The longest sequence that the engine takes."""
    concurrency: int
    """How many calls should run at once."""

    @property
    def batch_tokens(self) -> int:
        """How many tokens one call should carry."""

    def room_for(self, sampling: Sampling) -> int:
        """How many of those tokens one prompt's samples count for."""

    def identity(self) -> str | None:
        """A name for exactly these weights, or None where they can't be told from others."""

    def forget(self) -> None:
        """Reuse no prefix computed so far, so that a timing starts cold."""

    def share_with_other_clients(self) -> None:
        """Other processes judge samples of the same prompts, so choose a prompt's replica as they do."""

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        """`sampling.n` continuations of each prompt."""

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        """The log-probability of each label as the next token of each prompt."""
