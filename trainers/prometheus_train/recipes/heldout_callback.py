"""Sampling the held-out prompts inside an online trainer, as training begins and ends."""

import itertools
import math
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from prometheus_reward.runtime import Ranks, in_batches
from prometheus_train.recipes import heldout
from prometheus_train.recipes.prompts import all_in_one_form


class HeldoutCallback(TrainerCallback):
    """Fills in `before` and `after` of its `rows`.

    It samples with the trainer's own generation, which knows about sharded weights and vLLM.
    """

    def __init__(self, trainer: Any, rows: list[heldout.Row], samples: int) -> None:
        self._trainer = trainer
        # TRL's vLLM path expects each prompt once for each generation of a group.
        copies = _round_up(samples, multiple=trainer.num_generations_eval)
        self._copies, self._samples = copies, samples
        self._stored_under = [row["prompt"] for row in rows for _ in range(copies)]
        self.rows = [dict(row) for row in rows for _ in range(samples)]
        self._prompts = [row for row in all_in_one_form(rows) for _ in range(copies)]
        for row, prompt in zip(self.rows, self._asked_for(self._prompts), strict=True):
            if tools := trainer.shown_to_policy(prompt).tools:  # The recipe's `chat_template_kwargs` may have some.
                row["tools"] = tools

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fill("before", heldout.completions_before(Path(args.output_dir), self._stored_under, self._sample))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fill("after", self._sample())

    def _fill(self, side: str, completions: list[Any]) -> None:
        for row, completion in zip(self.rows, self._asked_for(completions), strict=True):
            row[side] = completion

    def _asked_for(self, of_all_copies: list[Any]) -> list[Any]:
        """Without the copies that only fill a prompt's group."""
        return [each for group in in_batches(of_all_copies, self._copies) for each in group[: self._samples]]

    def _sample(self) -> list[Any]:
        trainer, args = self._trainer, self._trainer.args
        was_training = trainer.model.training
        trainer.model.eval()
        # Before and after get the same seed, and training's own RNG state is left as it was.
        with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
            torch.manual_seed(args.seed + Ranks().rank)
            completions = self._generate_in_batches()
        trainer.model.train(was_training)
        trainer._metrics["eval"].clear()  # Generating logs lengths, which would count towards the next evaluation.
        return completions

    def _generate_in_batches(self) -> list[Any]:
        """Every rank needs whole groups in every batch, so the last batch is filled up with the first prompts."""
        trainer, ranks = self._trainer, Ranks()
        batch_size = _round_up(trainer.args.generation_batch_size, multiple=ranks.size * trainer.num_generations_eval)
        prompts = itertools.cycle(self._prompts)
        completions: list[Any] = []
        while len(completions) < len(self._prompts):
            batch = list(itertools.islice(prompts, batch_size))
            completions += ranks.gather(trainer.sample_rows(ranks.share(batch)))
        return completions[: len(self._prompts)]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
