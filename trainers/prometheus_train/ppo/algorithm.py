"""PPO's arithmetic. Tensors are [completions, tokens], and `mask` is 1 on the tokens that the policy chose."""

from collections.abc import Callable

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]
"""Sums a tensor over all ranks."""

# A failed completion's return stays this far below the worst honest one, so that the two never tie.
FAILURE_MARGIN = 0.01


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, beta: float) -> Tensor:
    """The KL penalty at every token, and the completion's score at its last."""
    return -beta * kl * mask + scores[:, None] * last_token(mask)


def last_token(mask: Tensor) -> Tensor:
    return mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))


def cap_failures(rewards: Tensor, mask: Tensor, failed: Tensor, worst_honest: Tensor) -> Tensor:
    """Push each failed completion's return below `worst_honest`: an empty one pays no KL, and could come out ahead."""
    excess = (rewards.sum(1) - (worst_honest - FAILURE_MARGIN)).clamp(min=0) * failed
    return rewards - excess[:, None] * last_token(mask)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimates and the values' targets. Masked tokens are stepped over."""
    advantages = torch.zeros_like(rewards)
    advantage = next_value = torch.zeros_like(rewards[:, 0])
    chosen = mask.bool()
    for t in reversed(range(rewards.size(1))):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantage = torch.where(chosen[:, t], delta + gamma * lam * advantage, advantage)
        next_value = torch.where(chosen[:, t], values[:, t], next_value)
        advantages[:, t] = advantage
    return advantages * mask, (advantages + values) * mask


def moments(x: Tensor, mask: Tensor, total: Total) -> tuple[Tensor, Tensor]:
    """The mean and the variance over the unmasked tokens of all ranks."""
    count = total(mask.sum()).clamp(min=1)
    mean = total((x * mask).sum()) / count
    return mean, total(((x - mean) ** 2 * mask).sum()) / count


def whiten(x: Tensor, mask: Tensor, total: Total) -> Tensor:
    mean, variance = moments(x, mask, total)
    return (x - mean) * torch.rsqrt(variance + 1e-8) * mask


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor, total: Total) -> Tensor:
    """NaN where the returns don't vary, which TRL leaves out of its logs."""
    variance = moments(returns, mask, total)[1]
    return torch.where(variance > 1e-12, 1 - moments(returns - values, mask, total)[1] / variance, torch.nan)


def value_losses(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
