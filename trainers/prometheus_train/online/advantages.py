"""Keeping failed completions behind the honest ones and unjudged ones out of the loss, whatever other rewards say."""

import torch
from torch import Tensor

from prometheus_train.internals import Batch
from prometheus_train.online.rollouts import Rollout
from prometheus_train.online.trainer import OnlineTrainer

# A failed completion stays this far below the worst honest one, so that the two never tie.
FAILURE_MARGIN = 0.01


def without_unscored(trainer: OnlineTrainer, batch: Batch, rollout: Rollout) -> Batch:
    """Take the rows without a reward out of GRPO's loss, whose KL and entropy terms need no advantage."""
    batch = batch | {"completion_mask": batch["completion_mask"] * trainer.own_share(rollout.scored)[:, None]}
    return batch | {"num_items_in_batch": trainer.accelerator.reduce(loss_mask(batch).sum(), "sum")}


def loss_mask(batch: Batch) -> Tensor:
    """Return 1 on the tokens that the policy chose, and 0 on padding and on a tool's result."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)


def with_failures_last(trainer: OnlineTrainer, batch: Batch, rollout: Rollout) -> Batch:
    """This changes the advantages and not the rewards, since TRL still weighs, clips and normalizes those."""
    size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    advantages = trainer.accelerator.gather(batch["advantages"])
    groups = [each.view(-1, size) for each in (advantages, rollout.failed, rollout.scored)]
    advantages = cap_group_advantages(*groups).flatten()
    trainer.replace_logged_advantages(advantages)
    return batch | {"advantages": trainer.own_share(advantages)}


def excess_of_failures(returns: Tensor, failed: Tensor, counted: Tensor) -> Tensor:
    """What each failed completion must lose to come last among the `counted` ones along the last dimension.

    Where none is honest, all come down to the worst, so that no way to fail is better than another.
    """
    worst = returns.masked_fill(~counted, torch.inf).amin(-1, keepdim=True)
    worst_honest = returns.masked_fill(failed | ~counted, torch.inf).amin(-1, keepdim=True)
    ceiling = torch.where(worst_honest.isfinite(), worst_honest - FAILURE_MARGIN, worst)
    return (returns - ceiling).clamp(min=0) * (failed & counted)


def cap_group_advantages(advantages: Tensor, failed: Tensor, scored: Tensor) -> Tensor:
    """Tensors are [groups, completions]. What the failures lose leaves the baseline too, so a group still sums to 0."""
    excess = excess_of_failures(advantages, failed, scored)
    mean_excess = excess.sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)
    return advantages - excess + mean_excess * scored
