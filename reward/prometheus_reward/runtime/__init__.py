"""Utilities for every layer: the background event loop, ranks, batching, the cache, digests, files and the console."""

from prometheus_reward.runtime import console, loop
from prometheus_reward.runtime.batching import Allowance, Batcher, Item, by_budget, in_batches
from prometheus_reward.runtime.cache import SHARED_BYTES, Cache, IsSound, Store, default_path, fits
from prometheus_reward.runtime.console import printable, stderr
from prometheus_reward.runtime.digests import digest, digest_of_files, key_of, short_digest
from prometheus_reward.runtime.files import atomic_write, write_json
from prometheus_reward.runtime.ranks import Ranks, on_rank_zero
