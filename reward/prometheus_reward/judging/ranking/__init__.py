"""Ordering a prompt's answers from their grades or comparisons. Nothing here asks the judge."""

from prometheus_reward.judging.ranking.best_of_n import (
    MAX_CANDIDATES,
    Knockout,
    Match,
    Method,
    check_method,
    distinct,
    failures_in,
    rank_by_grades,
    without_winner,
)
from prometheus_reward.judging.ranking.tournament import Tournament
