"""Estimating each answer's chance to beat the others of its group, from a number of comparisons that is linear in n.

Answers that haven't met get the probability that a Bradley-Terry model predicts from the matches that were played.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prometheus_reward.judging.ranking.best_of_n import Match, copies, failures_in
from prometheus_reward.results import Verdict
from prometheus_reward.rows import MaybeAnswer
from prometheus_reward.runtime import short_digest

_MAX_ROUND_ROBIN = 9
"""Up to this many players all meet. A larger group gets four matches for each player, as 9 do."""
_FIRST_ROUND_STEPS = (1, 3)  # The players sit in a circle, and each meets those that are this many seats further on.
_ROUNDS = 3
_LEAST_PROBABILITY = 1e-12  # A certain result would need infinite strengths.

_Results = Mapping[tuple[int, int], float]
"""For each two players that have met, numbered from 0, the probability that the first is the better."""


class Tournament:
    """One group's tournament. Equal answers play as one, and failed ones don't play.

    In a large group the first round pairs players by chance. Each later round pairs those that are closest in the
    standings so far, since a result between far-apart players says little about the order.
    """

    def __init__(self, answers: Sequence[MaybeAnswer], unfit: Mapping[int, str]) -> None:
        self.failures = dict(unfit)
        """The rule or the error of each failed answer, by its index."""
        self.verdicts: dict[Match, Verdict] = {}
        self.error: str | None = None
        """Why the tournament has no win rates, if it failed."""
        self._size = len(answers)
        # Seats go by a digest, which depends neither on the answers' order nor on how their text begins.
        seated = sorted(copies(answers, skip=unfit).items(), key=lambda item: short_digest(repr(item[0]).encode()))
        self._copies = {indexes[0]: indexes for _, indexes in seated}
        self._first_verdicts: dict[tuple[int, int], Verdict] = {}  # The key is an answer's index and its side.
        self._rounds_played = 0
        self.matches = self._next_matches()
        """The matches of the next round. There are none once the tournament is over."""

    @property
    def players(self) -> list[int]:
        """The first index of each distinct answer that hasn't failed."""
        return [player for player in self._copies if player not in self.failures]

    def finish_round(self, verdicts: Mapping[Match, Verdict]) -> None:
        if not self.matches:
            return
        self.verdicts.update(verdicts)
        for match, verdict in verdicts.items():
            for side, player in enumerate(match):
                for index in self._copies[player]:
                    self._first_verdicts.setdefault((index, side), verdict)
        self._rounds_played += 1
        for player, cause in failures_in(verdicts).items():
            self.fail(player, cause)
        self.error = next((verdict.error for verdict in verdicts.values() if verdict.blame == "judge"), None)
        self.matches = [] if self.error else self._next_matches()
        if not (self.matches or self.error or _all_connected(len(self.players), self._results())):
            self.error = next(verdict.error for verdict in self.verdicts.values() if verdict.error)

    def fail(self, player: int, cause: str) -> None:
        self.failures.update(dict.fromkeys(self._copies[player], cause))

    def win_rates(self) -> dict[int, float]:
        """Return each answer's mean probability of beating the others. A failed one has none, and always loses."""
        players = self.players
        counts = np.array([len(self._copies[player]) for player in players])
        wins = self._win_probabilities() @ counts - 0.5 + len(self.failures)  # The 0.5 is a player's tie with itself.
        rates = wins / (self._size - 1)
        return {i: rate for player, rate in zip(players, rates.tolist(), strict=True) for i in self._copies[player]}

    def verdict_of(self, index: int) -> tuple[Verdict, int] | None:
        """Return a verdict on this answer or a copy, and the answer's side: 0 (A) if it ever was A, else 1 (B)."""
        for side in (0, 1):
            if verdict := self._first_verdicts.get((index, side)):
                return verdict, side
        return None

    def appeals_of(self, index: int) -> list[str]:
        verdict, side = self.verdict_of(index) or (Verdict(), 0)
        return verdict.appeals_of(side)

    def _next_matches(self) -> list[Match]:
        players = self.players
        if len(players) <= _MAX_ROUND_ROBIN:
            return list(self._unplayed(itertools.combinations(players, 2)))
        if self._rounds_played == 0:
            circle = players + players
            return [(player, circle[seat + step]) for seat, player in enumerate(players) for step in _FIRST_ROUND_STEPS]
        if self._rounds_played == _ROUNDS:
            return []
        standings = [players[seat] for seat in np.argsort(-self._win_probabilities().sum(axis=1), kind="stable")]
        playoffs = self._playoffs(standings)
        others = (match for match in _closest_first(standings) if match not in playoffs)
        return list(itertools.islice(self._unplayed(itertools.chain(playoffs, others)), len(players)))

    def _playoffs(self, standings: list[int]) -> list[Match]:
        """Pair the unbeaten with each other, and the winless too. No fit can order them from equally sure verdicts."""
        winners, losers = set(), set()
        for (a, b), verdict in self.verdicts.items():
            if verdict.p_a is not None:
                winner, loser = (a, b) if verdict.p_a >= 0.5 else (b, a)
                winners.add(winner)
                losers.add(loser)
        unbeaten = [player for player in standings if player not in losers]
        winless = [player for player in standings if player not in winners and player in losers]
        limit = len(standings) // 4  # Each of the two sets gets a quarter of the round, which leaves half for the rest.
        return [match for few in (unbeaten, winless) for match in itertools.islice(_closest_first(few), limit)]

    def _unplayed(self, matches: Iterator[Match]) -> Iterator[Match]:
        return ((a, b) for a, b in matches if (a, b) not in self.verdicts and (b, a) not in self.verdicts)

    def _results(self) -> _Results:
        """Return the results so far, with each player numbered by its position in `players`."""
        seats = {player: seat for seat, player in enumerate(self.players)}
        return {
            (seats[a], seats[b]): verdict.p_a
            for (a, b), verdict in self.verdicts.items()
            if a in seats and b in seats and verdict.p_a is not None
        }

    def _win_probabilities(self) -> NDArray[np.float64]:
        """Return the probability [a, b] that a beats b: the result if they have met, else the model's prediction."""
        players, results = len(self.players), self._results()
        probabilities = np.full((players, players), 0.5)
        if len(results) < players * (players - 1) // 2:
            from scipy.special import expit

            strengths = _fit_strengths(players, results)
            probabilities = expit(strengths[:, None] - strengths[None, :])
        for (a, b), p in results.items():
            probabilities[a, b], probabilities[b, a] = p, 1 - p
        return probabilities


def _closest_first(standings: list[int]) -> Iterator[Match]:
    """Yield every pair of players, starting with neighbours in the standings."""
    for distance in range(1, len(standings)):
        yield from zip(standings, standings[distance:], strict=False)


def _all_connected(players: int, results: _Results) -> bool:
    """Return whether a chain of results links every two players. Otherwise nothing says which is the better."""
    if len(results) == players * (players - 1) // 2:
        return True
    from scipy.sparse.csgraph import connected_components

    differences = _differences(players, results)
    return bool(connected_components(differences.T @ differences, return_labels=False) == 1)


def _fit_strengths(players: int, results: _Results) -> NDArray[np.float64]:
    """Return the players' Bradley-Terry strengths, fitted by maximum likelihood."""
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


def _differences(players: int, results: _Results) -> Any:
    """Return the sparse matrix that turns strengths into s_a - s_b for each result."""
    from scipy.sparse import eye_array

    one_hot = eye_array(players, format="csr")
    return one_hot[[a for a, _ in results]] - one_hot[[b for _, b in results]]
