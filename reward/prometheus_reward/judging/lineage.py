"""Whether a model is a Prometheus, and which.

A Prometheus has the config and the tokenizer of the model that it was trained from, so files can rule it out but never
prove it. A model that could be one counts as one. A folder's name is no evidence, since anyone can change it.
"""

import json
import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

from prometheus_reward.engines import Tokenizer, hub


class Lineage(Enum):
    PROMETHEUS_1 = auto()
    LATER_PROMETHEUS = auto()
    """Prometheus 2 in either size, or M-Prometheus."""
    NOT_PROMETHEUS = auto()


# They publish the base models, and no Prometheus.
_BASE_MODEL_MAKERS = ("meta-llama/", "mistralai/", "qwen/")
# Llama 2's and the first Mistrals', also with a padding token added.
_SENTENCEPIECE_SIZES = (32000, 32001)
# Hidden and intermediate sizes: Llama 2 7B and 13B, and Qwen2.5 3B, 7B and 14B.
_PROMETHEUS_1_WIDTHS = [(4096, 11008), (5120, 13824)]
_M_PROMETHEUS_WIDTHS = [(2048, 11008), (3584, 18944), (5120, 13824)]


def lineage_of(model: str, tokenizer: Tokenizer | None = None) -> Lineage:
    """`model` is a hub name or a folder. With `tokenizer`, it may be a folder on a server."""
    hub_name = model.lower() if _is_hub_name(model) else ""
    if hub_name.startswith(_BASE_MODEL_MAKERS):
        return Lineage.NOT_PROMETHEUS
    if re.search(r"prometheus-\d+b-v1\.0", hub_name):
        return Lineage.PROMETHEUS_1

    lineage = _by_files(model, tokenizer)
    if lineage is Lineage.NOT_PROMETHEUS and "prometheus" in hub_name:
        return Lineage.LATER_PROMETHEUS
    return lineage


def _is_hub_name(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) is not None and not Path(model).is_dir()


def _by_files(model: str, tokenizer: Tokenizer | None) -> Lineage:
    if path := _own_config(model, tokenizer):
        with hub.loading(model):
            lineage = _by_config(json.loads(path.read_bytes()))
    elif tokenizer is not None:
        lineage = _by_vocabulary(tokenizer.vocabulary())
    else:
        return Lineage.LATER_PROMETHEUS

    # Other descendants of Llama 2, such as Vicuna, have chat formats of their own.
    template = None if tokenizer is None else tokenizer.all_chat_templates()
    if lineage is Lineage.PROMETHEUS_1 and template and "[INST]" not in str(template):
        return Lineage.NOT_PROMETHEUS
    return lineage


def _own_config(model: str, tokenizer: Tokenizer | None) -> Path | None:
    if tokenizer is None or tokenizer.source == model or Path(model).is_dir():
        return hub.model_file(model, "config.json")
    # A folder stands in for the served model's. A tokenizer from the hub may be that of another size of the model.
    if Path(tokenizer.source).is_dir():
        return hub.model_file(tokenizer.source, "config.json")
    return None


def _by_config(config: dict[str, Any]) -> Lineage:
    architecture = config.get("model_type")
    widths = (config.get("hidden_size"), config.get("intermediate_size"))
    has_sentencepiece = config.get("vocab_size") in _SENTENCEPIECE_SIZES
    if architecture == "llama" and has_sentencepiece and widths in _PROMETHEUS_1_WIDTHS:
        return Lineage.PROMETHEUS_1
    if architecture in ("mistral", "mixtral") and has_sentencepiece:
        return Lineage.LATER_PROMETHEUS
    if architecture == "qwen2" and widths in _M_PROMETHEUS_WIDTHS:
        return Lineage.LATER_PROMETHEUS
    return Lineage.NOT_PROMETHEUS


def _by_vocabulary(ids: dict[str, int]) -> Lineage:
    if len(ids) in _SENTENCEPIECE_SIZES:
        is_llama_2 = ids.get("▁[") == 518  # Mistral's is 733.
        return Lineage.PROMETHEUS_1 if is_llama_2 else Lineage.LATER_PROMETHEUS
    # Qwen3 has the same ids, and adds tokens for reasoning.
    is_qwen_2 = ids.get("<|im_start|>") == 151644 and "<think>" not in ids
    return Lineage.LATER_PROMETHEUS if is_qwen_2 else Lineage.NOT_PROMETHEUS
