"""How DeepSpeed or FSDP will shard the policy, and in which dtype to load it, known before the trainer exists."""

import os
from typing import Any

from accelerate.utils import parse_flag_from_env


def default_dtype(args: Any, peft_config: Any) -> str:
    """Return float32 unless the model is frozen: in bfloat16, a step of 1e-6 leaves most weights unchanged."""
    if args.bf16 and args.device.type == "cuda" and _freezes_whole_model(peft_config):
        return "bfloat16"  # Autocast rounds them to this anyway, and PEFT keeps the adapter in float32.
    return "float32"


def loading_dtype(args: Any, wanted: Any) -> Any:
    """Return the dtype to load a model in, which is `wanted` unless DeepSpeed or FSDP is going to cast it."""
    if dtype := _deepspeed_dtype(args):
        return dtype
    # In mixed precision, FSDP 2 casts trained weights up to float32 itself, and computes with all in bfloat16.
    if wanted == "float32" and _uses_fsdp_2(args) and args.bf16:
        return "auto"  # The stored dtype rounds nothing.
    return wanted


def zero_stage(args: Any) -> int:
    return args.deepspeed_plugin.get_value("zero_optimization.stage", 0) if args.deepspeed_plugin else 0


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def fsdp_broadcasts_weights(args: Any) -> bool:
    """Return whether FSDP 2 takes all weights from rank 0, as it does with `cpu_ram_efficient_loading`."""
    in_environment = parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING")
    return _uses_fsdp_2(args) and bool(_fsdp_keys(args).get("cpu_ram_efficient_loading", in_environment))


def _freezes_whole_model(peft_config: Any) -> bool:
    if peft_config is None:
        return False
    trains_biases = getattr(peft_config, "bias", "none") != "none"
    trains_layers = any(getattr(peft_config, key, None) for key in ("modules_to_save", "trainable_token_indices"))
    return not trains_biases and not trains_layers


def _deepspeed_dtype(args: Any) -> str | None:
    """Return the dtype that DeepSpeed casts a model to, however it was loaded, or None if it doesn't cast."""
    if args.deepspeed_plugin:
        for section, dtype in (("bf16", "bfloat16"), ("fp16", "float16")):
            enabled = args.deepspeed_plugin.get_value(f"{section}.enabled")
            if enabled is True or (enabled == "auto" and getattr(args, section)):
                return dtype
    return None


def _uses_fsdp_2(args: Any) -> bool:
    return uses_fsdp(args) and str(_fsdp_keys(args).get("fsdp_version", os.environ.get("FSDP_VERSION"))) == "2"


def _fsdp_keys(args: Any) -> dict[str, Any]:
    """Return the FSDP settings in the recipe. An accelerate config sets environment variables instead."""
    return args.fsdp_plugin_args or {}
