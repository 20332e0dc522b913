"""Saving a trained model as whole weights, and loading the very same model outside its trainer."""

import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from prometheus_reward import InputError
from prometheus_reward.engines import Tokenizer, hub
from prometheus_reward.engines.local import LocalEngine, load_weights
from prometheus_train.internals import save_model

_OPTIONS_THAT_PICK_FILES = ("subfolder", "variant", "gguf_file")
_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "*config.json", "tokenizer*", "chat_template*", "*.py")


@dataclass(frozen=True)
class SavedModel:
    name: str
    """A folder or a hub name."""
    revision: str | None
    trust_remote_code: bool

    @staticmethod
    def of(name: str | Path, args: Any) -> "SavedModel":
        """Return the starting model or a saved one, with the loading options that `model_options` put in `args`."""
        loading = args.model_init_kwargs
        revision = None if Path(name).is_dir() else loading["revision"]
        trusted = loading.get("trust_remote_code", getattr(args, "trust_remote_code", False))
        return SavedModel(str(name), revision, trusted)

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return Tokenizer(self.name, chat_template, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def within_context(self, length: int) -> int:
        """Return `length`, or the model's context length if that is less."""
        with hub.loading(self.name):
            config = AutoConfig.from_pretrained(self.name, **self._options).get_text_config()
        return min(length, getattr(config, "max_position_embeddings", length))

    def engine(self, device: torch.device | str, dtype: str | None) -> LocalEngine:
        on_own_gpu = torch.device(device).type == "cuda"  # With no GPU named, a model too big for one is spread.
        model = load_weights(self.name, None if on_own_gpu else str(device), dtype, **self._options)
        tokenizer = self.tokenizer()
        # Stored samples are keyed by the weights behind the engine's name, so the name must pin the revision.
        name = str(hub.snapshot_folder(self.name, self.revision)) if self.revision else self.name
        return LocalEngine(name, model, tokenizer)

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def check_loading_options(args: Any) -> None:
    """Refuse options that would be lost when a recipe loads the model again, to sample it or to merge an adapter."""
    for option in _OPTIONS_THAT_PICK_FILES:
        if args.model_init_kwargs.get(option):
            raise InputError(
                f"`{option}` in `model_init_kwargs` would hold in training alone. "
                "Save that model in a folder of its own, and name the folder in `model_name_or_path`."
            )


@contextmanager
def building_trainer(model: str) -> Iterator[None]:
    """Turn an error in building a trainer into one message, which tells a model that won't load from other causes."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        calls = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if "from_pretrained" in calls:
            raise hub.cannot_load(model, error) from error
        raise InputError(f"Can't set up training: {error}") from error


def save(trainer: Any, folder: Path) -> None:
    """Save whole weights in `folder`. With LoRA, keep the adapter in `adapter/` too. Every rank must call it."""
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
    """Save the model, or only its LoRA adapter. `push=False` overrides `push_to_hub`. Every rank must call it."""
    if trainer.is_deepspeed_enabled:  # By default ZeRO-3 saves only its shards.
        trainer.deepspeed.zero_gather_16bit_weights_on_model_save = lambda: True
    save_model(trainer, str(folder), push)


def merge_adapter(adapter: str, folder: Path, trust_remote_code: bool = False) -> None:
    """Merge an adapter into the base revision that it names, in float32: 16 bits would round a small update away."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32", trust_remote_code=trust_remote_code)
    if hub.model_file(adapter, "tokenizer_config.json"):
        source, revision = adapter, None
    else:
        source, revision = model.active_peft_config.base_model_name_or_path, model.active_peft_config.revision
    model.merge_and_unload().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    tokenizer.save_pretrained(folder)


def copy(source: Path, folder: Path) -> None:
    """Copy a model and its tokenizer, without checkpoints and other files of the run."""
    for path in {path for pattern in _MODEL_FILES for path in source.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)


@contextmanager
def _without_zero(args: Any) -> Iterator[None]:
    """Turn off ZeRO-3's sharded loading, under which a rank that loads a model alone would wait for the others."""
    unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if args.deepspeed_plugin:
            args.deepspeed_plugin.set_deepspeed_weakref()
