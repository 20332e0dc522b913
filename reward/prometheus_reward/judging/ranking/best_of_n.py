"""Finding the best of a prompt's candidates by grades or by a knockout, and those that are copies or have failed."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, get_args

from prometheus_reward.errors import InputError
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import Conversation, MaybeAnswer

Method = Literal["absolute", "pairwise"]
Match = tuple[int, int]
"""Two answers to compare, as indexes into their group's answers."""

MAX_CANDIDATES = 4096


def check_method(method: str) -> None:
    if method not in get_args(Method):
        raise InputError(f"`method` must be 'absolute' or 'pairwise', not {method!r}.")


def copies(answers: Sequence[MaybeAnswer], skip: Collection[int] = ()) -> dict[Conversation, list[int]]:
    """Return the indexes of each distinct answer's copies. White space around an answer makes no difference."""
    indexes: dict[Conversation, list[int]] = {}
    for i, answer in enumerate(answers):
        if i not in skip and isinstance(answer, Conversation):
            indexes.setdefault(answer.stripped(), []).append(i)
    return indexes


def distinct(answers: Sequence[MaybeAnswer]) -> list[int]:
    """Return the index of each distinct answer's first occurrence."""
    return [indexes[0] for indexes in copies(answers).values()]


def failures_in(verdicts: Mapping[Match, Verdict]) -> dict[int, str]:
    """Return the candidates that broke a rule or that the judge couldn't read, each with the reason."""
    failures = {}
    for match, verdict in verdicts.items():
        for candidate, cause in zip(match, verdict.failures, strict=True):
            if cause:
                failures[candidate] = cause
    return failures


def rank_by_grades(grades: Sequence[Grade]) -> Ranking:
    failures = {i: cause for i, grade in enumerate(grades) if (cause := grade.error or grade.rule)}
    for grade in grades:
        if grade.blame == "judge":  # That candidate may well be the best.
            return Ranking(error=grade.error, failures=failures)
    if len(failures) == len(grades):
        return without_winner(failures)
    rewards = [grade.reward for grade in grades]
    judged = {i: reward for i, reward in enumerate(rewards) if reward is not None}
    # An answer that broke a rule comes after every honest one. In a tie, the answer with more appeals loses.
    order = sorted(judged, key=lambda i: (i in failures, -judged[i], len(grades[i].appeals)))
    return Ranking(order[0], rewards, order, failures=failures)


def without_winner(failures: dict[int, str]) -> Ranking:
    cause = next(iter(failures.values()), "the list is empty")
    # Summaries count errors by the part before the colon, so a cause without one gets a prefix.
    error = cause if ":" in cause else f"no usable candidate: {cause}"
    return Ranking(error=error, failures=failures)


class Knockout:
    """One group's knockout. Players are indexes into its answers. Equal answers play as one, and failed ones don't."""

    def __init__(self, answers: Sequence[MaybeAnswer], unfit: Mapping[int, str]) -> None:
        # Answers are sorted by text, so that the order in which they came doesn't decide who meets whom.
        seated = sorted(copies(answers, skip=unfit).items(), key=lambda item: (item[0].text, repr(item[0])))
        self._players = [indexes[0] for _, indexes in seated]
        self._failures = dict(unfit)
        self._error: str | None = None

    @property
    def matches(self) -> list[Match]:
        """The matches of the next round. There are none once the knockout is over."""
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
            elif verdict.p_a == 0.5:  # The answer with more appeals loses a tie.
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
