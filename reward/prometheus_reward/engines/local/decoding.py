"""Sampling in which every sample has its own random stream, so that its neighbours in a batch don't matter."""

from collections.abc import Generator, Iterator, Sequence, Set
from contextlib import closing
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from prometheus_reward.engines import Request, Sample, Sampling
from prometheus_reward.engines.local.transfer import to_device

Steps = Generator[Tensor, dict[int, int], None]
_REJECTED = -1


class Runner(Protocol):
    """Runs a model's forward passes."""

    pads: bool
    """Whether prompts that are decoded together each take the room of the longest."""

    @property
    def capacity(self) -> int:
        """The tokens, prompts and samples together, that one call should have."""

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        """The logits after each prompt, in batches."""

    def steps(self, prompts: Sequence[list[int]], n: int, max_tokens: int) -> Steps:
        """Yields the logits of the live samples, and is sent each one's next token by its index (prompt * n + i)."""


def decode(
    runner: Runner, requests: Sequence[Request], sampling: Sampling, ends: Set[int], first: int
) -> list[list[Sample] | None]:
    """Each request's samples from number `first` on, or None where the model's output was not a number."""
    n = sampling.n
    prompts = [request.tokens.tolist() for request in requests]
    streams = [np.random.default_rng([request.seed, first + i]) for request in requests for i in range(n)]
    written: list[list[int]] = [[] for _ in streams]
    finished: set[int] = set()
    broken_prompts: set[int] = set()

    with closing(runner.steps(prompts, n, sampling.max_tokens)) as steps:
        logits, live = next(steps), list(range(len(streams)))
        chooser = _Chooser(prompts, streams, sampling, logits)
        for length in range(1, sampling.max_tokens + 1):
            next_tokens = {}
            for sample, token in zip(live, chooser.choose(live, logits), strict=True):
                if token is None:
                    broken_prompts.add(sample // n)
                elif token in ends and not sampling.ignore_eos:
                    finished.add(sample)
                else:
                    written[sample].append(token)
                    next_tokens[sample] = token
            if not next_tokens or length == sampling.max_tokens:
                break
            logits, live = steps.send(next_tokens), list(next_tokens)

    samples = [Sample(tokens, sample in finished) for sample, tokens in enumerate(written)]
    return [None if i in broken_prompts else samples[i * n : (i + 1) * n] for i in range(len(requests))]


class _Chooser:
    """Chooses the samples' tokens, and remembers them for the repetition penalty."""

    def __init__(
        self, prompts: list[list[int]], streams: list[np.random.Generator], sampling: Sampling, first_logits: Tensor
    ) -> None:
        self._streams, self._sampling, self._device = streams, sampling, first_logits.device
        in_prompt = np.zeros((len(prompts), first_logits.size(1)), dtype=bool)
        for row, prompt in zip(in_prompt, prompts, strict=True):
            row[prompt] = True
        self._seen = to_device(in_prompt, self._device, bool).repeat_interleave(sampling.n, dim=0)

    def choose(self, live: list[int], logits: Tensor) -> list[int | None]:
        """A token for each live sample, or None where its logits overflowed."""
        samples = to_device(live, self._device)
        logits = logits.float()
        overflowed = ~logits.amax(-1).isfinite()
        logits = logits.masked_fill(overflowed[:, None], 0)
        if (penalty := self._sampling.repetition_penalty) != 1:
            penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(self._seen[samples], penalized, logits)
        tokens = draw(logits, [self._streams[sample] for sample in live], self._sampling)
        lost = overflowed.tolist()
        places = np.ravel_multi_index((live, tokens), self._seen.shape)
        self._seen.view(-1).index_fill_(0, to_device(places, self._device), True)
        return [None if is_lost else token for token, is_lost in zip(tokens, lost, strict=True)]


def draw(logits: Tensor, streams: Sequence[np.random.Generator], sampling: Sampling) -> list[int]:
    """A token for each row. Drawing again when one falls outside the top-p set spares sorting the vocabulary."""
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    probs = (logits / sampling.temperature).softmax(-1)
    cumulative = probs.cumsum(-1)
    tokens = np.array(_draw_once(probs, cumulative, streams, sampling.top_p))
    while rejected := np.flatnonzero(tokens == _REJECTED).tolist():
        rows = to_device(rejected, probs.device)
        tokens[rejected] = _draw_once(probs[rows], cumulative[rows], [streams[i] for i in rejected], sampling.top_p)
    return tokens.tolist()


def _draw_once(probs: Tensor, cumulative: Tensor, streams: Sequence[np.random.Generator], top_p: float) -> list[int]:
    uniform = to_device([[1 - stream.random()] for stream in streams], probs.device, np.float32)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    if top_p < 1:
        likelier = (probs * (probs > probs.gather(1, drawn))).sum(-1, keepdim=True)
        drawn = drawn.masked_fill(likelier >= top_p, _REJECTED)
    return drawn[:, 0].tolist()
