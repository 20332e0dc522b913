"""The keys that the recipes share, and reading them from `--config` and the command line as TRL does."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import AutoConfig
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from prometheus_reward import InputError, Judge
from prometheus_reward.engines import hub
from prometheus_reward.judging import JudgeOptions
from prometheus_reward.tables import Columns, open_table
from prometheus_train.setting import setting

# Seconds. Ranks that each judge a share of a whole dataset may finish hours apart.
RANKS_APART = 86400


def _recipe_key(option: str) -> str:
    """Most of the judge's options get a prefix, since TRL has keys of the same names."""
    return {"model": "judge", "feedbacks": "feedbacks", "layout": "layout"}.get(option, f"judge_{option}")


# The seed is the run's own, and a run keeps its work in its folder and not in a shared cache.
_RECIPE_OPTIONS = [option for option in fields(JudgeOptions) if option.name not in ("seed", "cache")]
_OptionKeys: Any = make_dataclass(
    "_OptionKeys",
    [
        (_recipe_key(option.name), option.metadata["flag_type"], setting(option.default, option.metadata["help"]))
        for option in _RECIPE_OPTIONS
    ],
)


@dataclass
class JudgeArguments(_OptionKeys):
    """A key for each of the judge's options, and the rubric."""

    rubric: str | None = setting(None, "A built-in name, a file or text. By default each row's own, else helpfulness.")

    def build(self, seed: int) -> Judge:
        return Judge(seed=seed, **{option.name: getattr(self, _recipe_key(option.name)) for option in _RECIPE_OPTIONS})


@dataclass
class DataArguments:
    dataset_name: str = field(metadata={"help": "A file, a saved dataset or a hub dataset."})
    dataset_config: str | None = setting(None, "The hub dataset's subset.")
    dataset_train_split: str | None = setting(None, "The split, where there are several.")
    column: list[str] | None = setting(None, "Other column names, as prompt=question.")
    heldout_dataset_name: str | None = setting(None, "Rows that are not trained on, to measure the result with.")
    heldout_split: str | None = setting(None, "Their split.")

    def columns(self, *forms: Sequence[str]) -> Columns:
        return Columns.mapped(forms, self.column or [])

    def rows(self, *forms: Sequence[str], heldout: bool = False) -> list[dict[str, Any]]:
        """Every row, with the wanted columns under our names. A run doesn't start on a broken file."""
        source = self.heldout_dataset_name if heldout else self.dataset_name
        if source is None:
            return []
        split = self.heldout_split if heldout else self.dataset_train_split
        subset = self.dataset_config if source == self.dataset_name else None
        table, rows = open_table(source, self.columns(*forms), split, subset), []
        for row in table.rows:
            missing = next((f"it has no {name}" for name in table.form if row.values.get(name) is None), None)
            if row.error or missing:
                raise InputError(f"{source}, {row.position}: {row.error or missing}. Mend or remove that row.")
            rows.append(row.given | row.values)
        return rows


def as_dataset(rows: list[dict[str, Any]]) -> Dataset:
    names = {name: None for row in rows for name in row}
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")


def model_options(model: ModelConfig, args: Any) -> dict[str, Any]:
    """What a TRL trainer needs to load the model as `ModelConfig` says."""
    if model.model_name_or_path is None:
        raise InputError("Name the model to train in `model_name_or_path`.")
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    return {
        "model": model.model_name_or_path,
        "args": args,
        "peft_config": get_peft_config(model),
        "quantization_config": get_quantization_config(model),
    }


def within_context(length: int, model: str) -> int:
    with hub.loading(model):
        return min(
            length, getattr(AutoConfig.from_pretrained(model).get_text_config(), "max_position_embeddings", length)
        )


class _Parser(TrlParser):
    def set_defaults_with_config(self, **config: Any) -> list[str]:
        """One value where a list is expected is a list of one, not of its characters."""
        lists = {action.dest for action in self._actions if action.nargs == argparse.ONE_OR_MORE}
        config |= {key: [config[key]] for key in lists & config.keys() if isinstance(config[key], str)}
        return super().set_defaults_with_config(**config)


def parse(command: str, classes: Sequence[type], argv: Sequence[str], **defaults: Any) -> Any:
    parser = _Parser(tuple(classes), prog=f"prometheus-train {command} [--config FILE]", allow_abbrev=False)
    if not torch.accelerator.is_available():
        defaults = {"use_cpu": True, "bf16": False} | defaults
    parser.set_defaults_with_config(**defaults)
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if words[-1:] == ["--config"]:
        raise InputError("--config needs a YAML file.")
    try:
        return parser.parse_args_and_config(words)
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise InputError(str(error)) from error
