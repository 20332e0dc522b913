"""The dtype that a model loads in for training: 16 bits wherever 32 would change no update."""

from typing import Any

from prometheus_train.safeguards import sharding


def default_dtype(args: Any, peft_config: Any) -> str:
    """Trained weights stay in float32: in bfloat16, a step of 1e-6 leaves most of them as they were."""
    if args.bf16 and args.device.type == "cuda" and _freezes_whole_model(peft_config):
        return "bfloat16"  # Autocast rounds them to this anyway, and PEFT keeps the adapter in float32.
    return "float32"


def loading_dtype(args: Any, wanted: Any) -> Any:
    """`wanted`, unless DeepSpeed or FSDP is going to cast the model."""
    if dtype := sharding.deepspeed_dtype(args):
        return dtype
    if wanted == "float32" and sharding.fsdp_keeps_float32(args):
        return "auto"  # As stored, so nothing is rounded.
    return wanted


def _freezes_whole_model(peft_config: Any) -> bool:
    if peft_config is None:
        return False
    trains_biases = getattr(peft_config, "bias", "none") != "none"
    trains_layers = any(getattr(peft_config, key, None) for key in ("modules_to_save", "trainable_token_indices"))
    return not trains_biases and not trains_layers
