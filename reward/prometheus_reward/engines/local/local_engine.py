"""The in-process engine, and the slow runner that it falls back on for models that can't be packed."""

import asyncio
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from prometheus_reward.engines import Request, Sample, Sampling, Source, Tokenizer, hub
from prometheus_reward.engines.local.architectures import can_pack
from prometheus_reward.engines.local.attention import to_device
from prometheus_reward.engines.local.decoding import Decoder, PromptGroup, Runner, Steps, round_tokens
from prometheus_reward.engines.local.loading import load_model
from prometheus_reward.engines.local.packed import PackedRunner
from prometheus_reward.errors import Failure

_NOT_A_NUMBER = Failure("not a number: the model's output overflowed; use dtype bfloat16 or float32")


class LocalEngine:
    concurrency = 1

    def __init__(self, name: str, model: Any, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer, self._dtype, self._device = name, tokenizer, model.dtype, model.device
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", 2**20)
        self.runner: Runner = PackedRunner(model) if can_pack(model.config) else _PlainRunner(model)
        self._identity: str | None = None
        ends = model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.pretrained.eos_token_id} - {None}
        # With a single thread, a cancelled call has left the runner before the next one enters.
        self._thread = ThreadPoolExecutor(1)

    @staticmethod
    def load(source: Source) -> "LocalEngine":
        assert source.model is not None
        tokenizer = Tokenizer(source.tokenizer or source.model, source.chat_template)
        return LocalEngine(source.model, load_model(source), tokenizer)

    @property
    def batch_tokens(self) -> int:
        return self.runner.capacity

    def room_for(self, sampling: Sampling) -> int:
        return sampling.n * round_tokens(self.runner, sampling)

    def identity(self) -> str:
        self._identity = self._identity or f"{hub.fingerprint(self.model)} {self._dtype}"
        return self._identity

    def forget(self) -> None:
        if isinstance(self.runner, PackedRunner):
            self.runner.forget()

    def share_with_other_clients(self) -> None:
        """Do nothing, since there is only one replica."""

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        def work() -> list[list[float]]:
            batches = self.runner.next_logits([request.tokens.tolist() for request in requests])
            columns = to_device(labels, self._device)
            # The results are copied to the host only at the end, so that a GPU never waits for the next batch.
            log_probs = [logits.float().log_softmax(-1)[:, columns] for logits in batches]
            return torch.cat(log_probs).tolist() if log_probs else []

        return [_NOT_A_NUMBER if any(map(math.isnan, row)) else row for row in await self._run(work)]

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        decoder = Decoder(self.runner, requests, sampling, self._ends)
        while not decoder.done:
            await self._run(decoder.run_round)
        return [_NOT_A_NUMBER if samples is None else samples for samples in decoder.samples()]

    async def _run[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, torch.inference_mode()(work))


class _PlainRunner:
    """A `Runner` for any model. It runs one sequence at a time through the model's own forward pass."""

    capacity = 8192
    resumes = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        for prompt in prompts:
            yield self._forward(prompt, use_cache=False).logits[:, -1]

    def steps(self, groups: Sequence[PromptGroup]) -> Steps:
        prefills = [(self._forward(group.prompt, use_cache=True), len(group.written)) for group in groups]
        outputs = dict(enumerate(copy.deepcopy(prefill) for prefill, samples in prefills for _ in range(samples)))
        while True:
            next_tokens = yield torch.cat([output.logits[:, -1] for output in outputs.values()])
            outputs = {
                index: self._forward([token], use_cache=True, **_cache_of(outputs[index]))
                for index, token in next_tokens.items()
            }

    def _forward(self, tokens: list[int], **options: Any) -> Any:
        return self._model(torch.tensor([tokens], device=self._model.device), logits_to_keep=1, **options)


def _cache_of(output: Any) -> dict[str, Cache]:
    """Return the output's cache as a keyword argument for the next pass. Its name differs among models and releases."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
