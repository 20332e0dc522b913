"""PPO's arithmetic. Tensors are [completions, tokens], and `mask` is 1 on the tokens that the policy chose."""

from collections.abc import Callable

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]
"""A function that sums a tensor over all ranks."""

Excess = Callable[[Tensor], Tensor]
"""A function from the completions' returns to how much each must lose for having failed."""


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Return each token's reward: the KL penalty at every token, plus the completion's score at its last."""
    return -beta * kl * mask + scores[:, None] * _last_token(mask)


def cap_failures(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float, excess: Excess) -> Tensor:
    """Push each failed completion's return below the honest ones: an empty one pays no KL, and could come out ahead."""
    rewards = rewards - excess(rewards.sum(1))[:, None] * _last_token(mask)
    # With gamma or lam below 1, the longer a completion, the less of its last reward reaches its start. So the returns
    # are compared there too, and the rest is charged to the first token, where no discount shrinks it.
    _, returns = gae(rewards, values, mask, gamma, lam)
    first = _first_token(mask)
    return rewards - excess((returns * first).sum(1))[:, None] * first


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Return generalized advantage estimates and the targets of the value function. Masked tokens are skipped."""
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
    """Return the mean and the variance over the unmasked tokens of all ranks."""
    count = total(mask.sum()).clamp(min=1)
    mean = total((x * mask).sum()) / count
    return mean, total(((x - mean) ** 2 * mask).sum()) / count


def whiten(x: Tensor, mask: Tensor, total: Total) -> Tensor:
    mean, variance = moments(x, mask, total)
    return (x - mean) * torch.rsqrt(variance + 1e-8) * mask


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor, total: Total) -> Tensor:
    """Return the share of the returns' variance that the values explain. With none it is NaN, which TRL doesn't log."""
    variance = moments(returns, mask, total)[1]
    return torch.where(variance > 1e-12, 1 - moments(returns - values, mask, total)[1] / variance, torch.nan)


def value_losses(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def _last_token(mask: Tensor) -> Tensor:
    return mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))


def _first_token(mask: Tensor) -> Tensor:
    return mask * (mask.cumsum(1) == 1)
