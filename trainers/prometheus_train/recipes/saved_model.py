"""Loading a recipe's model outside its trainer, as the very model that the trainer loads."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from prometheus_reward import InputError
from prometheus_reward.engines import Tokenizer, hub
from prometheus_reward.engines.local import LocalEngine, load_weights

_OPTIONS_THAT_PICK_FILES = ("subfolder", "variant", "gguf_file")


@dataclass(frozen=True)
class SavedModel:
    name: str
    """A folder or a hub name."""
    revision: str | None
    trust_remote_code: bool

    @staticmethod
    def of(name: str | Path, args: Any) -> "SavedModel":
        """The recipe's starting model, or one that the run has saved. `args` has been through `model_options`."""
        loading = args.model_init_kwargs
        revision = None if Path(name).is_dir() else loading["revision"]
        trusted = loading.get("trust_remote_code", getattr(args, "trust_remote_code", False))
        return SavedModel(str(name), revision, trusted)

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return Tokenizer(self.name, chat_template, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def within_context(self, length: int) -> int:
        """`length`, or the model's context length if that is less."""
        with hub.loading(self.name):
            config = AutoConfig.from_pretrained(self.name, **self._options).get_text_config()
        return min(length, getattr(config, "max_position_embeddings", length))

    def engine(self, device: torch.device | str, dtype: str | None) -> LocalEngine:
        on_own_card = torch.device(device).type == "cuda"  # Left unnamed, so that a model too big for it is spread.
        model = load_weights(self.name, None if on_own_card else str(device), dtype, **self._options)
        tokenizer = self.tokenizer()
        # An engine finds its stored samples by the weights that its name stands for.
        name = str(hub.snapshot_folder(self.name, self.revision)) if self.revision else self.name
        return LocalEngine(name, model, tokenizer)

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def check_loading_options(args: Any) -> None:
    """For recipes that load the model again, to sample it or to merge an adapter into it."""
    for option in _OPTIONS_THAT_PICK_FILES:
        if args.model_init_kwargs.get(option):
            raise InputError(
                f"`{option}` in `model_init_kwargs` would hold in training alone. "
                "Save that model in a folder of its own, and name the folder in `model_name_or_path`."
            )


@contextmanager
def building_trainer(model: str) -> Iterator[None]:
    """A trainer loads its model among many other steps. Each failure becomes one message with its own cause."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        calls = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if "from_pretrained" in calls:
            raise hub.cannot_load(model, error) from error
        raise InputError(f"Can't set up training: {error}") from error
