"""Training a student on label distributions. A prompt's lessons share one pass over their common prefix."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from prometheus_reward import InputError
from prometheus_reward.backends import Settings, encoder_for
from prometheus_reward.engines import Tokenizer, Tokens
from prometheus_reward.engines.local import can_pack
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, Kind
from prometheus_reward.rows import Task
from prometheus_reward.runtime import by_budget
from prometheus_train.internals import attention_implementation, prepared_inputs
from prometheus_train.judge_training.distill.lessons import Lesson
from prometheus_train.judge_training.feedback_collection import kind_of

logger = logging.getLogger(__name__)

# Cross-entropy alone hardly minds an error of a third of a grade, which is enough to reorder a group.
_EXPECTED_VALUE_WEIGHT = 1.0


@dataclass(frozen=True)
class Read:
    """A prompt whose next token should be one of `label_ids`, with the probabilities `target`."""

    tokens: Tokens
    label_ids: list[int]
    values: tuple[float, ...]
    """What each label is worth."""
    target: tuple[float, ...]


Pack = list[Read]
"""The prompts that share one forward pass, sorted by their tokens."""


def packs(
    lessons: Sequence[Lesson], tokenizer: Tokenizer, settings: Settings, config: Any, pack_tokens: int
) -> list[Pack]:
    """Encode the lessons in packs of about `pack_tokens` distinct tokens. Those too long are counted and left out."""
    if not _can_share_a_pass(config, settings.max_length):
        pack_tokens = 0
    reads = _reads_by_task(lessons, tokenizer, settings)
    packed = [pack for task in sorted(reads, key=repr) for pack in _pack(reads[task], pack_tokens)]
    if not packed:
        raise InputError("No row fits the student's context length, or the teacher could judge none.")
    logger.info("%d of %d lessons fit the student, in %d packs.", sum(map(len, packed)), len(lessons), len(packed))
    return packed


def collate(batch: list[Pack]) -> dict[str, Tensor]:
    """Return the tensors for one pack. Its prompts form a tree of tokens, in which each sees just its ancestors."""
    [reads] = batch
    tokens: list[int] = []
    paths = []  # For each read, where its prompt's tokens are in `tokens`.
    path: list[int] = []
    for read, shared in zip(reads, _shared_with_previous(reads), strict=True):
        own_tokens = read.tokens[shared:].tolist()
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(own_tokens))]
        paths.append(path)
        tokens += own_tokens

    positions = np.empty(len(tokens), np.int64)
    on_one_path = np.zeros((len(tokens), len(tokens)), bool)
    for path in paths:
        positions[path] = np.arange(len(path))
        on_one_path[np.ix_(path, path)] = True

    inputs = {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.from_numpy(positions)[None],
        "read_at": torch.tensor([path[-1] for path in paths]),
        # Grading and comparing have different numbers of labels.
        "label_ids": _padded([read.label_ids for read in reads], torch.long),
        "label_counts": torch.tensor([len(read.label_ids) for read in reads]),
        "values": _padded([read.values for read in reads], torch.float32),
        "targets": _padded([read.target for read in reads], torch.float32),
    }
    if len(reads) > 1:  # One prompt alone takes the model's own mask.
        inputs["visible"] = torch.from_numpy(np.tril(on_one_path))
    return inputs


def label_log_probs(model: Any, inputs: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """Return [reads, labels], normalized over the whole vocabulary, so that the student learns to give a label."""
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


def loss(log_probs: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    """Return the KL divergence from the target, plus the squared error of the expected value."""
    targets = inputs["targets"]
    divergence = (torch.xlogy(targets, targets) - targets * log_probs).sum(-1)

    is_padding = torch.arange(targets.shape[1], device=targets.device) >= inputs["label_counts"][:, None]
    probs = log_probs.masked_fill(is_padding, -torch.inf).softmax(-1)
    expected_value_error = ((probs - targets) * inputs["values"]).sum(-1)
    return (divergence + _EXPECTED_VALUE_WEIGHT * expected_value_error**2).mean()


class StudentTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return loss(label_log_probs(model, inputs, self.model.dtype), inputs)

    def prediction_step(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Compute the evaluation loss, which the `Trainer` would do only for a batch with `labels`."""
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, prepared_inputs(self, inputs)), None, None


def _can_share_a_pass(config: Any, max_length: int) -> bool:
    """Return whether our mask can replace the model's: it must take one, and must not need its sliding window."""
    window = getattr(config, "sliding_window", None)
    if window and window < max_length:
        return False
    return can_pack(config) and attention_implementation(config) in ("sdpa", "eager")


def _reads_by_task(lessons: Sequence[Lesson], tokenizer: Tokenizer, settings: Settings) -> dict[Task, list[Read]]:
    reads: dict[Task, list[Read]] = {}
    for kind in get_args(Kind):
        encoder = encoder_for(settings, tokenizer, kind)
        of_kind = [lesson for lesson in lessons if kind_of(lesson.answers) == kind]
        prompts = encoder.prompts([Case(lesson.task, lesson.answers) for lesson in of_kind])
        for lesson, prompt in zip(of_kind, prompts, strict=True):
            if not isinstance(prompt, Failure):
                tokens = encoder.up_to_label(prompt.tokens)
                read = Read(tokens, encoder.label_ids, encoder.format.values, lesson.target)
                reads.setdefault(lesson.task, []).append(read)
    return reads


def _pack(reads: list[Read], pack_tokens: int) -> list[Pack]:
    """Split one task's prompts into packs. In sorted order, each costs only what it doesn't share with the last."""
    reads = sorted(reads, key=lambda read: read.tokens.tolist())
    shared = _shared_with_previous(reads)
    batches = by_budget(range(len(reads)), lambda i: max(1, len(reads[i].tokens) - shared[i]), pack_tokens)
    return [[reads[i] for i in batch] for batch in batches]


def _shared_with_previous(reads: Sequence[Read]) -> list[int]:
    return [0, *(_common_prefix_length(before.tokens, read.tokens) for before, read in itertools.pairwise(reads))]


def _common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _padded(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    """Return the rows as one tensor, with zeros after the shorter ones."""
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)
