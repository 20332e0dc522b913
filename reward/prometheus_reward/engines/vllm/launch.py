"""The `vllm serve` command and environment that suit a judge."""

import ipaddress
import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_reward.engines import Source, hub
from prometheus_reward.engines.vllm.server import WEIGHTS_PREFIX
from prometheus_reward.errors import InputError
from prometheus_reward.runtime import key_of

Flags = dict[str, list[str]]
"""Each flag of a command line, with its values."""

_PLUGIN = Path(__file__).parent / "plugin"
# vLLM flags that would undo what we guarantee, with what to use instead.
_RESERVED = {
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
_RAY_DEFAULTS = {
    # Fail if no cluster is running. Ray would start one of its own, on this machine alone.
    "RAY_ADDRESS": "auto",
    # Each other machine gets as many replicas as it holds. vLLM would give each exactly as many as this one.
    "VLLM_RAY_DP_PACK_STRATEGY": "fill",
}


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    variables: dict[str, str]
    """The variables to add to the environment. The API key is not among them."""


@dataclass(frozen=True)
class Serving:
    model: str
    default_length: int
    """The judge's default `max_length`. It sets the context length, unless `max_length` is given."""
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
        has_key = bool(key_to_listen_on(self.host, environment))
        extra_flags = _parse_flags(self.extra)
        _refuse_reserved(extra_flags)

        argv = self._command(extra_flags, self._count_gpus(environment))
        variables = {}
        if self.gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = self.gpus
        if self.ray:
            variables |= {name: environment.get(name, value) for name, value in _RAY_DEFAULTS.items()}
        if environment.get("VLLM_TARGET_DEVICE") == "cpu":
            # vLLM's CPU build crashes when it prefills a seeded request in chunks.
            argv += ["--no-enable-chunked-prefill"]
            if "--block-size" not in extra_flags:
                # Only whole blocks of a prefix are reused, and this build's default is 128 tokens.
                argv += ["--block-size", "32"]
        if has_key:
            argv += ["--middleware", "prometheus_reward_guard.RequireKey"]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PLUGIN), environment.get("PYTHONPATH")]))
        return Launch([*argv, *self.extra], variables)

    def _command(self, extra_flags: Flags, gpus: int) -> list[str]:
        is_folder = Path(self.model).is_dir()
        # An absolute path, so that a client in another folder finds the tokenizer.
        model = str(Path(self.model).resolve()) if is_folder else self.model
        revision = next(iter(extra_flags.get("--revision", [])), None)
        config = _read_config(model, revision)
        weights = hub.fingerprint(model, revision)
        tensor_parallel = self._gpus_per_replica(config, gpus)
        replicas, local_replicas = self._replicas(tensor_parallel, gpus)

        argv = [self.vllm, "serve", model, "--host", self.host, "--port", str(self.port)]
        argv += ["--served-model-name", model, self._fingerprint(weights, extra_flags)]
        argv += ["--max-model-len", str(self._context(config))]
        argv += ["--enable-prefix-caching", "--generation-config", "vllm", "--disable-uvicorn-access-log"]
        if revision is None and not is_folder:
            # A hub model's weights are known by their commit. Serve that one, even if the branch moves on meanwhile.
            argv += ["--revision", weights]
        if tensor_parallel > 1:
            argv += ["--tensor-parallel-size", str(tensor_parallel)]
        if replicas > 1:
            argv += ["--data-parallel-size", str(replicas)]
        if self.ray:
            argv += ["--data-parallel-backend", "ray"]
            if "--data-parallel-size-local" not in extra_flags:
                # Without it, vLLM tries to place all replicas on this machine.
                argv += ["--data-parallel-size-local", str(local_replicas)]
        if self.fp8:
            argv += ["--quantization", "fp8"]
        return argv

    def _fingerprint(self, weights: str, extra_flags: Flags) -> str:
        """Return a name for all that can change the results. It keys users' caches, so don't change its inputs."""
        relevant = sorted((flag, values) for flag, values in extra_flags.items() if not flag.startswith(_HARMLESS))
        return WEIGHTS_PREFIX + key_of([weights, self.fp8, relevant]).hex()

    def _context(self, config: Mapping[str, int]) -> int:
        if self.max_length:
            return self.max_length
        return min(self.default_length, config.get("max_position_embeddings", self.default_length))

    def _count_gpus(self, environment: Mapping[str, str]) -> int:
        """Count the GPUs that this machine gives the judge. Without Ray, 0 lets vLLM use its default, the first."""
        if self.gpus is None:
            return _count_visible_gpus(environment) if self.ray else 0
        gpus = self.gpus.split(",")
        if len(set(gpus)) < len(gpus) or not all(gpu.isdecimal() or gpu.startswith(("GPU-", "MIG-")) for gpu in gpus):
            raise InputError(f"--gpus takes distinct GPU numbers with commas between, such as 0,1, not {self.gpus!r}.")
        return len(gpus)

    def _gpus_per_replica(self, config: Mapping[str, object], gpus: int) -> int:
        if self.tensor_parallel:
            return self.tensor_parallel
        # Prometheus 2 8x7B has 87 GiB of 16-bit weights, more than an 80 GB GPU holds.
        needs_two = "num_local_experts" in config and not self.fp8
        may_have_two = self.ray or gpus > 1
        return 2 if needs_two and may_have_two else 1

    def _replicas(self, tensor_parallel: int, gpus: int) -> tuple[int, int]:
        """Return the number of replicas in all, and on this machine."""
        fitting, spare_gpus = divmod(gpus, tensor_parallel)
        if self.ray:
            if self.replicas is None:
                raise InputError("--ray needs --replicas, the number of replicas on all machines together.")
            return self.replicas, min(self.replicas, fitting)
        if spare_gpus:
            raise InputError(f"{gpus} GPUs don't divide into replicas of {tensor_parallel}. Set --tensor-parallel.")
        replicas = self.replicas or max(1, fitting)
        return replicas, replicas


def key_to_listen_on(host: str, environment: Mapping[str, str]) -> str:
    """Return the API key that a server on `host` must require. Raise if there is none, unless `host` is loopback."""
    key = environment.get(Source.key_variable, "").strip()
    if not key and not _is_loopback(host):
        raise InputError(f"Other machines can reach {host}, so it needs a key. Set {Source.key_variable}.")
    return key


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    """Count the GPUs without torch, which this environment may lack."""
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(gpu not in ("", "-1") for gpu in visible.split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _read_config(model: str, revision: str | None) -> Any:
    file = hub.model_file(model, "config.json", revision)
    if file is None:
        raise InputError(f"{model} has no config.json. Serve a whole model, not an adapter.")
    return json.loads(file.read_bytes())


def _parse_flags(words: Sequence[str]) -> Flags:
    flags: Flags = {}
    flag = None
    for word in words:
        is_negative_number = word[1:2].isdigit()
        if word.startswith("-") and not is_negative_number:
            name, _, value = word.partition("=")
            flag = name.replace("_", "-")
            flags[flag] = [value] if value else []
        elif flag is None:
            raise InputError(f"Unexpected argument {word!r}. Name the model with --judge.")
        else:
            flags[flag].append(word)
    return flags


def _refuse_reserved(flags: Flags) -> None:
    for flag in flags:
        for reserved, advice in _RESERVED.items():
            # vLLM also takes abbreviations, such as --hos. Those of one letter are ambiguous.
            if reserved.startswith(flag) and len(flag) > len("--h"):
                raise InputError(f"{reserved} can't be passed on to vLLM: {advice}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
