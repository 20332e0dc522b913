"""What every layer needs and no layer owns: the background loop, ranks, batching, the cache and files."""

from prometheus_reward.runtime import console, loop
from prometheus_reward.runtime.batching import by_budget
from prometheus_reward.runtime.cache import SHARED_BYTES, Cache, Store, default_path, key_of
from prometheus_reward.runtime.console import stderr
from prometheus_reward.runtime.ranks import Ranks

__all__ = [
    "SHARED_BYTES",
    "Cache",
    "Ranks",
    "Store",
    "by_budget",
    "console",
    "default_path",
    "key_of",
    "loop",
    "stderr",
]
