"""The least memory that a model's weights take, from its config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from prometheus_reward.engines import hub

_FEWEST_QUANTIZED_BITS = 2
_NOT_FOR_THE_CONFIG = ("attn_implementation", "dtype", "quantization_config", "trust_remote_code")


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    bytes: int


def model_size(name: str, **options: Any) -> ModelSize:
    """A lower bound for `from_pretrained(name, **options)`. It is 0 for a model that transformers doesn't know."""
    for_config = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_CONFIG}
    try:
        config = AutoConfig.from_pretrained(hub.base_of(name) or name, trust_remote_code=False, **for_config)
        text_config = config.get_text_config()
        with torch.device("meta"):  # Not `from_config`, which under ZeRO-3 makes real weights.
            skeleton = MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)](text_config)
    except (OSError, ValueError, KeyError, ImportError):  # Loading it either works or says what is wrong.
        return ModelSize(0, 0)
    parameters = skeleton.num_parameters()
    if options.get("quantization_config") or getattr(config, "quantization_config", None):
        return ModelSize(parameters, parameters * _FEWEST_QUANTIZED_BITS // 8)
    is_float32 = options.get("dtype") in ("float32", torch.float32)
    return ModelSize(parameters, parameters * (4 if is_float32 else 2))
