"""Saving a trained model as whole weights, which the engines, vLLM and mergekit all load."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from prometheus_reward.engines import hub
from prometheus_train.recipes.saved_model import SavedModel

_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "*config.json", "tokenizer*", "chat_template*", "*.py")


def save(trainer: Any, folder: Path) -> None:
    """With LoRA, the adapter goes to `adapter/` and the merged weights to `folder`. Every rank must call it."""
    if isinstance(trainer.accelerator.unwrap_model(trainer.model), PeftModel):
        adapter = str(folder / "adapter")
        save_unmerged(trainer, Path(adapter))
        if trainer.args.should_save:
            with _without_zero(trainer.args):
                merge_adapter(adapter, folder, SavedModel.of(adapter, trainer.args).trust_remote_code)
    else:
        save_unmerged(trainer, folder)
    trainer.accelerator.wait_for_everyone()


def save_unmerged(trainer: Any, folder: Path, push: bool = True) -> None:
    """The model, or with LoRA the adapter alone. Every rank must call it. `push` heeds the recipe's `push_to_hub`."""
    if trainer.is_deepspeed_enabled:  # By default ZeRO-3 saves only its shards.
        trainer.deepspeed.zero_gather_16bit_weights_on_model_save = lambda: True
    trainer.save_model(str(folder), _internal_call=not push)


def merge_adapter(adapter: str, folder: Path, trust_remote_code: bool = False) -> None:
    """Into the revision of its base that the adapter names. In float32: 16 bits would round a small update away."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32", trust_remote_code=trust_remote_code)
    if hub.model_file(adapter, "tokenizer_config.json"):
        source, revision = adapter, None
    else:
        source, revision = model.active_peft_config.base_model_name_or_path, model.active_peft_config.revision
    model.merge_and_unload().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    tokenizer.save_pretrained(folder)


def copy(source: Path, folder: Path) -> None:
    """The model and its tokenizer, without checkpoints and other work."""
    for path in {path for pattern in _MODEL_FILES for path in source.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)


@contextmanager
def _without_zero(args: Any) -> Iterator[None]:
    """Under ZeRO-3, a rank that loads a model alone would wait for the others to take their shards."""
    unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if args.deepspeed_plugin:
            args.deepspeed_plugin.set_deepspeed_weakref()
