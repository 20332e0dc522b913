"""Finding the best of n answers in n - 1 comparisons."""

from collections.abc import Mapping, Sequence

from prometheus_reward.judging.candidates import Match, copies, failures_in, without_winner
from prometheus_reward.results import Ranking, Verdict
from prometheus_reward.rows import MaybeAnswer


class Knockout:
    """One group's knockout. Players are indexes into its answers. Equal answers play as one, and failed ones don't."""

    def __init__(self, answers: Sequence[MaybeAnswer], unfit: Mapping[int, str]) -> None:
        # Sorted by text, so that the order in which they came doesn't decide who meets whom.
        seated = sorted(copies(answers, skip=unfit).items(), key=lambda item: (item[0].text, repr(item[0])))
        self._players = [indexes[0] for _, indexes in seated]
        self._failures = dict(unfit)
        self._error: str | None = None

    @property
    def matches(self) -> list[Match]:
        """Those of the coming round. Empty once the knockout is over."""
        return list(zip(self._players[::2], self._players[1::2], strict=False))

    def finish_round(self, verdicts: Mapping[Match, Verdict]) -> None:
        # A player who had no opponent goes first, so as to have one in the next round.
        advancing = self._players[2 * len(verdicts) :]
        self._failures |= failures_in(verdicts)
        for (a, b), verdict in verdicts.items():
            if any(verdict.failures):
                advancing += [player for player in (a, b) if player not in self._failures]
            elif verdict.p_a is None:
                self._error = verdict.error
            elif verdict.p_a == 0.5:  # Appeals lose a tie.
                advancing.append(a if len(verdict.appeals_a) <= len(verdict.appeals_b) else b)
            else:
                advancing.append(a if verdict.p_a > 0.5 else b)
        # After a match without a result, nobody can be called the best.
        self._players = [] if self._error else advancing

    @property
    def ranking(self) -> Ranking:
        if self._error:
            return Ranking(error=self._error, failures=self._failures)
        if not self._players:
            return without_winner(self._failures)
        return Ranking(best=self._players[0], failures=self._failures)
