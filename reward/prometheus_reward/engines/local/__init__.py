"""The in-process engine, on transformers. Only this folder imports torch."""

from prometheus_reward.engines.local.architectures import can_pack
from prometheus_reward.engines.local.engine import LocalEngine

__all__ = ["LocalEngine", "can_pack"]
