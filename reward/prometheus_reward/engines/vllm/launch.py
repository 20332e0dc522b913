"""The `vllm serve` command and environment that suit a judge."""

import ipaddress
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_reward.engines import Source, hub
from prometheus_reward.engines.vllm.server import WEIGHTS_PREFIX
from prometheus_reward.errors import InputError
from prometheus_reward.judging import Settings, model_defaults
from prometheus_reward.runtime import key_of

_PLUGIN = Path(__file__).parent / "plugin"
# vLLM flags that would undo what we guarantee, with what to use instead. vLLM also takes their abbreviations.
_OURS = {
    "--api-key": f"set {Source.key_variable}, since a command line shows in the process list",
    "--host": "write --host in full",
    "--port": "write --port in full",
    "--model": "use --judge",
    "--served-model-name": "the judge is served under its own name and its fingerprint",
    "--config": "pass its settings as flags, where they can be checked",
    "--uds": "the client connects by TCP",
    "--grpc": "the client speaks HTTP",
}
# Flags that are known to leave the results alone. Any other becomes part of the fingerprint.
_HARMLESS = (
    "--gpu-memory",
    "--max-num-",
    "--data-parallel",
    "-dp",
    "--enforce-eager",
    "--distributed-",
    "--disable-log",
)


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    variables: dict[str, str]
    """To add to the environment. The key is not among them."""


@dataclass(frozen=True)
class Serving:
    model: str
    gpus: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    tensor_parallel: int | None = None
    replicas: int | None = None
    ray: bool = False
    fp8: bool = False
    max_length: int | None = None
    vllm: str = "vllm"
    extra: Sequence[str] = ()

    def launch(self, environment: Mapping[str, str]) -> Launch:
        keyed = bool(environment.get(Source.key_variable, "").strip())
        if not keyed and not _is_loopback(self.host):
            raise InputError(f"Other machines can reach {self.host}, so it needs a key. Set {Source.key_variable}.")
        flags = _by_flag(self.extra)
        for flag in flags:
            if ours := next((ours for ours in _OURS if ours.startswith(flag) and len(flag) > 3), None):
                raise InputError(f"{ours} can't be passed on to vLLM: {_OURS[ours]}.")

        # An absolute path, so that a client in another folder finds the tokenizer.
        model = str(Path(self.model).resolve()) if Path(self.model).is_dir() else self.model
        revision = next(iter(flags.get("--revision", [])), None)
        config_file = hub.model_file(model, "config.json", revision)
        if config_file is None:
            raise InputError(f"{model} has no config.json. Serve a whole model, not an adapter.")
        config = json.loads(config_file.read_bytes())
        weights = hub.fingerprint(model, revision)
        deciding = sorted((flag, values) for flag, values in flags.items() if not flag.startswith(_HARMLESS))
        tensor_parallel, replicas = self._parallelism(config)
        wanted = self.max_length or Settings(**model_defaults(model)).max_length
        context = self.max_length or min(wanted, config.get("max_position_embeddings", wanted))

        argv = [self.vllm, "serve", model, "--host", self.host, "--port", str(self.port)]
        argv += ["--served-model-name", model, WEIGHTS_PREFIX + key_of([weights, self.fp8, deciding]).hex()]
        argv += ["--max-model-len", str(context), "--enable-prefix-caching", "--generation-config", "vllm"]
        argv += ["--disable-uvicorn-access-log"]
        # The commit that was fingerprinted, even if the hub's branch moves on meanwhile.
        argv += ["--revision", weights] * (revision is None and not Path(model).is_dir())
        argv += ["--tensor-parallel-size", str(tensor_parallel)] * (tensor_parallel > 1)
        argv += ["--data-parallel-size", str(replicas)] * (replicas > 1)
        argv += ["--data-parallel-backend", "ray"] * self.ray
        argv += ["--quantization", "fp8"] * self.fp8
        # vLLM's CPU build crashes when it prefills a seeded request in chunks.
        argv += ["--no-enable-chunked-prefill"] * (environment.get("VLLM_TARGET_DEVICE") == "cpu")
        argv += ["--middleware", "prometheus_reward_guard.RequireKey"] * keyed
        variables = {} if self.gpus is None else {"CUDA_VISIBLE_DEVICES": self.gpus}
        if keyed:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PLUGIN), environment.get("PYTHONPATH")]))
        return Launch([*argv, *self.extra], variables)

    def _parallelism(self, config: Mapping[str, object]) -> tuple[int, int]:
        gpus = [] if self.gpus is None else self.gpus.split(",")
        if len(set(gpus)) < len(gpus) or not all(gpu.isdecimal() or gpu.startswith(("GPU-", "MIG-")) for gpu in gpus):
            raise InputError(f"--gpus takes distinct GPU numbers with commas between, such as 0,1, not {self.gpus!r}.")
        # The 8x7B has 87 GiB of 16-bit weights, more than an 80 GB card holds.
        needs_two = "num_local_experts" in config and not self.fp8 and len(gpus) > 1
        tensor_parallel = self.tensor_parallel or (2 if needs_two else 1)
        if len(gpus) % tensor_parallel:
            raise InputError(
                f"{len(gpus)} GPUs don't divide into replicas of {tensor_parallel}. Set --tensor-parallel."
            )
        if self.ray and self.replicas is None:
            raise InputError("--ray needs --replicas, the number of replicas on all machines together.")
        return tensor_parallel, self.replicas or max(1, len(gpus) // tensor_parallel)


def _by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            flag, _, value = word.partition("=")
            values = flags[flag.replace("_", "-")] = [value] if value else []
        elif values is None:
            raise InputError(f"Unexpected argument {word!r}. Name the model with --judge.")
        else:
            values.append(word)
    return flags


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
