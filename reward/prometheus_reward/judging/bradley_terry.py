"""The Bradley-Terry model: each player has a strength, and a beats b with the probability sigmoid(s_a - s_b)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Results = Mapping[tuple[int, int], float]
"""For two players that have met, numbered from 0, the probability that the first is the better."""

_LEAST_PROBABILITY = 1e-12  # A certain result would need infinite strengths.


def win_probabilities(players: int, results: Results) -> NDArray[np.float64]:
    """[a, b] is the probability that a beats b: the result if they have met, else what the fitted strengths predict."""
    probabilities = np.full((players, players), 0.5)
    if len(results) < players * (players - 1) // 2:
        from scipy.special import expit

        strengths = _fit_strengths(players, results)
        probabilities = expit(strengths[:, None] - strengths[None, :])
    for (a, b), p in results.items():
        probabilities[a, b], probabilities[b, a] = p, 1 - p
    return probabilities


def all_connected(players: int, results: Results) -> bool:
    """Whether a chain of results links every two players. Otherwise nothing says which of them is the better."""
    if len(results) == players * (players - 1) // 2:
        return True
    from scipy.sparse.csgraph import connected_components

    differences = _differences(players, results)
    return bool(connected_components(differences.T @ differences, return_labels=False) == 1)


def _fit_strengths(players: int, results: Results) -> NDArray[np.float64]:
    """By maximum likelihood."""
    from scipy.optimize import minimize
    from scipy.sparse.linalg import lsqr
    from scipy.special import expit, logit

    differences = _differences(players, results)
    p = np.clip(np.fromiter(results.values(), float), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    def loss_and_gradient(strengths: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        lead = differences @ strengths
        cross_entropy = p * np.logaddexp(0, -lead) + (1 - p) * np.logaddexp(0, lead)
        return cross_entropy.sum(), differences.T @ (expit(lead) - p)

    # Least squares on the logits is the answer already if the results fit the model exactly. That matters for a
    # near-certain judge, whose likelihood is too flat to find the answer from far away.
    start = lsqr(differences, logit(p), atol=1e-12, btol=1e-12)[0]
    options = {"ftol": 0, "gtol": 1e-9, "maxiter": 200}
    return np.asarray(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x)


def _differences(players: int, results: Results) -> Any:
    """The sparse matrix that turns strengths into s_a - s_b for each result."""
    from scipy.sparse import eye_array

    one_hot = eye_array(players, format="csr")
    return one_hot[[a for a, _ in results]] - one_hot[[b for _, b in results]]
