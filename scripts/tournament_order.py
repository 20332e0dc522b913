"""How often a pairwise reward puts two of a group's completions in the wrong order, with simulated judges.

python scripts/tournament_order.py

Each completion has a true quality, drawn evenly from 1 to 5. A judge turns a's lead over b into the probability that a
is better. The column for all against all shows what the judge's own noise leaves possible.
"""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.special import expit

from prometheus_reward import Verdict
from prometheus_reward.judging import Tournament
from prometheus_reward.rows import Conversation

GROUPS = 200
JUDGES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "Consistent": lambda lead, noise: expit(lead),
    "Near-certain": lambda lead, noise: expit(20 * lead),
    "Always 0.999 sure": lambda lead, noise: np.where(lead > 0, 0.999, 0.001),
    "Position bias of 2": lambda lead, noise: (expit(lead + 2) + expit(lead - 2)) / 2,
    "Noise of 1": lambda lead, noise: expit(lead + noise),
}


def tournament_rewards(p_first: np.ndarray) -> np.ndarray:
    tournament = Tournament([Conversation.assistant(str(i)) for i in range(len(p_first))], unfit={})
    while tournament.matches:
        tournament.finish_round({match: Verdict(p_first[match]) for match in tournament.matches})
    rates = tournament.win_rates()
    return np.array([rates[i] for i in range(len(p_first))])


def inverted_shares(judge: Callable[[np.ndarray, np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """The mean share of pairs in the wrong order: in our tournament, and with all against all."""
    random, shares = np.random.default_rng(0), []
    for _ in range(GROUPS):
        quality = random.uniform(1, 5, size)
        lead = quality[:, None] - quality[None, :]
        noise = np.triu(random.normal(size=(size, size)), 1)
        p_first = judge(lead, noise - noise.T)
        both_ways = (tournament_rewards(p_first), p_first.sum(axis=1))
        shares.append([np.mean((rewards[:, None] <= rewards[None, :])[lead > 0]) for rewards in both_ways])
    return np.mean(shares, axis=0)


if __name__ == "__main__":
    print("| Judge | Group | Tournament | All against all |\n|---|---|---|---|")
    for name, size in itertools.product(JUDGES, (16, 64)):
        tournament, all_against_all = inverted_shares(JUDGES[name], size)
        print(f"| {name} | {size} | {tournament:.2%} | {all_against_all:.2%} |", flush=True)
