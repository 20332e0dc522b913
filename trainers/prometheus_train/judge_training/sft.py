"""`prometheus-train sft`: fine-tune a model to grade answers, to compare them, or to do both."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from transformers import TrainerCallback
from trl import ModelConfig, SFTConfig, SFTTrainer

from prometheus_reward import InputError, Rubric
from prometheus_reward.backends import PromptEncoder, Settings, encoder_for, write_defaults
from prometheus_reward.engines import Tokenizer, Tokens
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, Kind
from prometheus_reward.runtime import in_batches
from prometheus_reward.tables import Columns, open_table
from prometheus_train.internals import dataset_fingerprint
from prometheus_train.judge_training.feedback_collection import OPTIONAL_COLUMNS, Example, example_of, required_columns
from prometheus_train.placement import Placement
from prometheus_train.recipes import (
    SavedModel,
    check_something_to_evaluate,
    failures,
    model_options,
    parse,
    run_folder,
    saved_model,
)
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)

_NO_RUBRIC = Rubric("Is the response good?")
_NO_LOSS = -100
_ROWS_ENCODED_AT_ONCE = 1024


class _Encoded(NamedTuple):
    input_ids: Tokens
    labels: Tokens


@dataclass
class ExpertArguments:
    feedback_dataset: str | None = setting(None, "Graded rows, in the Feedback Collection's columns.")
    preference_dataset: str | None = setting(
        None, "Pairs, in the Preference Collection's columns. With both datasets, one model learns both."
    )
    dataset_train_split: str | None = setting(None, "The split, for hub datasets that have several.")
    heldout_feedback_dataset: str | None = setting(None, "Graded rows that are not trained on, to measure the loss.")
    heldout_preference_dataset: str | None = setting(None, "Pairs that are not trained on, to measure the loss.")
    heldout_split: str | None = setting(None, "The split of the held-out datasets.")
    max_failure_rate: float = failures.max_failure_rate_key("a dataset's rows")
    layout: str = setting("published", "The prompt to train on: a built-in layout or a layout file.")
    max_feedback_tokens: int = setting(Settings.max_feedback_tokens, "The most tokens in a critique.")
    use_reference: bool = setting(True, "False leaves the reference answers out.")
    use_rubric: bool = setting(True, "False puts one generic question in place of every rubric.")
    use_critique: bool = setting(True, "False trains the verdict alone, for feedbacks=0.")

    def sources(self, heldout: bool) -> dict[Kind, str]:
        named: dict[Kind, str | None]
        if heldout:
            named = {"grading": self.heldout_feedback_dataset, "comparing": self.heldout_preference_dataset}
        else:
            named = {"grading": self.feedback_dataset, "comparing": self.preference_dataset}
        return {kind: source for kind, source in named.items() if source}

    def settings(self, max_length: int) -> Settings:
        feedbacks = Settings.feedbacks if self.use_critique else 0
        return Settings(feedbacks, self.layout, max_length, self.max_feedback_tokens)

    def ablated(self, example: Example) -> Example:
        task = replace(
            example.task,
            rubric=example.task.rubric if self.use_rubric else _NO_RUBRIC,
            reference=example.task.reference if self.use_reference else None,
        )
        return replace(example, task=task, critique=example.critique if self.use_critique else "")


class _ExpertTrainer(Placement, SFTTrainer):
    """TRL's `SFTTrainer`, with its model loaded onto the GPUs that have enough free memory."""


def main(command: str, argv: Sequence[str]) -> None:
    expert, model_args, args = parse(
        command, (ExpertArguments, ModelConfig, SFTConfig), argv, max_length=Settings.max_length
    )
    options = model_options(model_args, args)
    saved_model.check_loading_options(args)
    has_heldout = bool(expert.sources(heldout=True))
    check_something_to_evaluate(args, has_heldout, "`heldout_feedback_dataset` or `heldout_preference_dataset`")
    start = SavedModel.of(options["model"], args)
    settings = expert.settings(start.within_context(args.max_length or Settings.max_length))
    tokenizer = start.tokenizer(args.chat_template_path)
    dataset = encoded(expert, tokenizer, settings)
    heldout = encoded(expert, tokenizer, settings, heldout=True) if has_heldout else None
    folder = Path(args.output_dir)
    if not run_folder.claim(folder, expert, model_args, args, content=dataset_fingerprint(dataset)):
        return

    args.chat_template_path = None  # It is in the tokenizer already.
    with saved_model.building_trainer(start.name):
        trainer = _ExpertTrainer(
            train_dataset=dataset, eval_dataset=heldout, processing_class=tokenizer.pretrained, **options
        )
    trainer.add_callback(DefaultsCallback(settings))
    run_folder.train(trainer)
    saved_model.save(trainer, folder)
    if args.should_save:
        write_defaults(folder, settings)
    if has_heldout:
        logger.info("Held-out loss: %.4f", trainer.evaluate()["eval_loss"])
    run_folder.finish(folder)


def encoded(expert: ExpertArguments, tokenizer: Tokenizer, settings: Settings, heldout: bool = False) -> Dataset:
    """Return rows with the very ids that `Judge` sends, then the critique and the verdict, which alone carry loss."""
    sources = expert.sources(heldout)
    if not sources:
        raise InputError("Name a `feedback_dataset`, a `preference_dataset`, or both.")
    split, purpose = (expert.heldout_split, "evaluate on") if heldout else (expert.dataset_train_split, "train on")
    rows: list[_Encoded] = []
    for kind, source in sources.items():
        outcomes = list(_encode_source(expert, source, split, kind, tokenizer, settings))
        usable = [row for row in outcomes if not isinstance(row, Failure)]
        errors = [row.message for row in outcomes if isinstance(row, Failure)]
        dropped = Counter(error.partition(":")[0] for error in errors)
        causes = ", ".join(f"{count} for {cause}" for cause, count in dropped.most_common()) or "none"
        if not usable:
            raise InputError(f"No row of {source} is left to {purpose}. Dropped: {causes}.")
        logger.info("%s: %d rows to %s. Dropped: %s.", source, len(usable), purpose, causes)
        failures.stop_if_too_many(errors, len(outcomes), f"rows of {source}", expert.max_failure_rate)
        rows += usable
    return Dataset.from_dict({"input_ids": [row.input_ids for row in rows], "labels": [row.labels for row in rows]})


def _encode_source(
    expert: ExpertArguments, source: str, split: str | None, kind: Kind, tokenizer: Tokenizer, settings: Settings
) -> Iterator[_Encoded | Failure]:
    encoder = encoder_for(settings, tokenizer, kind)
    table = open_table(source, Columns([required_columns(kind)], optional=OPTIONAL_COLUMNS), split)
    examples = (Failure(row.error) if row.error else example_of(row.values, kind) for row in table.rows)
    for batch in in_batches(examples, _ROWS_ENCODED_AT_ONCE):
        yield from (example for example in batch if isinstance(example, Failure))
        readable = [expert.ablated(example) for example in batch if not isinstance(example, Failure)]
        yield from _encode(readable, encoder, tokenizer, settings)


def _encode(
    examples: list[Example], encoder: PromptEncoder, tokenizer: Tokenizer, settings: Settings
) -> Iterator[_Encoded | Failure]:
    prompts = encoder.prompts([Case(example.task, example.answers) for example in examples])
    for example, prompt in zip(examples, prompts, strict=True):
        if isinstance(prompt, Failure):
            yield prompt
        elif example.value not in encoder.format.values:
            yield Failure(f"no label in the layout: none is worth {example.value:g}")
        elif settings.feedbacks and not example.critique:
            yield Failure("no orig_feedback")
        elif len(tokenizer.encode(example.critique)) > settings.max_feedback_tokens:
            yield Failure("critique too long")
        else:
            label_id = encoder.label_ids[encoder.format.values.index(example.value)]
            ending = np.array([label_id, tokenizer.pretrained.eos_token_id], np.int32)
            input_ids = np.concatenate([encoder.up_to_label(prompt.tokens, example.critique), ending])
            labels = input_ids.astype(np.int32)
            labels[: len(prompt.tokens)] = _NO_LOSS
            yield _Encoded(input_ids, labels)


class DefaultsCallback(TrainerCallback):
    """Writes `judge.json` into each checkpoint, so that it is prompted as it was trained and not as its base is."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            write_defaults(Path(args.output_dir) / f"checkpoint-{state.global_step}", self._settings)
