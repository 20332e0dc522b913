"""The policy under vLLM. TRL starts or finds one vLLM for the whole run, and sends it each round's weights."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch
from trl import DPOConfig
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer.utils import create_model_from_path

from prometheus_reward import InputError, Judge
from prometheus_reward.backends import source_of
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Engine, Request, Sample, Sampling, Source, hub
from prometheus_reward.engines.local import reading_weights
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import Ranks, loop
from prometheus_train.recipes.dpo.dpo_arguments import VLLMArguments
from prometheus_train.recipes.dpo.memory import free_memory
from prometheus_train.recipes.saved_model import SavedModel

_LOCAL_HOSTS = ("localhost", "0.0.0.0", "[::1]")
_SEQUENCES_AT_ONCE = 256


class VLLMPolicy:
    def __init__(self, keys: VLLMArguments, args: DPOConfig) -> None:
        self._keys, self._args = keys, args
        self._is_colocated = keys.vllm_mode == "colocate"
        self._sleeps = self._is_colocated and keys.vllm_enable_sleep_mode and args.device.type != "cpu"
        self._generation: Any = None
        # vLLM runs beside the loop that talks to the judge, always in one thread: its GPU and stream are per thread.
        self._thread = ThreadPoolExecutor(1, initializer=_use_device, initargs=(args.device,))

    def load(self, policy: SavedModel) -> None:
        """Give vLLM these weights. Every rank must call it, and none returns before vLLM has them."""
        self._on_all_ranks(self._read, policy)
        self._on_all_ranks(self._send)

    def engine(self, policy: SavedModel) -> Engine:
        """Return an engine that samples `policy`, which must be the one that was loaded last."""
        if self._is_colocated:
            return ColocatedEngine(self._generation.llm, policy, self._thread)
        source = Source(None, (self._keys.server_url,), _folder_of(policy), key_variable=POLICY_KEY_VARIABLE)
        return loop.run(source.connect())

    def sleep(self) -> None:
        """Leave the GPU to the trainer, until the next `load`."""
        self._thread.submit(self._generation.sleep).result()

    def _read(self, policy: SavedModel) -> None:
        free_memory()
        device = self._args.device
        with reading_weights(policy.name):
            model = create_model_from_path(
                policy.name,
                revision=policy.revision,
                trust_remote_code=policy.trust_remote_code,
                dtype="float32" if device.type == "cpu" else "bfloat16",
                device_map={"": device},
            )
        if self._generation is None:
            model.name_or_path = _folder_of(policy)  # TRL would start vLLM on a hub model's latest revision.
            self._generation = self._start(model, policy)
        self._generation.model = model

    def _send(self) -> None:
        self._generation.sync_weights()
        self._generation.model = None
        free_memory()
        if self._sleeps:
            self._generation.llm.wake_up(tags=["kv_cache"])  # TRL has woken only the weights.

    def _start(self, model: Any, policy: SavedModel) -> VLLMGeneration:
        keys = self._keys
        try:
            return VLLMGeneration(
                model,
                _unsharded_accelerator(self._args),
                policy.tokenizer().pretrained,
                mode=keys.vllm_mode,
                server_base_url=keys.server_url,
                server_timeout=keys.vllm_server_timeout,
                group_port=keys.vllm_group_port,
                gpu_memory_utilization=keys.vllm_gpu_memory_utilization,
                max_model_length=keys.vllm_max_model_length,
                max_num_seqs=_SEQUENCES_AT_ONCE,
                enable_sleep_mode=self._sleeps,
                model_impl=keys.vllm_model_impl,
                trust_remote_code=policy.trust_remote_code,
            )
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Can't sample with vLLM: {error}") from error

    def _on_all_ranks(self, step: Callable[..., None], *arguments: Any) -> None:
        Ranks().gather_from(lambda: self._thread.submit(step, *arguments).result())


class ColocatedEngine:
    """Samples from this rank's vLLM. TRL's `generate` has one seed for all prompts, and drops why a sample ended."""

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
        """Do nothing, since there is only one replica."""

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


def check_vllm_can_sample(keys: VLLMArguments, start: SavedModel, judge: Judge) -> None:
    if hub.model_file(start.name, "adapter_config.json", start.revision):
        raise InputError(f"{start.name} is an adapter, and `use_vllm` needs whole weights. Merge it into its base.")
    if keys.vllm_mode == "server" and _address(keys.server_url) in map(_address, source_of(judge).urls):
        raise InputError(
            f"{keys.server_url} is the judge's server, whose weights the policy's would replace. "
            "Start another vLLM for the policy, and name its port in `vllm_server_port`."
        )


def _address(url: str) -> str:
    [address] = Source(None, (url,)).urls
    for name in _LOCAL_HOSTS:
        address = address.replace(f"//{name}:", "//127.0.0.1:")
    return address


def _folder_of(policy: SavedModel) -> str:
    return str(hub.snapshot_folder(policy.name, policy.revision))


def _use_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)


def _unsharded_accelerator(args: DPOConfig) -> Any:
    """Return a stand-in for an `Accelerator`. With the trainer's, TRL would gather shards of a model that is whole."""
    return SimpleNamespace(
        state=SimpleNamespace(deepspeed_plugin=None),
        device=args.device,
        num_processes=args.world_size,
        process_index=args.process_index,
        local_process_index=args.local_process_index,
        is_main_process=args.process_index == 0,
        wait_for_everyone=lambda: None,  # `_on_all_ranks` waits instead, and passes on a rank's error.
    )


def _sample_of(output: Any) -> Sample:
    tokens = list(output.token_ids)
    if output.finish_reason == "stop":
        return Sample(tokens[:-1], finished=True)  # vLLM includes the stop token.
    return Sample(tokens, finished=False)
