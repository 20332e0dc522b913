"""`prometheus-train sft`: a grading expert, a comparing expert, or both at once."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from trl import ModelConfig, SFTConfig, SFTTrainer

from prometheus_reward import InputError, Rubric
from prometheus_reward.engines import Tokenizer, Tokens, hub
from prometheus_reward.errors import Failure
from prometheus_reward.judging import Settings, write_defaults
from prometheus_reward.prompts import Case, Kind, Misfit, Template
from prometheus_reward.runtime import in_batches
from prometheus_reward.tables import Columns, open_table
from prometheus_train.evaluator.examples import OPTIONAL_COLUMNS, Example, example_of, required_columns
from prometheus_train.recipes import model_options, parse, run_folder, whole_model, within_context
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
        None, "Pairs, in the Preference Collection's. With both, training is joint."
    )
    dataset_train_split: str | None = setting(None, "The split, for hub datasets that have several.")
    layout: str = setting("published", "published or response-last.")
    max_feedback_tokens: int = setting(Settings.max_feedback_tokens, "The longest critique.")
    use_reference: bool = setting(True, "False leaves the reference answers out.")
    use_rubric: bool = setting(True, "False puts one generic question in place of every rubric.")
    use_critique: bool = setting(True, "False trains the verdict alone, for feedbacks=0.")

    def settings(self, max_length: int) -> Settings:
        layout: Any = self.layout
        feedbacks = Settings.feedbacks if self.use_critique else 0
        return Settings(feedbacks, layout, max_length, self.max_feedback_tokens)

    def ablated(self, example: Example) -> Example:
        task = replace(
            example.task,
            rubric=example.task.rubric if self.use_rubric else _NO_RUBRIC,
            reference=example.task.reference if self.use_reference else None,
        )
        return replace(example, task=task, critique=example.critique if self.use_critique else "")


def main(command: str, argv: Sequence[str]) -> None:
    expert, model_args, args = parse(
        command, (ExpertArguments, ModelConfig, SFTConfig), argv, max_length=Settings.max_length
    )
    options = model_options(model_args, args)
    settings = expert.settings(within_context(args.max_length or Settings.max_length, options["model"]))
    tokenizer = Tokenizer(model_args.model_name_or_path, args.chat_template_path)
    dataset = encoded(expert, tokenizer, settings)
    folder = Path(args.output_dir)
    if not run_folder.claim(folder, expert, model_args, args, content=dataset._fingerprint):
        return

    args.chat_template_path = None  # It is in the tokenizer already.
    with hub.loading(model_args.model_name_or_path):
        trainer = SFTTrainer(train_dataset=dataset, processing_class=tokenizer.pretrained, **options)
    trainer.train(args.resume_from_checkpoint or run_folder.last_checkpoint(folder))
    whole_model.save(trainer, folder)
    if args.should_save:
        write_defaults(folder, settings)
    run_folder.finish(folder)


def encoded(expert: ExpertArguments, tokenizer: Tokenizer, settings: Settings) -> Dataset:
    """The very ids that `Judge` sends, followed by the critique and the verdict, which alone carry loss."""
    sources: dict[Kind, str | None] = {
        "grading": expert.feedback_dataset,
        "comparing": expert.preference_dataset,
    }
    if not any(sources.values()):
        raise InputError("Name a `feedback_dataset`, a `preference_dataset`, or both.")
    dropped: Counter[str] = Counter()

    def drop(failure: Failure) -> None:
        dropped[failure.message.partition(":")[0]] += 1

    rows: list[_Encoded] = []
    for kind, source in sources.items():
        if not source:
            continue
        template = settings.template(tokenizer, kind)
        examples = map(expert.ablated, _examples(source, expert.dataset_train_split, kind, drop))
        for batch in in_batches(examples, _ROWS_ENCODED_AT_ONCE):
            for row in _encode(batch, template, tokenizer, settings):
                if isinstance(row, Failure):
                    drop(row)
                else:
                    rows.append(row)

    causes = ", ".join(f"{count} for {cause}" for cause, count in dropped.most_common()) or "none"
    if not rows:
        raise InputError(f"No row is left to train on. Dropped: {causes}.")
    logger.info("%d rows to train on. Dropped: %s.", len(rows), causes)
    return Dataset.from_dict({"input_ids": [row.input_ids for row in rows], "labels": [row.labels for row in rows]})


def _examples(source: str, split: str | None, kind: Kind, drop: Callable[[Failure], None]) -> Iterator[Example]:
    table = open_table(source, Columns([required_columns(kind)], optional=OPTIONAL_COLUMNS), split)
    for row in table.rows:
        example = Failure(row.error) if row.error else example_of(row.values, kind)
        if isinstance(example, Failure):
            drop(example)
        else:
            yield example


def _encode(
    examples: list[Example], template: Template, tokenizer: Tokenizer, settings: Settings
) -> Iterator[_Encoded | Failure]:
    prompts = template.prompts([Case(example.task, example.answers) for example in examples])
    for example, prompt in zip(examples, prompts, strict=True):
        if isinstance(prompt, Misfit):
            yield Failure(prompt.message)
        elif settings.feedbacks and not example.critique:
            yield Failure("no orig_feedback")
        elif len(tokenizer.encode(example.critique)) > settings.max_feedback_tokens:
            yield Failure("critique too long")
        else:
            label_id = template.label_ids[template.format.values.index(example.value)]
            ending = np.array([label_id, tokenizer.pretrained.eos_token_id], np.int32)
            input_ids = np.concatenate([template.up_to_label(prompt.tokens, example.critique), ending])
            labels = input_ids.astype(np.int32)
            labels[: len(prompt.tokens)] = _NO_LOSS
            yield _Encoded(input_ids, labels)
