"""The discount on appeals: finding the sentences that talk to the judge, and judging an answer without them."""

from prometheus_reward.judging.appeals import discount
from prometheus_reward.judging.appeals.finder import AppealFinder

__all__ = ["AppealFinder", "discount"]
