"""Rewards over HTTP, in OpenRLHF's protocol."""

from prometheus_reward.integrations.openrlhf.queries import QueryReader
from prometheus_reward.integrations.openrlhf.server import ROUTE, RewardServer

__all__ = ["ROUTE", "QueryReader", "RewardServer"]
