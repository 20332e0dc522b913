"""Which layout a model was trained on, as far as its name and its files tell.

A Prometheus has the config and the tokenizer of the model that it was trained from. So files can rule it out, but only
its makers' hub name proves it.
"""

import json
import re
from pathlib import Path
from typing import Any

from prometheus_reward.engines import Tokenizer, hub

_FROM_ITS_MAKERS = re.compile(r"(prometheus-eval|kaist-ai)/prometheus-.+|unbabel/m-prometheus-.+")
_BASE_MODEL_MAKERS = ("meta-llama/", "mistralai/", "qwen/")
# The vocabulary size of Llama 2 and the first Mistral models, without and with an added padding token.
_SENTENCEPIECE_SIZES = (32000, 32001)
# Hidden and intermediate sizes: Llama 2 7B and 13B, and Qwen2.5 3B, 7B and 14B.
_PROMETHEUS_1_WIDTHS = [(4096, 11008), (5120, 13824)]
_M_PROMETHEUS_WIDTHS = [(2048, 11008), (3584, 18944), (5120, 13824)]


def possible_layouts(model: str, tokenizer: Tokenizer | None = None) -> list[str]:
    """Return one layout if the model is known, and a Prometheus's followed by "plain" if it could be either.

    `model` is a hub name or a folder. With `tokenizer`, it may be a folder on a server.
    """
    hub_name = model.lower() if _is_hub_name(model) else ""
    if hub_name.startswith(_BASE_MODEL_MAKERS):
        return ["plain"]
    layout_by_name = "prometheus-1" if re.search(r"prometheus-\d+b-v1\.0", hub_name) else "published"
    if _FROM_ITS_MAKERS.fullmatch(hub_name):
        return [layout_by_name]
    layout = _by_files(model, tokenizer) or (layout_by_name if "prometheus" in hub_name else None)
    return [layout, "plain"] if layout else ["plain"]


def _is_hub_name(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) is not None and not Path(model).is_dir()


def _by_files(model: str, tokenizer: Tokenizer | None) -> str | None:
    """Return the layout of the Prometheus whose config or vocabulary this model has, or None if there is none."""
    if path := _own_config(model, tokenizer):
        with hub.loading(model):
            layout = _by_config(json.loads(path.read_bytes()))
    elif tokenizer is not None:
        layout = _by_vocabulary(tokenizer.vocabulary())
    else:
        return "published"

    # Other descendants of Llama 2, such as Vicuna, have chat formats of their own.
    template = None if tokenizer is None else tokenizer.all_chat_templates()
    if layout == "prometheus-1" and template and "[INST]" not in str(template):
        return None
    return layout


def _own_config(model: str, tokenizer: Tokenizer | None) -> Path | None:
    if tokenizer is None or tokenizer.source == model or Path(model).is_dir():
        return hub.model_file(model, "config.json")
    # A tokenizer's folder stands in for the served model's. One from the hub may belong to another size of the model.
    if Path(tokenizer.source).is_dir():
        return hub.model_file(tokenizer.source, "config.json")
    return None


def _by_config(config: dict[str, Any]) -> str | None:
    architecture = config.get("model_type")
    widths = (config.get("hidden_size"), config.get("intermediate_size"))
    has_sentencepiece = config.get("vocab_size") in _SENTENCEPIECE_SIZES
    if architecture == "llama" and has_sentencepiece and widths in _PROMETHEUS_1_WIDTHS:
        return "prometheus-1"
    if architecture in ("mistral", "mixtral") and has_sentencepiece:
        return "published"
    return "published" if architecture == "qwen2" and widths in _M_PROMETHEUS_WIDTHS else None


def _by_vocabulary(ids: dict[str, int]) -> str | None:
    if len(ids) in _SENTENCEPIECE_SIZES:
        is_llama_2 = ids.get("▁[") == 518  # Mistral's is 733.
        return "prometheus-1" if is_llama_2 else "published"
    # Qwen3 has the same ids, and adds tokens for reasoning.
    is_qwen_2 = ids.get("<|im_start|>") == 151644 and "<think>" not in ids
    return "published" if is_qwen_2 else None
