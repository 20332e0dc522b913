"""The in-process engine, on transformers. Only this folder imports torch."""

from prometheus_reward.engines.local import cards
from prometheus_reward.engines.local.architectures import can_pack
from prometheus_reward.engines.local.engine import LocalEngine
from prometheus_reward.engines.local.loading import check_not_offloaded, load_weights, reading_weights
from prometheus_reward.engines.local.model_size import model_size

__all__ = ["LocalEngine", "can_pack", "cards", "check_not_offloaded", "load_weights", "model_size", "reading_weights"]
