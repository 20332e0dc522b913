"""Everything that changes weights."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_train.ppo import PPOConfig, PPOTrainer
    from prometheus_train.safeguards import GRPOConfig, GRPOTrainer, RLOOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer", "RLOOTrainer"]
_FOLDER_OF = {
    "GRPOConfig": "safeguards",
    "GRPOTrainer": "safeguards",
    "RLOOTrainer": "safeguards",
    "PPOConfig": "ppo",
    "PPOTrainer": "ppo",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `prometheus-train --help` doesn't wait for torch."""
    if name not in _FOLDER_OF:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_FOLDER_OF[name]}"), name)
