"""The judge's reward for other trainers than TRL's: `verl`, `verl_manager` and `openrlhf`. Import each by its name."""

from prometheus_reward.integrations.labels import with_label

__all__ = ["with_label"]
