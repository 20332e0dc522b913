"""An engine that samples from the vLLM in this rank's process."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any

from prometheus_reward.engines import Request, Sample, Sampling, hub
from prometheus_reward.errors import Failure
from prometheus_train.recipes.saved_model import SavedModel

SEQUENCES_AT_ONCE = 256


class ColocatedEngine:
    """It doesn't call `VLLMGeneration.generate`, which has one seed for all prompts and drops why a sample ended."""

    concurrency = 1
    batch_tokens = 2**20  # vLLM queues what doesn't fit. A batch is stored when it ends, so this bounds a crash's cost.

    def __init__(self, llm: Any, policy: SavedModel, thread: Executor) -> None:
        self.model, self.tokenizer = policy.name, policy.tokenizer()
        self.context: int = llm.model_config.max_model_len
        self._llm, self._revision, self._thread = llm, policy.revision, thread

    def room_for(self, sampling: Sampling) -> int:
        return sampling.n * sampling.max_tokens

    def identity(self) -> str:
        return f"{hub.fingerprint(self.model, self._revision)} {self._llm.model_config.dtype}"

    def share_with_other_clients(self) -> None:
        """There is one replica."""

    def forget(self) -> None:
        self._thread.submit(self._llm.reset_prefix_cache).result()

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        return await asyncio.wrap_future(self._thread.submit(self._generate, requests, sampling))

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        raise NotImplementedError("A policy is only sampled.")

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": request.tokens.tolist()} for request in requests]
        settings = [SamplingParams(**asdict(sampling), seed=request.seed, detokenize=False) for request in requests]
        results = self._llm.generate(prompts, settings, use_tqdm=False)
        return [[_sample_of(output) for output in result.outputs] for result in results]


def _sample_of(output: Any) -> Sample:
    tokens = list(output.token_ids)
    if output.finish_reason == "stop":
        return Sample(tokens[:-1], finished=True)  # vLLM includes the stop token.
    return Sample(tokens, finished=False)
