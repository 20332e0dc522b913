"""Everything that changes weights."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_train.ppo.config import PPOConfig
    from prometheus_train.ppo.trainer import PPOTrainer
    from prometheus_train.safeguards import GRPOTrainer, RLOOTrainer

__all__ = ["GRPOTrainer", "PPOConfig", "PPOTrainer", "RLOOTrainer"]
_MODULES = {
    "GRPOTrainer": "safeguards",
    "RLOOTrainer": "safeguards",
    "PPOConfig": "ppo.config",
    "PPOTrainer": "ppo.trainer",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `prometheus-train --help` doesn't wait for torch."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
