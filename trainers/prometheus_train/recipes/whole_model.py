"""Saving a trained model as whole weights, which the engines, vLLM and mergekit all load."""

import shutil
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoTokenizer

from prometheus_reward.engines import hub

_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "*config.json", "tokenizer*", "chat_template*")


def save(trainer: Any, folder: Path) -> None:
    """With LoRA, the adapter goes to `adapter/` and the merged weights to `folder`. Every rank must call it."""
    if isinstance(trainer.accelerator.unwrap_model(trainer.model), PeftModel):
        adapter = str(folder / "adapter")
        trainer.save_model(adapter)
        if trainer.args.should_save:
            merge_adapter(adapter, folder)
    else:
        trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()


def merge_adapter(adapter: str, folder: Path) -> None:
    """In float32: 16 bits would round much of a small update away."""
    AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32").merge_and_unload().save_pretrained(folder)
    has_tokenizer = hub.model_file(adapter, "tokenizer_config.json")
    AutoTokenizer.from_pretrained(adapter if has_tokenizer else hub.base_of(adapter)).save_pretrained(folder)


def copy(source: Path, folder: Path) -> None:
    """The model and its tokenizer, without checkpoints and other work."""
    for path in {path for pattern in _MODEL_FILES for path in source.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)
