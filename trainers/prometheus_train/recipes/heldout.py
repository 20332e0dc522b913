"""What training changed: the policy's completions on held-out prompts before and after, as the judge sees them."""

import json
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from trl import RLOOTrainer

from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import WeightedRubrics, answer_of, task_of_row
from prometheus_reward.runtime import Ranks, in_batches, loop, short_digest, write_json

logger = logging.getLogger(__name__)
Row = dict[str, Any]
_EXAMPLES_SHOWN = 4


def report(
    judging: ConnectedJudge,
    rubrics: WeightedRubrics,
    rows: list[Row],
    folder: Path,
    *,
    win_rate: bool = False,
) -> None:
    """Grade each row's `before` and `after`, write heldout.json and print the result."""
    summary: dict[str, Any] = {"completions": len(rows)}
    for side in ("before", "after"):
        work = [(task_of_row(row, rubric), answer_of(row[side])) for row in rows for rubric in rubrics.rubrics]
        scores = _weighted([grade.score for grade in loop.run(judging.grade(work))], rubrics)
        rows = [row | {f"{side}_grade": score} for row, score in zip(rows, scores, strict=True)]
        summary |= {f"{side}_grade": _mean(scores), f"{side}_unjudged": scores.count(None)}
    if win_rate:
        pairs = [
            (task_of_row(row, r), answer_of(row["after"]), answer_of(row["before"]))
            for row in rows
            for r in rubrics.rubrics
        ]
        summary["win_rate"] = _mean(_weighted([verdict.p_a for verdict in loop.run(judging.compare(pairs))], rubrics))
    write_json(folder / "heldout.json", summary | {"rows": rows})

    for row in rows[:: max(1, len(rows) // _EXAMPLES_SHOWN)][:_EXAMPLES_SHOWN]:
        prompt = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"]
        logger.info("\nPrompt: %.300r", prompt)
        for side in ("before", "after"):
            logger.info("  %-6s %s  %.300r", side, _shown(row[f"{side}_grade"]), answer_of(row[side]))
    before, after = (_shown(summary[f"{side}_grade"]) for side in ("before", "after"))
    logger.info("\nMean grade of %d held-out completions: %s before, %s after.", len(rows), before, after)
    if unjudged := summary["before_unjudged"] + summary["after_unjudged"]:
        logger.warning("%d completions could not be judged and are left out of the means.", unjudged)
    if win_rate:
        logger.info("Win rate against the starting policy: %s.", _shown(summary["win_rate"]))


def once(folder: Path, rows: object, sample: Callable[[], list[Any]]) -> list[Any]:
    """The stored completions for `rows`, sampled first if need be. A resumed run no longer has the starting policy."""
    path, ranks = folder / f"heldout-before-{short_digest(repr(rows).encode()):016x}.json", Ranks()
    stored = ranks.gather([json.loads(path.read_bytes())] if ranks.rank == 0 and path.exists() else [])
    completions = stored[0] if stored else sample()
    if ranks.rank == 0 and not stored:
        write_json(path, completions)
    return completions


class BeforeAndAfter(TrainerCallback):
    """Samples with the trainer's own generation, which knows about sharded weights and vLLM."""

    def __init__(self, trainer: Any, rows: list[Row], samples: int) -> None:
        self._trainer = trainer
        # TRL's vLLM path expects each prompt once for each generation.
        groups = -(-samples // trainer.num_generations_eval)
        self.rows = [dict(row) for row in rows for _ in range(groups * trainer.num_generations_eval)]

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fill("before", once(Path(args.output_dir), [row["prompt"] for row in self.rows], self._sample))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fill("after", self._sample())

    def _fill(self, side: str, completions: list[Any]) -> None:
        for row, completion in zip(self.rows, completions, strict=True):
            row[side] = completion

    def _sample(self) -> list[Any]:
        trainer, ranks, completions = self._trainer, Ranks(), []
        size, was_training = trainer.args.generation_batch_size, trainer.model.training
        size += -size % (ranks.size * trainer.num_generations_eval)
        trainer.model.eval()
        # Both sides get the same random numbers, and training's own stay as they were.
        with torch.random.fork_rng([trainer.args.device] if trainer.args.device.type == "cuda" else []):
            torch.manual_seed(trainer.args.seed + ranks.rank)
            for start in range(0, len(self.rows), size):
                batch = [self.rows[i % len(self.rows)]["prompt"] for i in range(start, start + size)]
                generated = trainer._generate(ranks.share(batch))
                completions += ranks.gather(generated[2] if isinstance(trainer, RLOOTrainer) else generated[3])
        trainer.model.train(was_training)
        trainer._metrics["eval"].clear()
        return completions[: len(self.rows)]


def _weighted(values: list[float | None], rubrics: WeightedRubrics) -> list[float | None]:
    return [rubrics.mean(of_one_row) for of_one_row in in_batches(values, len(rubrics.rubrics))]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"
