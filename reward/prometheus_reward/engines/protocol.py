"""The protocol that every engine implements, and `Source`, which says where a model runs and connects to it."""

import asyncio
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from prometheus_reward.engines.tokenizer import Tokenizer, Tokens
from prometheus_reward.errors import Failure, InputError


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
    """Whether to write on past the end-of-sequence token. Benchmarks use it to fix the length."""


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    finished: bool
    """Whether the model ended the sample before the token limit. The end-of-sequence token is not in `tokens`."""


class Engine(Protocol):
    """A model that samples continuations and reads log-probabilities, on token ids."""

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
        """Return how many of `batch_tokens` to reserve for the samples of one prompt."""

    def identity(self) -> str | None:
        """Return a name for exactly these weights, or None if they can't be told from others."""

    def forget(self) -> None:
        """Stop reusing the prefixes computed so far, so that a timing starts cold."""

    def share_with_other_clients(self) -> None:
        """Choose each prompt's replica as other processes do, since they judge completions of the same prompts."""

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        """Return `sampling.n` continuations of each prompt."""

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        """Return the log-probability of each label as the next token of each prompt."""


@dataclass(frozen=True)
class Source:
    """Where a model runs and how to reach it. It holds no key, so it is safe to log and to pickle."""

    model: str | None
    urls: tuple[str, ...] = ()
    tokenizer: str | None = None
    chat_template: str | None = None
    device: str | None = None
    dtype: str | None = None
    timeout: float = 300
    deadline: float = 600
    key_variable: str = "PROMETHEUS_REWARD_API_KEY"

    def __post_init__(self) -> None:
        object.__setattr__(self, "urls", tuple(dict.fromkeys(map(_base_url, self.urls))))
        if self.timeout <= 0 or self.deadline < 0:
            raise InputError("`timeout` must be positive, and `deadline` not negative.")

    async def connect(self) -> Engine:
        if self.urls:
            from prometheus_reward.engines.vllm import VLLMEngine

            return await VLLMEngine.connect(self)
        if importlib.util.find_spec("torch") is None:
            raise InputError("Running a model in this process needs torch. Install the `local` extra, or pass a url.")
        from prometheus_reward.engines.local import LocalEngine

        return await asyncio.to_thread(LocalEngine.load, self)


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        valid = False
    if "@" in url or "?" in url:
        raise InputError("Keep credentials out of the URL, where they would be logged. Set the key in the environment.")
    if not valid:
        raise InputError(f"{url!r} isn't a server's address. Write it as http://host:8000.")
    return parts.geturl().rstrip("/").removesuffix("/v1")
