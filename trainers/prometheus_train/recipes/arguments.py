"""The keys that the recipes share, and reading them from `--config` and the command line as TRL does."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import TrainingArguments
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from prometheus_reward import Checklist, InputError, Judge, Rubric
from prometheus_reward.backends import JudgeOptions, default_settings
from prometheus_reward.judging import with_layout_assumed
from prometheus_reward.rows import (
    AS_READ,
    COLUMN_HELP,
    NEGATIVE_POINTS_HELP,
    ColumnMap,
    RubricChoice,
    task_cells,
    task_of_row,
)
from prometheus_reward.tables import Columns, Row, open_table
from prometheus_train.internals import keys_that_take_lists
from prometheus_train.online import will_evaluate
from prometheus_train.placement import check_room_to_train
from prometheus_train.recipes import run_folder
from prometheus_train.recipes.saved_model import SavedModel
from prometheus_train.setting import setting
from prometheus_train.sharding import default_dtype

logger = logging.getLogger(__name__)

Rows = list[dict[str, Any]]
RowCheck = Callable[[Mapping[str, Any]], str | None]
"""A function that returns what is wrong with a row's values, or None."""

# A `ddp_timeout`, in seconds, for ranks that each judge a share of a whole dataset and may finish hours apart.
RANKS_APART = 86400


def recipe_key(option: str) -> str:
    """Return the recipe's key for an option of the judge. Most get a prefix, since TRL has keys of the same names."""
    if option in ("feedbacks", "layout", "discount_appeals", "reasoning_opened"):
        return option
    return "judge" if option == "model" else f"judge_{option}"


# The seed is the run's own, and a run keeps its work in its folder and not in a shared cache.
JUDGE_OPTIONS = [option for option in fields(JudgeOptions) if option.name not in ("seed", "cache")]
_OptionKeys: Any = make_dataclass(
    "_OptionKeys",
    [
        (recipe_key(option.name), option.metadata["flag_type"], setting(option.default, option.metadata["help"]))
        for option in JUDGE_OPTIONS
    ],
)


@dataclass
class JudgeArguments(_OptionKeys):
    """The keys that set up the judge: one for each of its options, and those that choose the rubric."""

    rubric: str | None = setting(
        None, "A name, text, or a rubric or checklist file. Default: each row's own, else helpfulness."
    )
    rubrics: str | None = setting(
        None, 'Several with weights, as {"own": 7, "harmlessness": 3}, where own is each row\'s.'
    )
    negative_points: str | None = setting(None, NEGATIVE_POINTS_HELP)

    @property
    def rubric_choice(self) -> RubricChoice:
        return RubricChoice(self.rubric, self.rubrics, self.negative_points)

    def build(self, seed: int, folder: Path) -> Judge:
        """Return the judge for the run in `folder`, with the defaults of the release that began that run."""
        judge = Judge(seed=seed, **{each.name: getattr(self, recipe_key(each.name)) for each in JUDGE_OPTIONS})
        if run_folder.began_by(folder, "0.2.0"):
            judge = with_layout_assumed(judge)
        return _with_defaults_of_0_1(judge) if run_folder.began_by(folder, "0.1.0") else judge


@dataclass(frozen=True)
class RecipeData:
    rows: Rows
    """The user's columns, plus the columns that the recipe needs, under our names and in our formats."""
    as_given: Rows
    """The same rows with no cell converted. A run folder hashes these, to stay valid if our formats change."""

    def select(self, indexes: Sequence[int]) -> "RecipeData":
        return RecipeData([self.rows[i] for i in indexes], [self.as_given[i] for i in indexes])


@dataclass
class DataArguments:
    dataset_name: str = field(metadata={"help": "A file, a saved dataset or a hub dataset."})
    dataset_config: str | None = setting(None, "The hub dataset's subset.")
    dataset_train_split: str | None = setting(None, "The split, where there are several.")
    column: list[str] | None = setting(None, COLUMN_HELP)
    heldout_dataset_name: str | None = setting(None, "Rows that are not trained on, to measure the result with.")
    heldout_split: str | None = setting(None, "The split of the held-out dataset.")

    def load(
        self, choice: RubricChoice, *forms: Sequence[str], heldout: bool = False, check: RowCheck | None = None
    ) -> RecipeData:
        """Read the rows, and raise at the first bad one. Each of `forms` is a set of columns that is enough."""
        if heldout:
            source, split = self.heldout_dataset_name, self.heldout_split
        else:
            source, split = self.dataset_name, self.dataset_train_split
        if source is None:
            return RecipeData([], [])
        subset = self.dataset_config if source == self.dataset_name else None
        columns = Columns(forms, ColumnMap.of(self.column, choice), are_pairs_judged=False)
        table = open_table(source, columns, split, subset)
        rubric = choice.load()
        data = RecipeData([], [])
        for row in table.rows:
            if problem := _problem_with(row, table.form, check):
                raise InputError(f"{source}, {row.position}: {problem}. Fix or remove that row.")
            if "chosen" not in table.form:
                task_of_row(row.values, rubric)  # This raises at the start if a checklist needs a setting.
            data.rows.append(_for_trainers(row))
            cells = columns.with_nested_cells(row.given)
            found = columns.find(cells)
            data.as_given.append(row.given | {ours: cells[found[ours]] for ours in columns.wanted if ours in found})
        for sentence in [*table.reading, f"Rubric: {table.rubric_in_words:.200}"]:
            logger.info("%s: %s", source, sentence)
        return data


def parse(command: str, classes: Sequence[type], argv: Sequence[str], **defaults: Any) -> Any:
    """Return an instance of each of `classes`. Flags override the `--config` file, and that overrides `defaults`."""
    parser = _Parser(tuple(classes), prog=f"prometheus-train {command} [--config FILE]", allow_abbrev=False)
    if not torch.accelerator.is_available():
        defaults = {"use_cpu": True, "bf16": False} | defaults
    if ModelConfig in classes:
        defaults = {"dtype": None} | defaults  # TRL's default, float32, would look like the user's choice.
    parser.set_defaults_with_config(**defaults)
    words = [_as_installed(word) if word.startswith("--") else word for word in _with_config_as_two_words(argv)]
    if words and words[-1] == "--config":
        raise InputError("--config needs a YAML file.")
    try:
        parsed = parser.parse_args_and_config(words)
    except (ValueError, OSError, yaml.YAMLError) as error:
        # TRL adds advice on an argument of its parser, which no recipe can set.
        raise InputError(str(error).partition(" Please remove them")[0]) from error
    if ModelConfig in classes:
        args = next(each for each in parsed if isinstance(each, TrainingArguments))
        _choose_dtype(parsed[classes.index(ModelConfig)], args)
    return parsed


def model_options(model: ModelConfig, args: Any) -> dict[str, Any]:
    """Return a TRL trainer's arguments for loading the model that `model` describes, and set `args.model_init_kwargs`.

    It raises if the GPUs can't hold the run, which a trainer would find only after hours of sampling and judging. Every
    rank must call it.
    """
    if model.model_name_or_path is None:
        raise InputError("Name the model to train in `model_name_or_path`.")
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    peft_config = get_peft_config(model)
    if peft_config:  # The adapter names its base's revision, and is merged into that.
        peft_config.revision = SavedModel.of(model.model_name_or_path, args).revision
    options = {
        "model": model.model_name_or_path,
        "args": args,
        "peft_config": peft_config,
        "quantization_config": get_quantization_config(model),
    }
    check_room_to_train(options)
    return options


def check_something_to_evaluate(args: Any, has_heldout_rows: bool, keys: str = "`heldout_dataset_name`") -> None:
    if will_evaluate(args) and not has_heldout_rows:
        raise InputError(f"`eval_strategy` and `eval_on_start` need rows to evaluate on. Name them in {keys}.")


def as_dataset(rows: Rows) -> Dataset:
    """Return a dataset with the columns of all rows. `Dataset.from_list` would keep only those of the first."""
    columns = dict.fromkeys(column for row in rows for column in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns}, on_mixed_types="use_json")


def _with_defaults_of_0_1(judge: Judge) -> Judge:
    """Keep the reward that a run began with: release 0.1.0 had no plain layout and discounted no appeals."""
    if judge.discount_appeals is None:
        logger.warning("This run began without the discount on appeals. To add it, set `discount_appeals: true`.")
        judge = replace(judge, discount_appeals=False)
    if judge.layout is None and (judge.url or judge.model):
        defaults = judge.settings if judge.url else default_settings(str(judge.model), layout_if_unknown="plain")
        if defaults.layout == "plain":
            judge = replace(judge, layout="published")
    return judge


def _for_trainers(row: Row) -> dict[str, Any]:
    """Return the user's columns updated with ours, as plain data in which `task_of_row` finds the same task."""
    loaded = isinstance(row.values.get("rubric"), Rubric | Checklist)
    merged = row.given | {name: cell for name, cell in row.values.items() if not (loaded and name == "rubric")}
    cells = task_cells(row.values)
    if task_cells(merged) == cells:
        return merged
    if loaded:  # Loading the rubric has settled the signs of its points.
        cells["rubric"] = asdict(cells["rubric"]) | {"negative_points": "faults"}
    return merged | {AS_READ: json.dumps(cells, default=str)}


def _problem_with(row: Row, needed_columns: Sequence[str], check: RowCheck | None) -> str | None:
    if row.error:
        return row.error
    for column in needed_columns:
        if row.values.get(column) is None:
            return f"it has no {column}"
    return check(row.values) if check else None


class _Parser(TrlParser):
    def set_defaults_with_config(self, **config: Any) -> list[str]:
        """Read a string where a list is expected as a list of that one string, not of its characters."""
        config = {_as_installed(key): value for key, value in config.items()}
        for key in keys_that_take_lists(self):
            if isinstance(config.get(key), str):
                config[key] = [config[key]]
        return super().set_defaults_with_config(**config)


def _choose_dtype(model: ModelConfig, args: Any) -> None:
    """Set the model's dtype, unless the recipe names one. A resumed run keeps the dtype that it began with."""
    if model.dtype is None:
        recorded = run_folder.recorded_recipe(Path(args.output_dir))
        model.dtype = recorded.get("dtype", default_dtype(args, get_peft_config(model)))


def _as_installed(key: str) -> str:
    """Return a key as the installed transformers names it. The versions that vLLM allows have an older name for one."""
    if hasattr(TrainingArguments, "activation_checkpointing"):
        return key
    return re.sub(r"^(-*)activation([-_]checkpointing)", r"\1gradient\2", key)


def _with_config_as_two_words(argv: Sequence[str]) -> list[str]:
    """Split `--config=FILE`, since TRL finds only `--config FILE`."""
    words = []
    for word in argv:
        if word.startswith("--config="):
            words += word.split("=", 1)
        else:
            words.append(word)
    return words
