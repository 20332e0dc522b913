"""Rewards over HTTP, in OpenRLHF's protocol."""

from prometheus_reward.integrations.openrlhf.query_reader import QueryReader
from prometheus_reward.integrations.openrlhf.reward_server import ROUTE, RewardServer
