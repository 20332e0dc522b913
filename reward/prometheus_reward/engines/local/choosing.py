"""Choosing the next tokens. Every sample has its own random stream, so that its neighbours in a batch don't matter."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prometheus_reward.engines import Sampling
from prometheus_reward.engines.local.transfer import to_device

_REJECTED = -1


class Chooser:
    """Chooses the samples' tokens, and remembers them for the repetition penalty."""

    def __init__(
        self, texts: list[list[int]], streams: list[np.random.Generator], sampling: Sampling, device: torch.device
    ) -> None:
        """`texts` has each sample's prompt and what it has written."""
        self._streams, self._sampling = streams, sampling
        distinct = [np.unique(text) for text in texts]
        width = max(map(len, distinct))
        # Padded by repeating a row's own tokens, since a token that is listed twice is still penalized once.
        self._seen = to_device([np.resize(tokens, width) for tokens in distinct], device)

    def choose(self, live: list[int], logits: Tensor) -> list[int | None]:
        """A token for each live sample, or None where its logits overflowed. It overwrites `logits`."""
        logits = logits.float()
        overflowed = ~logits.amax(-1).isfinite()
        logits.nan_to_num_(nan=0, posinf=0)  # So that drawing works on every row.
        samples = to_device(live, logits.device)
        if (penalty := self._sampling.repetition_penalty) != 1:
            seen = self._seen[samples]
            repeats = logits.gather(1, seen)
            logits.scatter_(1, seen, torch.where(repeats > 0, repeats / penalty, repeats * penalty))
        tokens = draw(logits, [self._streams[sample] for sample in live], self._sampling)
        lost = overflowed.tolist()
        newest = self._seen[:, 0].index_copy(0, samples, to_device(tokens, logits.device))
        self._seen = torch.column_stack([self._seen, newest])
        return [None if is_lost else token for token, is_lost in zip(tokens, lost, strict=True)]


def draw(logits: Tensor, streams: Sequence[np.random.Generator], sampling: Sampling) -> list[int]:
    """A token for each row. Drawing again when one falls outside the top-p set spares sorting the vocabulary."""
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
