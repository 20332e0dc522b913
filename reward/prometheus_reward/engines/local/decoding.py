"""Sampling in rounds, and choosing each token.

A round takes the prompts whose next tokens fit in memory, and the others wait. So no sample reserves memory for the
whole token limit, which few reach, and waiting prompts take the place of those that end.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from prometheus_reward.engines import Request, Sample, Sampling
from prometheus_reward.engines.local.attention import to_device
from prometheus_reward.runtime import in_batches

Steps = Generator[Tensor, dict[int, int], None]
ROUND_TOKENS = 256  # The most that a sample writes in one round. Most critiques need only one.
_MAX_SAMPLES = 512  # The most samples in one round, since each needs several copies of a row of logits.
_REJECTED = -1  # Stands for a drawn token that is outside the top-p set.


@dataclass(frozen=True)
class PromptGroup:
    """A prompt and its live samples, at the start of a round."""

    prompt: list[int]
    written: list[list[int]]
    """The tokens that each sample has written. All have written equally many."""
    max_new_tokens: int
    """The most tokens that each sample may add in this round."""

    @property
    def num_written(self) -> int:
        return len(self.written[0])

    @property
    def max_slots(self) -> int:
        return len(self.prompt) + len(self.written) * (self.num_written + self.max_new_tokens)


class Runner(Protocol):
    """Runs a model's forward passes."""

    resumes: bool
    """Whether it keeps what it has computed for a later round. If not, a round lasts until its samples have ended."""

    @property
    def capacity(self) -> int:
        """How many tokens one call should have, counting prompts and samples together."""

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        """Yield the logits after each prompt, in batches."""

    def steps(self, groups: Sequence[PromptGroup]) -> Steps:
        """Yield the live samples' logits at each step. Send back their next tokens, by index among all samples."""


def round_tokens(runner: Runner, sampling: Sampling) -> int:
    return min(ROUND_TOKENS, sampling.max_tokens) if runner.resumes else sampling.max_tokens


@dataclass
class _Draft:
    """A sample that is being written."""

    prompt: list[int]
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    overflowed: bool = False


class Decoder:
    """Writes the samples of some requests. Call `run_round` until it is `done`."""

    def __init__(self, runner: Runner, requests: Sequence[Request], sampling: Sampling, ends: Set[int]) -> None:
        self._runner, self._sampling = runner, sampling
        self._ends = set() if sampling.ignore_eos else ends
        self._drafts = [_drafts_for(request, sampling.n) for request in requests]
        at_once = max(1, min(runner.capacity // 2 // sampling.max_tokens, _MAX_SAMPLES))
        # Each entry has drafts of one prompt. Sorting the entries by length keeps padding low.
        self._queue = [siblings for drafts in self._drafts for siblings in in_batches(drafts, at_once)]
        self._queue.sort(key=lambda siblings: len(siblings[0].prompt))

    @property
    def done(self) -> bool:
        return not self._queue

    def samples(self) -> Iterator[list[Sample] | None]:
        """Yield each request's samples, or None where the model's output was not a number."""
        for drafts in self._drafts:
            overflowed = any(draft.overflowed for draft in drafts)
            yield None if overflowed else [Sample(draft.tokens, draft.finished) for draft in drafts]

    def run_round(self) -> None:
        groups = list(self._groups_that_fit())
        running, waiting = self._queue[: len(groups)], self._queue[len(groups) :]
        drafts = list(itertools.chain(*running))
        # Every new round has a cost, so refilling waits until half of the samples have ended.
        refill_at = len(drafts) // 2 if waiting and self._runner.resumes else 0
        self._write(groups, drafts, refill_at)
        unfinished = [list(filter(self._is_live, siblings)) for siblings in running]
        self._queue = [siblings for siblings in unfinished if siblings] + waiting

    def _groups_that_fit(self) -> Iterator[PromptGroup]:
        """Yield as many groups from the head of the queue as fit in one round, and at least one."""
        slots, samples = 0, 0
        for index, siblings in enumerate(self._queue):
            tokens_left = self._sampling.max_tokens - len(siblings[0].tokens)
            max_new_tokens = min(round_tokens(self._runner, self._sampling), tokens_left)
            group = PromptGroup(siblings[0].prompt, [draft.tokens.copy() for draft in siblings], max_new_tokens)
            slots += group.max_slots
            samples += len(siblings)
            if index > 0 and (slots > self._runner.capacity or samples > _MAX_SAMPLES):
                return
            yield group

    def _write(self, groups: list[PromptGroup], drafts: list[_Draft], refill_at: int) -> None:
        """Add tokens until the round's limit is reached, or only `refill_at` drafts are unfinished."""
        with closing(self._runner.steps(groups)) as steps:
            logits, live = next(steps), list(range(len(drafts)))
            texts, streams = [draft.prompt + draft.tokens for draft in drafts], [draft.stream for draft in drafts]
            chooser = _TokenChooser(texts, streams, self._sampling, logits.device)
            for steps_left in reversed(range(max(group.max_new_tokens for group in groups))):
                for sample, token in zip(live, chooser.choose(live, logits), strict=True):
                    self._add(drafts[sample], token)
                live = [sample for sample in live if self._is_live(drafts[sample])]
                if not steps_left or len(live) <= refill_at:
                    break
                logits = steps.send({sample: drafts[sample].tokens[-1] for sample in live})

    def _add(self, draft: _Draft, token: int | None) -> None:
        if token is None:
            draft.overflowed = True
        elif token in self._ends:
            draft.finished = True
        else:
            draft.tokens.append(token)

    def _is_live(self, draft: _Draft) -> bool:
        return not (draft.finished or draft.overflowed) and len(draft.tokens) < self._sampling.max_tokens


def _drafts_for(request: Request, n: int) -> list[_Draft]:
    prompt = request.tokens.tolist()
    return [_Draft(prompt, np.random.default_rng([request.seed, i])) for i in range(n)]


class _TokenChooser:
    """Chooses the samples' tokens, and remembers them for the repetition penalty."""

    def __init__(
        self, texts: list[list[int]], streams: list[np.random.Generator], sampling: Sampling, device: torch.device
    ) -> None:
        """`texts` has each sample's prompt and what it has written."""
        self._streams, self._sampling = streams, sampling
        distinct = [np.unique(text) for text in texts]
        width = max(map(len, distinct))
        # Rows are padded by repeating their own tokens, since a token that is listed twice is still penalized once.
        self._seen = to_device([np.resize(tokens, width) for tokens in distinct], device)

    def choose(self, live: list[int], logits: Tensor) -> list[int | None]:
        """Return a token for each live sample, or None where its logits overflowed. This overwrites `logits`."""
        logits = logits.float()
        overflowed = ~logits.amax(-1).isfinite()
        logits.nan_to_num_(nan=0, posinf=0)  # So that drawing works on every row.
        samples = to_device(live, logits.device)
        if (penalty := self._sampling.repetition_penalty) != 1:
            seen = self._seen[samples]
            repeats = logits.gather(1, seen)
            logits.scatter_(1, seen, torch.where(repeats > 0, repeats / penalty, repeats * penalty))
        tokens = draw(logits, [self._streams[sample] for sample in live], self._sampling)
        is_lost = overflowed.tolist()
        newest = self._seen[:, 0].index_copy(0, samples, to_device(tokens, logits.device))
        self._seen = torch.column_stack([self._seen, newest])
        return [None if lost else token for token, lost in zip(tokens, is_lost, strict=True)]


def draw(logits: Tensor, streams: Sequence[np.random.Generator], sampling: Sampling) -> list[int]:
    """Draw a token for each row. Redrawing those outside the top-p set is faster than sorting the vocabulary."""
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    probs = logits.softmax(-1)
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
        # Comparing into floats is several times as fast on a CPU as into booleans.
        is_likelier = torch.gt(probs, probs.gather(1, drawn), out=torch.empty_like(probs))
        likelier = is_likelier.mul_(probs).sum(-1, keepdim=True)
        drawn = drawn.masked_fill(likelier >= top_p, _REJECTED)
    return drawn[:, 0].tolist()
