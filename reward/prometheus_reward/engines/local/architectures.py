"""Which models the packed runner supports. Each architecture named here has a test against its own forward pass."""

from typing import Any

_DENSE = {
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "olmo",
    "olmo2",
    "olmo3",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
}
_WITH_EXPERTS = {"mixtral", "qwen3_moe"}
# Other kinds of rotary embedding depend on the longest sequence in the batch.
_FIXED_ROTARY = {"default", "linear", "llama3", "yarn"}


def can_pack(config: Any) -> bool:
    """Return whether packing sequences into one row gives exactly the model's own results."""
    if config.model_type not in _DENSE | _WITH_EXPERTS or getattr(config, "use_bidirectional_attention", False):
        return False
    return _rotary_kinds(config) <= _FIXED_ROTARY


def has_experts(config: Any) -> bool:
    return config.model_type in _WITH_EXPERTS


def caps_attention_scores(config: Any) -> bool:
    return config.model_type == "gemma2" and config.attn_logit_softcapping is not None


def _rotary_kinds(config: Any) -> set[str]:
    rotary = config.rope_parameters
    if "rope_type" in rotary:
        return {rotary["rope_type"]}
    return {rotary[layer_type]["rope_type"] for layer_type in config.layer_types}
