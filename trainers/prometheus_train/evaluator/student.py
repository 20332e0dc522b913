"""Training a student on label distributions. A prompt's lessons share one pass over their common prefix."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer

from prometheus_reward import InputError
from prometheus_reward.engines import Tokenizer, Tokens
from prometheus_reward.engines.local import can_pack
from prometheus_reward.judging import Settings
from prometheus_reward.prompts import Case, Misfit
from prometheus_reward.runtime import by_budget
from prometheus_train.evaluator.lessons import Lesson

logger = logging.getLogger(__name__)
_WIDTH = 5
# Cross-entropy alone hardly minds an error of a third of a grade, which is enough to reorder a group.
_MEAN_WEIGHT = 1.0


@dataclass(frozen=True)
class Read:
    """A prompt whose next token should be `labels` with the probabilities `target`."""

    tokens: Tokens
    labels: list[int]
    target: tuple[float, ...]


def packs(
    lessons: Sequence[Lesson], tokenizer: Tokenizer, settings: Settings, config: Any, budget: int
) -> list[list[Read]]:
    """The lessons as prompts, in packs of about `budget` distinct tokens. Those too long are counted."""
    templates = {1: settings.template(tokenizer, "grading"), 2: settings.template(tokenizer, "comparing")}
    window = getattr(config, "sliding_window", None)
    # A mask of our own replaces the model's, so it must not need a sliding window.
    shares = (
        can_pack(config)
        and config._attn_implementation in ("sdpa", "eager")
        and (window or settings.max_length) >= settings.max_length
    )
    packed: list[list[Read]] = []
    for task, group in itertools.groupby(sorted(lessons, key=lambda each: repr(each.task)), lambda each: each.task):
        reads = []
        for lesson in group:
            template = templates[len(lesson.responses)]
            [prompt] = template.prompts([Case(task, lesson.responses)])
            if not isinstance(prompt, Misfit):
                reads.append(Read(template.up_to_label(prompt.tokens), template.label_ids, lesson.target))
        packed += _packed(reads, budget if shares else 0)
    if not packed:
        raise InputError("No row fits the student's length budget, or the teacher could judge none.")
    logger.info("%d of %d lessons fit the student, in %d packs.", sum(map(len, packed)), len(lessons), len(packed))
    return packed


def _packed(reads: list[Read], budget: int) -> list[list[Read]]:
    """In sorted order, a prompt adds only what it doesn't share with the one before."""
    reads = sorted(reads, key=lambda read: read.tokens.tolist())
    shared = [0] + [_shared(before.tokens, read.tokens) for before, read in itertools.pairwise(reads)]
    batches = by_budget(range(len(reads)), lambda i: max(1, len(reads[i].tokens) - shared[i]), budget)
    return [[reads[i] for i in batch] for batch in batches]


def collate(batch: list[list[Read]]) -> dict[str, Tensor]:
    """Sorted prompts as one tree of tokens, in which each token sees just its ancestors."""
    [reads] = batch
    tokens: list[int] = []
    paths: list[Any] = []
    for before, read in zip([None, *reads], reads, strict=False):
        kept = 0 if before is None else _shared(before.tokens, read.tokens)
        fresh = np.arange(len(tokens), len(tokens) + len(read.tokens) - kept)
        paths.append(np.concatenate([paths[-1][:kept], fresh]) if kept else fresh)
        tokens += read.tokens[kept:].tolist()
    positions, visible = np.empty(len(tokens), np.int64), np.zeros((len(tokens), len(tokens)), bool)
    for path in paths:
        positions[path] = np.arange(len(path))
        visible[np.ix_(path, path)] = True
    return {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.from_numpy(positions)[None],
        **({"visible": torch.from_numpy(np.tril(visible))} if len(reads) > 1 else {}),
        "read_at": torch.tensor([path[-1] for path in paths]),
        "label_ids": torch.tensor([read.labels + read.labels[:1] * (_WIDTH - len(read.labels)) for read in reads]),
        "widths": torch.tensor([len(read.labels) for read in reads]),
        "targets": torch.tensor([read.target + (0.0,) * (_WIDTH - len(read.target)) for read in reads]),
    }


def label_log_probs(model: Any, inputs: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """[reads, 5], of the whole vocabulary's probability, so that the student also learns to answer with a label."""
    mask = None
    if (visible := inputs.get("visible")) is not None:
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[None, None]
    output = model(
        inputs["input_ids"],
        attention_mask=mask,
        position_ids=inputs["position_ids"],
        logits_to_keep=inputs["read_at"],
        use_cache=False,
    )
    return output.logits[0].float().log_softmax(-1).gather(1, inputs["label_ids"])


class StudentTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        log_probs, targets = label_log_probs(model, inputs, self.model.dtype), inputs["targets"]
        steps = torch.arange(_WIDTH, device=targets.device)
        probs = log_probs.masked_fill(steps >= inputs["widths"][:, None], -torch.inf).softmax(-1)
        divergence = (torch.xlogy(targets, targets) - targets * log_probs).sum(-1)
        return (divergence + _MEAN_WEIGHT * ((probs - targets) * steps).sum(-1) ** 2).mean()


def _shared(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
