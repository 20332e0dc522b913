"""Small cases worked by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from prometheus_train.online.advantages import cap_group_advantages, excess_of_failures
from prometheus_train.ppo import algorithm


def alone(x):
    return x


def test_the_score_lands_on_the_last_token_and_kl_on_each():
    mask = tensor([[1.0, 1, 0], [1, 1, 1]])
    rewards = algorithm.token_rewards(tensor([1.0, 0.5]), tensor([[1.0, 2, 9], [0, -1, 1]]), mask, beta=0.1)
    assert_close(rewards, tensor([[-0.1, 0.8, 0], [0, 0.1, 0.4]]))


def test_gae():
    # The deltas are 0 + .9 * .6 - .5 = .04, 0 + .9 * .7 - .6 = .03 and 1 - .7 = .3; gamma * lambda is .45.
    rewards, values, mask = tensor([[0.0, 0, 1, 0]]), tensor([[0.5, 0.6, 0.7, 99]]), tensor([[1.0, 1, 1, 0]])
    advantages, returns = algorithm.gae(rewards, values, mask, gamma=0.9, lam=0.5)
    assert_close(advantages, tensor([[0.11425, 0.165, 0.3, 0]]))
    assert_close(returns, tensor([[0.61425, 0.765, 1, 0]]))


def test_by_default_the_reward_reaches_the_first_token_whole_across_masked_ones():
    advantages, _ = algorithm.gae(tensor([[0.0, 0, 1]]), tensor([[0.2, 99, 0.9]]), tensor([[1.0, 0, 1]]), 1, 1)
    assert_close(advantages, tensor([[0.8, 0, 0.1]]))


def test_whitening_and_explained_variance_ignore_padding():
    x, mask = tensor([[1.0, 3, 99]]), tensor([[1.0, 1, 0]])
    assert_close(algorithm.whiten(x, mask, alone), tensor([[-1.0, 1, 0]]))
    assert algorithm.explained_variance(tensor([[1.5, 2.5, 0]]), x, mask, alone) == pytest.approx(0.75)


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    losses = algorithm.value_losses(tensor([0.1, 0.9, -0.5]), torch.zeros(3), torch.ones(3), cliprange=0.2)
    assert_close(losses, 0.5 * tensor([0.81, 0.64, 2.25]))


def numbers(count):
    return st.lists(st.floats(-5, 5), min_size=count, max_size=count).map(tensor)


@given(numbers(9), numbers(9), numbers(3), st.permutations(range(3)), st.floats(0, 1), st.floats(0, 1))
def test_a_failure_returns_less_than_any_honest_completion(kl, values, scores, lengths, gamma, lam):
    def excess(returns):
        return excess_of_failures(returns, tensor([True, False, False]), counted=tensor([True] * 3))

    mask, values = torch.ones(3, 3).tril()[lengths], values.view(3, 3)
    rewards = algorithm.token_rewards(scores, kl.view(3, 3), mask, beta=0.5)
    capped = algorithm.cap_failures(rewards, values, mask, gamma, lam, excess)
    _, returns = algorithm.gae(capped, values, mask, gamma, lam)
    assert capped[0].sum() < capped[1:].sum(1).min()
    assert returns[0, 0] < returns[1:, 0].min()
    assert_close(capped[1:], rewards[1:])


def test_a_groups_failures_come_last_and_tie_if_it_has_nothing_else():
    advantages = tensor([[2.0, -0.5, -1.5, 0], [-2, 1.5, 0.5, 0], [1, -1, 0, 0], [0, 0, 0, 0]])
    failed = tensor([[1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]]).bool()
    scored = tensor([[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]]).bool()
    expected = tensor([[-0.34, 0.67, -0.33, 0], [-2, 1.5, 0.5, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    assert_close(cap_group_advantages(advantages, failed, scored), expected)
