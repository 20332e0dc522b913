"""The in-process engine, on transformers."""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM

from prometheus_reward import hub
from prometheus_reward.batching import by_budget
from prometheus_reward.engines import Request, Sample, Sampling, Source
from prometheus_reward.engines.decoding import Runner, decode
from prometheus_reward.engines.packed import PackedRunner, can_pack
from prometheus_reward.engines.plain import PlainRunner
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.tokenizer import Tokenizer

T = TypeVar("T")
_DTYPES = ("float32", "bfloat16", "float16")


class LocalEngine:
    concurrency = 1

    def __init__(self, name: str, model: Any, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer, self._dtype = name, tokenizer, model.dtype
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", 2**20)
        self.runner: Runner = PackedRunner(model) if can_pack(model.config) else PlainRunner(model)
        self._identity: str | None = None
        self.batch_tokens = self.runner.capacity
        ends = model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.pretrained.eos_token_id} - {None}
        # One thread, so that a cancelled call has left the runner before the next one enters.
        self._thread = ThreadPoolExecutor(1)

    @staticmethod
    def load(source: Source) -> "LocalEngine":
        assert source.model is not None
        if source.dtype not in (None, *_DTYPES):
            raise InputError(f"`dtype` must be one of {', '.join(_DTYPES)}, not {source.dtype!r}.")
        tokenizer = Tokenizer(source.tokenizer or source.model, source.chat_template)
        own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        try:
            device = torch.empty(0, device=source.device or (own_gpu if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"Can't use the device {source.device!r}: {error}") from error
        dtype = source.dtype or ("float32" if device.type == "cpu" else "auto")
        with hub.loading(source.model):
            model = AutoModelForCausalLM.from_pretrained(source.model, dtype=dtype, device_map={"": device})
        return LocalEngine(source.model, model.eval(), tokenizer)

    def identity(self) -> str:
        self._identity = self._identity or f"{hub.fingerprint(self.model)} {self._dtype}"
        return self._identity

    def forget(self) -> None:
        if isinstance(self.runner, PackedRunner):
            self.runner.forget()

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        def work() -> list[list[float]]:
            batches = self.runner.next_logits([request.tokens.tolist() for request in requests])
            # Copied to the host only at the end, so that a GPU never waits for the next batch.
            log_probs = [logits.float().log_softmax(-1)[:, list(labels)] for logits in batches]
            return torch.cat(log_probs).tolist() if log_probs else []

        return [_NOT_A_NUMBER if any(map(math.isnan, row)) else row for row in await self._run(work)]

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        def cost(request: Request) -> int:
            return len(request.tokens) + sampling.n * sampling.max_tokens

        samples: list[list[Sample] | Failure] = []
        for wave in by_budget(requests, cost, self.runner.capacity):
            decoded = await self._run(decode, self.runner, wave, sampling, self._ends)
            samples += [_NOT_A_NUMBER if each is None else each for each in decoded]
        return samples

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, torch.inference_mode()(work), *arguments)


_NOT_A_NUMBER = Failure("not a number: the model's output overflowed; use dtype bfloat16 or float32")
