"""How a run splits the policy between its ranks, read before its trainer exists."""

import os
from dataclasses import dataclass
from typing import Any

from accelerate.utils import parse_flag_from_env


@dataclass(frozen=True)
class Sharding:
    """The least share of each thing that one card holds. Offloaded, it is 0."""

    weights: float = 1
    optimizer: float = 1
    """Gradients count with it."""


def sharding_of(args: Any) -> Sharding:
    share = 1 / args.world_size
    if deepspeed := args.deepspeed_plugin:
        stage = zero_stage(args)
        weights, optimizer = (share if stage == 3 else 1), (share if stage else 1)
        if deepspeed.get_value("zero_optimization.offload_param.device", "none") != "none":
            weights = 0
        if deepspeed.get_value("zero_optimization.offload_optimizer.device", "none") != "none":
            optimizer = 0
        return Sharding(weights, optimizer)
    if uses_fsdp(args) or args.parallelism_config:
        offloads = parse_flag_from_env("FSDP_OFFLOAD_PARAMS") or _fsdp_keys(args).get("cpu_offload")
        return Sharding(0, 0) if offloads else Sharding(share, share)
    return Sharding()


def zero_stage(args: Any) -> int:
    return args.deepspeed_plugin.get_value("zero_optimization.stage", 0) if args.deepspeed_plugin else 0


def deepspeed_dtype(args: Any) -> str | None:
    """What DeepSpeed casts a model to, however it was loaded."""
    if args.deepspeed_plugin:
        for section, dtype in (("bf16", "bfloat16"), ("fp16", "float16")):
            enabled = args.deepspeed_plugin.get_value(f"{section}.enabled")
            if enabled is True or (enabled == "auto" and getattr(args, section)):
                return dtype
    return None


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def fsdp_keeps_float32(args: Any) -> bool:
    """In mixed precision, FSDP 2 casts trained weights up to float32, and computes with all in bfloat16."""
    return _uses_fsdp_2(args) and args.bf16


def fsdp_broadcasts_weights(args: Any) -> bool:
    """With `cpu_ram_efficient_loading`, FSDP 2 takes all weights from rank 0."""
    in_environment = parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING")
    return _uses_fsdp_2(args) and bool(_fsdp_keys(args).get("cpu_ram_efficient_loading", in_environment))


def _uses_fsdp_2(args: Any) -> bool:
    return uses_fsdp(args) and str(_fsdp_keys(args).get("fsdp_version", os.environ.get("FSDP_VERSION"))) == "2"


def _fsdp_keys(args: Any) -> dict[str, Any]:
    """Those that the recipe itself sets. An accelerate config sets the environment instead."""
    return args.fsdp_plugin_args or {}
