"""The callbacks that watch an online trainer, through held-out prompts or through the completions that it trains on."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from prometheus_reward.runtime import Ranks, in_batches
from prometheus_train.online import Rollout, shown_to_policy
from prometheus_train.recipes import prompts, saved_model
from prometheus_train.watch import Row, Watch, WatchedSample, id_of, of_first_prompts

# These limit a run that doesn't say when to evaluate.
_MAX_EVALUATIONS = 10
_TRAINED_FOR_EACH_EVALUATED = 5  # Training samples at least this many completions for each that evaluation samples.
# These size an evaluation that uses the completions of training.
_MIN_PROMPTS = 16
_MAX_SAMPLES = 512
_SAMPLES_PER_PROMPT = 2


class _WatchCallback(TrainerCallback):
    """Tells the watch when an online trainer starts, logs and saves a checkpoint."""

    def __init__(self, trainer: Any, watch: Watch) -> None:
        self._trainer, self._watch = trainer, watch

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.resume(state.global_step)
        self.on_log(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.training_logged(state.log_history, f"At step {state.global_step:,} of {state.max_steps:,}.")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.checkpoint_saved(state.global_step)

    @contextmanager
    def _rng_restored(self) -> Iterator[None]:
        """Restore all random generators, which a reward function may use, so that watching doesn't change training."""
        devices = {self._trainer.args.device, *(weight.device for weight in self._trainer.model.parameters())}
        python_state, numpy_state = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class HeldoutCallback(_WatchCallback):
    """Evaluates on held-out prompts. It samples through the trainer, which knows about sharded weights and vLLM."""

    def __init__(
        self, trainer: Any, watch: Watch, rows: list[Row], samples: int, every: int | None, reasoning_opened: bool
    ) -> None:
        super().__init__(trainer, watch)
        self._samples, self._every, self._reasoning_opened = samples, every, reasoning_opened
        # TRL's vLLM path expects each prompt once for each generation of a group.
        self._copies = _round_up(samples, multiple=trainer.num_generations_eval)
        self._prompts = prompts.all_in_one_form(rows)
        self._rows = [self._with_tools_shown(row, prompt) for row, prompt in zip(rows, self._prompts, strict=True)]
        self._trainer_eval_samples: list[WatchedSample] = []
        self._after: list[WatchedSample] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control)
        rows = prompts.repeated(self._rows, self._copies)
        key = [row["prompt"] for row in rows]
        with self._rng_restored():
            before = prompts.samples_before(Path(args.output_dir), key, rows, self._sample, self._reasoning_opened)
            self._watch.begin(self._without_filler(before))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = args.eval_strategy == "no" and state.global_step % self._steps_between(args, state) == 0
        if is_due and state.global_step < state.max_steps:
            with self._rng_restored():
                self._watch.evaluate(state.global_step, self._without_filler(self._sample()), self._save)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer_eval_samples += _samples_of(self._trainer.rollout)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Reuse the trainer's own evaluation, except at the start and the end, which are sampled with one seed."""
        sampled, self._trainer_eval_samples = self._trainer_eval_samples, []
        if 0 < state.global_step < state.max_steps:
            with self._rng_restored():
                self._watch.evaluate(state.global_step, self._matched_to_rows(Ranks().gather(sampled)), self._save)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._rng_restored():
            self._after = self._without_filler(self._sample())

    def compare(self, pairwise: bool) -> None:
        """Compare the trained policy with the starting one. Save the policy first, since the judge may fail."""
        self._watch.compare(self._trainer.state.global_step, self._after, self._save, pairwise)

    def _steps_between(self, args: Any, state: Any) -> int:
        if self._every:
            return self._every
        batch_size = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
        affordable = _TRAINED_FOR_EACH_EVALUATED * len(self._rows) * self._copies * args.num_iterations / batch_size
        return math.ceil(max(affordable, state.max_steps / _MAX_EVALUATIONS))

    def _save(self, folder: Path) -> None:
        saved_model.save_unmerged(self._trainer, folder, push=False)

    def _with_tools_shown(self, row: Row, prompt: Row) -> Row:
        """Return the row with the tools that the policy sees, which may come from `chat_template_kwargs`."""
        tools = shown_to_policy(self._trainer, prompt).tools
        return row | {"tools": tools} if tools else row

    def _matched_to_rows(self, sampled: list[WatchedSample]) -> list[WatchedSample]:
        """Put samples in the order of our rows. The trainer shuffles them, and repeats some to fill its last batch."""
        by_prompt = defaultdict(list)
        for sample in sampled:
            by_prompt[self._prompt_id(sample.row)].append(sample)
        matched = []
        for row, prompt in zip(self._rows, self._prompts, strict=True):
            own = by_prompt[self._prompt_id(prompt)]
            count = min(self._samples, self._trainer.num_generations_eval, len(own))
            matched += [replace(own.pop(0), row=row) for _ in range(count)]
        return matched

    def _prompt_id(self, row: Row) -> str:
        shown = shown_to_policy(self._trainer, row)
        return id_of([shown.prompt, shown.tools, shown.template_options])

    def _without_filler(self, samples: list[WatchedSample]) -> list[WatchedSample]:
        """Return the samples without those that were drawn only to fill a prompt's group."""
        return [each for group in in_batches(samples, self._copies) for each in group[: self._samples]]

    def _sample(self) -> list[WatchedSample]:
        """Sample the held-out prompts with a fixed seed, so that two evaluations differ only as their policies do."""
        trainer = self._trainer
        was_training = trainer.model.training
        trainer.model.eval()
        torch.manual_seed(trainer.args.seed + Ranks().rank)
        samples = self._generate_in_batches(prompts.repeated(self._prompts, self._copies))
        trainer.model.train(was_training)
        trainer.clear_eval_metrics()  # Generating logs lengths, which would count towards the next evaluation.
        rows = prompts.repeated(self._rows, self._copies)
        return [replace(sample, row=row) for sample, row in zip(samples, rows, strict=True)]

    def _generate_in_batches(self, rows: list[Row]) -> list[WatchedSample]:
        """Every rank needs whole groups in every batch, so the last batch is filled up with the first prompts."""
        trainer, ranks = self._trainer, Ranks()
        batch_size = _round_up(trainer.args.generation_batch_size, multiple=ranks.size * trainer.num_generations_eval)
        endless = itertools.cycle(rows)
        samples: list[WatchedSample] = []
        while len(samples) < len(rows):
            rollout = trainer.sample_rows(ranks.share(list(itertools.islice(endless, batch_size))))
            samples += ranks.gather(_samples_of(rollout))
        return samples[: len(rows)]


class RolloutCallback(_WatchCallback):
    """Evaluates on the completions that are trained on, for a run without held-out prompts."""

    def __init__(self, trainer: Any, watch: Watch, every: int | None) -> None:
        super().__init__(trainer, watch)
        self._every = every
        self._collected: list[WatchedSample] = []
        """This rank's samples since the last evaluation."""
        self._last_rollout: object = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._collect()
        every = self._every or math.ceil(state.max_steps / _MAX_EVALUATIONS)
        if state.global_step % every and state.global_step < state.max_steps:
            return
        samples = Ranks().gather(self._collected)
        if len({sample.prompt_id for sample in samples}) >= _MIN_PROMPTS:
            self._collected = []
            with self._rng_restored():
                self._watch.evaluate(state.global_step, samples)

    def _collect(self) -> None:
        """Keep the earliest samples for the first evaluation, to stand for the starting policy, and then the latest."""
        rollout = self._trainer.rollout  # It is None while a resumed run trains on a stored rollout.
        if rollout is self._last_rollout:
            return
        self._last_rollout = rollout
        most = math.ceil(_MAX_SAMPLES / Ranks().size)
        collected = self._collected + of_first_prompts(_samples_of(rollout), most, _SAMPLES_PER_PROMPT)
        self._collected = collected[-most:] if self._watch.history.evaluations else collected[:most]


def _samples_of(rollout: Rollout) -> list[WatchedSample]:
    rows = zip(rollout.rows, rollout.sampled.rows, rollout.generated.completion_ids, strict=True)
    return [WatchedSample(dict(row), each.completion, each.answer, list(tokens)) for row, each, tokens in rows]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
