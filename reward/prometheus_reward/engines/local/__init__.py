"""The in-process engine, on transformers. Only this folder imports torch."""

from prometheus_reward.engines.local.engine import LocalEngine
from prometheus_reward.engines.local.packed import can_pack

__all__ = ["LocalEngine", "can_pack"]
