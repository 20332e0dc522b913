"""The in-process engine, on transformers. Only this folder and `private_names.py` import torch."""

from prometheus_reward.engines.local import gpus
from prometheus_reward.engines.local.architectures import can_pack
from prometheus_reward.engines.local.loading import check_not_offloaded, load_weights, model_size, reading_weights
from prometheus_reward.engines.local.local_engine import LocalEngine
