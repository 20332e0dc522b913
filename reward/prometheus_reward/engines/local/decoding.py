"""Sampling in which every sample has its own random stream, so that its neighbours in a batch don't matter."""

from collections.abc import Generator, Iterator, Sequence, Set
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from prometheus_reward.engines import Request, Sample, Sampling

Steps = Generator[Tensor, dict[int, int], None]


class Runner(Protocol):
    """Runs a model's forward passes."""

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
    broken: set[int] = set()
    steps = runner.steps(prompts, n, sampling.max_tokens)
    logits, live = next(steps), list(range(len(streams)))
    seen = torch.zeros_like(logits, dtype=torch.bool)
    for i, prompt in enumerate(prompts):
        seen[i * n : (i + 1) * n, prompt] = True

    for remaining in reversed(range(sampling.max_tokens)):
        logits = logits.float()
        overflowed = ~logits.amax(-1).isfinite()
        logits = logits.masked_fill(overflowed[:, None], 0)
        if (penalty := sampling.repetition_penalty) != 1:
            logits = torch.where(seen[live], torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        tokens = draw(logits, [streams[index] for index in live], sampling)
        seen[live, tokens] = True
        next_tokens = {}
        for index, token, is_broken in zip(live, tokens, overflowed.tolist(), strict=True):
            if is_broken:
                broken.add(index // n)
            elif token in ends and not sampling.ignore_eos:
                finished.add(index)
            else:
                written[index].append(token)
                next_tokens[index] = token
        if not next_tokens or not remaining:
            break
        logits, live = steps.send(next_tokens), list(next_tokens)
    steps.close()
    samples = [Sample(tokens, index in finished) for index, tokens in enumerate(written)]
    return [None if i in broken else samples[i * n : (i + 1) * n] for i in range(len(requests))]


def draw(logits: Tensor, streams: Sequence[np.random.Generator], sampling: Sampling) -> list[int]:
    """A token for each row. Drawing again when one falls outside the top-p set spares sorting the vocabulary."""
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    probs = (logits / sampling.temperature).softmax(-1)
    cumulative = probs.cumsum(-1)
    tokens = torch.empty(len(probs), dtype=torch.long, device=probs.device)
    rows = torch.arange(len(probs), device=probs.device)
    while len(rows):
        uniform = torch.tensor([[1 - streams[row].random()] for row in rows.tolist()], device=probs.device)
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
        tokens[rows] = drawn[:, 0]
        if sampling.top_p >= 1:
            break
        outside = (probs * (probs > probs.gather(1, drawn))).sum(-1) >= sampling.top_p
        rows, probs, cumulative = rows[outside], probs[outside], cumulative[outside]
    return tokens.tolist()
