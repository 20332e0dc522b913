"""Everything that changes weights."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_train.online import GRPOConfig, GRPOTrainer, RLOOTrainer
    from prometheus_train.ppo import PPOConfig, PPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer", "RLOOTrainer"]
_FOLDER_OF = {
    "GRPOConfig": "online",
    "GRPOTrainer": "online",
    "RLOOTrainer": "online",
    "PPOConfig": "ppo",
    "PPOTrainer": "ppo",
}
# Checkpoints of release 0.2.0 pickled their `GRPOConfig` under this module's name, in training_args.bin.
sys.modules[f"{__name__}.safeguards"] = sys.modules[f"{__name__}.safeguards.config"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `prometheus-train --help` doesn't wait for torch."""
    if name not in _FOLDER_OF:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_FOLDER_OF[name]}"), name)
