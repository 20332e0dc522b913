"""The runner for any architecture: the model's own forward pass, one sequence at a time."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from prometheus_reward.engines.local.decoding import Stem, Steps


class PlainRunner:
    capacity = 8192
    resumes = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        for prompt in prompts:
            yield self._forward(prompt, use_cache=False).logits[:, -1]

    def steps(self, stems: Sequence[Stem]) -> Steps:
        prefills = [(self._forward(stem.prompt, use_cache=True), len(stem.written)) for stem in stems]
        outputs = dict(enumerate(copy.deepcopy(prefill) for prefill, samples in prefills for _ in range(samples)))
        while True:
            going = yield torch.cat([output.logits[:, -1] for output in outputs.values()])
            outputs = {
                index: self._forward([token], use_cache=True, **_cache_of(outputs[index]))
                for index, token in going.items()
            }

    def _forward(self, tokens: list[int], **options: Any) -> Any:
        return self._model(torch.tensor([tokens], device=self._model.device), logits_to_keep=1, **options)


def _cache_of(output: Any) -> dict[str, Cache]:
    """A model takes its cache under the name that it returns it by, which differs among models and releases."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
