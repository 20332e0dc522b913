"""How a run splits the policy between its ranks, and in which dtype it loads, read before its trainer exists."""

import os
from typing import Any

from accelerate.utils import parse_flag_from_env


def default_dtype(args: Any, peft_config: Any) -> str:
    """Trained weights stay in float32: in bfloat16, a step of 1e-6 leaves most of them as they were."""
    if args.bf16 and args.device.type == "cuda" and _freezes_whole_model(peft_config):
        return "bfloat16"  # Autocast rounds them to this anyway, and PEFT keeps the adapter in float32.
    return "float32"


def loading_dtype(args: Any, wanted: Any) -> Any:
    """`wanted`, unless DeepSpeed or FSDP is going to cast the model."""
    if dtype := deepspeed_dtype(args):
        return dtype
    if wanted == "float32" and fsdp_keeps_float32(args):
        return "auto"  # As stored, so nothing is rounded.
    return wanted


def _freezes_whole_model(peft_config: Any) -> bool:
    if peft_config is None:
        return False
    trains_biases = getattr(peft_config, "bias", "none") != "none"
    trains_layers = any(getattr(peft_config, key, None) for key in ("modules_to_save", "trainable_token_indices"))
    return not trains_biases and not trains_layers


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
