"""Saving a trained model as whole weights, which the engines, vLLM and mergekit all load."""

import shutil
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoTokenizer

_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "*config.json", "tokenizer*", "chat_template*")


def save(trainer: Any, folder: Path) -> None:
    """With LoRA, the adapter goes to `adapter/` and the merged weights to `folder`. Every rank must call it."""
    is_adapter = isinstance(trainer.accelerator.unwrap_model(trainer.model), PeftModel)
    trainer.save_model(str(folder / "adapter" if is_adapter else folder))
    if is_adapter and trainer.args.should_save:
        merge_adapter(folder / "adapter", folder, trainer.args.model_init_kwargs["dtype"])
    trainer.accelerator.wait_for_everyone()


def merge_adapter(adapter: Path, folder: Path, dtype: Any = "auto") -> None:
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype)
    base = model.peft_config["default"].base_model_name_or_path
    model.merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(adapter if (adapter / "tokenizer_config.json").exists() else base).save_pretrained(
        folder
    )


def copy(source: Path, folder: Path) -> None:
    for path in {path for pattern in _MODEL_FILES for path in source.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)
