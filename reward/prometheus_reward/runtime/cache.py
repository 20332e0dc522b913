"""Finished work in SQLite, by a key made of everything that decides it."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import platformdirs
import xxhash
from filelock import FileLock

from prometheus_reward.errors import JudgeError

FORMAT_VERSION = 1
SHARED_BYTES = 2 * 2**30
_KEYS_A_QUERY = 500


def default_path() -> Path:
    named = os.environ.get("PROMETHEUS_REWARD_CACHE")
    return Path(named) if named else platformdirs.user_cache_path("prometheus-reward") / "cache.sqlite"


def key_of(settings: object, content: bytes = b"") -> bytes:
    return xxhash.xxh3_128_digest(orjson.dumps(settings, default=str) + content)


class Store:
    """One SQLite file. With `max_bytes`, the oldest entries make way for new ones."""

    def __init__(self, path: Path, max_bytes: int | None = None) -> None:
        self.path, self._max_bytes, self._lock = path, max_bytes, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # Critiques and samples quote the user's data.
        # SQLite doesn't wait for a lock when it switches to WAL, so processes that start together take turns.
        with FileLock(f"{path}.lock"), self._guarded():
            self._db = sqlite3.connect(path, timeout=120, check_same_thread=False)
            if self._pragma("user_version") > FORMAT_VERSION:
                raise JudgeError(f"A newer prometheus-reward wrote {path}. Upgrade, or use another cache.")
            self._db.executescript(
                f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                CREATE TABLE IF NOT EXISTS entries (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
                PRAGMA user_version = {FORMAT_VERSION};
                """
            )

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        found: dict[bytes, Any] = {}
        with self._guarded():
            for start in range(0, len(keys), _KEYS_A_QUERY):
                some = keys[start : start + _KEYS_A_QUERY]
                rows = self._db.execute(f"SELECT * FROM entries WHERE key IN ({','.join('?' * len(some))})", some)
                found.update((key, orjson.loads(value)) for key, value in rows)
        return found

    def put(self, entries: Mapping[bytes, Any]) -> None:
        if not entries:
            return
        with self._guarded(), self._db:
            rows = [(key, orjson.dumps(value)) for key, value in entries.items()]
            self._db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)
            while self._max_bytes is not None and self._bytes() > self._max_bytes and self._evict_oldest():
                pass

    def is_empty(self) -> bool:
        with self._guarded():
            return self._db.execute("SELECT 1 FROM entries LIMIT 1").fetchone() is None

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    def _evict_oldest(self) -> int:
        return self._db.execute("DELETE FROM entries WHERE rowid < (SELECT min(rowid) FROM entries) + 64").rowcount

    def _bytes(self) -> int:
        return (self._pragma("page_count") - self._pragma("freelist_count")) * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            raise JudgeError(
                f"Can't use {self.path}: {error}. If the disk is full, free some space and run the same command "
                "again: finished work is kept."
            ) from error
        except sqlite3.DatabaseError as error:
            raise JudgeError(f"{self.path} is damaged or isn't a cache ({error}). Move it away.") from error


class Cache:
    """One model's finished work: all of a job's own, and what jobs share within a size limit."""

    def __init__(self, identity: str = "", *, job: Store | None = None, shared: Store | None = None) -> None:
        self._prefix, self._job = key_of(identity), job
        self._stores = [store for store in (job, shared) if store is not None]
        self.hits = 0

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        found: dict[bytes, Any] = {}
        for depth, store in enumerate(self._stores):
            entries = store.get([self._prefix + key for key in keys if key not in found])
            if depth:  # The job keeps its own copy, which eviction can't reach.
                self._stores[0].put(entries)
            found.update((key.removeprefix(self._prefix), value) for key, value in entries.items())
        self.hits += len(found)
        return found

    def put(self, entries: Mapping[bytes, Any], *, shared: bool = True) -> None:
        for store in self._stores if shared else filter(None, [self._job]):
            store.put({self._prefix + key: value for key, value in entries.items()})
