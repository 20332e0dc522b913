"""Sampling the held-out prompts inside an online trainer: as training begins, at each evaluation, and as it ends."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from prometheus_reward.runtime import Ranks, in_batches
from prometheus_train.online import shown_to_policy
from prometheus_train.recipes import heldout, whole_model
from prometheus_train.recipes.prompts import all_in_one_form
from prometheus_train.recipes.watch_callback import MOST_EVALUATIONS, WatchCallback, samples_of
from prometheus_train.watch import Row, Sample, Watch, id_of

# By default, training samples at least this many completions for each one that an evaluation samples.
_TRAINED_FOR_EACH_EVALUATED = 5


class HeldoutCallback(WatchCallback):
    """It samples with the trainer's own generation, which knows about sharded weights and vLLM."""

    def __init__(
        self, trainer: Any, watch: Watch, rows: list[Row], samples: int, every: int | None, reasoning_opened: bool
    ) -> None:
        super().__init__(trainer, watch)
        self._samples, self._every, self._reasoning_opened = samples, every, reasoning_opened
        # TRL's vLLM path expects each prompt once for each generation of a group.
        self._copies = _round_up(samples, multiple=trainer.num_generations_eval)
        self._prompts = all_in_one_form(rows)
        self._rows = [self._with_tools_shown(row, prompt) for row, prompt in zip(rows, self._prompts, strict=True)]
        self._from_trainers_evaluation: list[Sample] = []
        self._after: list[Sample] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control)
        rows = heldout.repeated(self._rows, self._copies)
        key = [row["prompt"] for row in rows]
        with self._rng_restored():
            before = heldout.samples_before(Path(args.output_dir), key, rows, self._sample, self._reasoning_opened)
            self._watch.begin(self._asked_for(before))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = args.eval_strategy == "no" and state.global_step % self._steps_between(args, state) == 0
        if is_due and state.global_step < state.max_steps:
            with self._rng_restored():
                self._watch.evaluate(state.global_step, self._asked_for(self._sample()), self._save)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._from_trainers_evaluation += samples_of(self._trainer.rollout)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The start and the end have samples of their own, drawn with one seed."""
        sampled, self._from_trainers_evaluation = self._from_trainers_evaluation, []
        if 0 < state.global_step < state.max_steps:
            with self._rng_restored():
                self._watch.evaluate(state.global_step, self._dealt_to_rows(Ranks().gather(sampled)), self._save)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._rng_restored():
            self._after = self._asked_for(self._sample())

    def compare(self, pairwise: bool) -> None:
        """Once the trained policy is saved, since the judge may fail."""
        self._watch.compare(self._trainer.state.global_step, self._after, self._save, pairwise)

    def _steps_between(self, args: Any, state: Any) -> int:
        if self._every:
            return self._every
        in_a_step = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
        affordable = _TRAINED_FOR_EACH_EVALUATED * len(self._rows) * self._copies * args.num_iterations / in_a_step
        return math.ceil(max(affordable, state.max_steps / MOST_EVALUATIONS))

    def _save(self, folder: Path) -> None:
        whole_model.save_unmerged(self._trainer, folder, push=False)

    def _with_tools_shown(self, row: Row, prompt: Row) -> Row:
        """The recipe's `chat_template_kwargs` may have some."""
        tools = shown_to_policy(self._trainer, prompt).tools
        return row | {"tools": tools} if tools else row

    def _dealt_to_rows(self, sampled: list[Sample]) -> list[Sample]:
        """The trainer shuffles the rows, and repeats some to fill its last batch."""
        by_prompt = defaultdict(list)
        for sample in sampled:
            by_prompt[self._as_shown(sample.row)].append(sample)
        dealt = []
        for row, prompt in zip(self._rows, self._prompts, strict=True):
            own = by_prompt[self._as_shown(prompt)]
            count = min(self._samples, self._trainer.num_generations_eval, len(own))
            dealt += [replace(own.pop(0), row=row) for _ in range(count)]
        return dealt

    def _as_shown(self, row: Row) -> str:
        shown = shown_to_policy(self._trainer, row)
        return id_of([shown.prompt, shown.tools, shown.template_options])

    def _asked_for(self, of_all_copies: list[Sample]) -> list[Sample]:
        """Without the copies that only fill a prompt's group."""
        return [each for group in in_batches(of_all_copies, self._copies) for each in group[: self._samples]]

    def _sample(self) -> list[Sample]:
        """Always with the same seed, so that two evaluations differ only as their policies do."""
        trainer = self._trainer
        was_training = trainer.model.training
        trainer.model.eval()
        torch.manual_seed(trainer.args.seed + Ranks().rank)
        samples = self._generate_in_batches(heldout.repeated(self._prompts, self._copies))
        trainer.model.train(was_training)
        trainer.clear_eval_metrics()  # Generating logs lengths, which would count towards the next evaluation.
        rows = heldout.repeated(self._rows, self._copies)
        return [replace(sample, row=row) for sample, row in zip(samples, rows, strict=True)]

    def _generate_in_batches(self, prompts: list[Row]) -> list[Sample]:
        """Every rank needs whole groups in every batch, so the last batch is filled up with the first prompts."""
        trainer, ranks = self._trainer, Ranks()
        batch_size = _round_up(trainer.args.generation_batch_size, multiple=ranks.size * trainer.num_generations_eval)
        endless = itertools.cycle(prompts)
        samples: list[Sample] = []
        while len(samples) < len(prompts):
            rollout = trainer.sample_rows(ranks.share(list(itertools.islice(endless, batch_size))))
            samples += ranks.gather(samples_of(rollout))
        return samples[: len(prompts)]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
