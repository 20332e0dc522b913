"""Storing finished work in SQLite, under a key made of everything that decides it."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
import platformdirs
from filelock import FileLock

from prometheus_reward.errors import JudgeError
from prometheus_reward.runtime.batching import in_batches
from prometheus_reward.runtime.digests import key_of

FORMAT_VERSION = 1
SHARED_BYTES = 2 * 2**30
_KEYS_PER_QUERY = 500
_APPLICATION_ID = 0x50526577  # Release 0.2.0 and earlier ones set none.
_ANY_ENTRY = "SELECT 1 FROM entries LIMIT 1"

IsSound = Callable[[Any], bool]
"""A check that a stored value is undamaged."""


def _anything(value: Any) -> bool:
    return True


class Store:
    """One SQLite file. With `max_bytes`, the oldest entries make way for new ones."""

    def __init__(self, path: Path, max_bytes: int | None = None) -> None:
        self.path, self._max_bytes, self._lock = path, max_bytes, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # Critiques and samples quote the user's data.
        # SQLite doesn't wait for a lock when it switches to WAL, so processes that start together take turns.
        with FileLock(f"{path}.lock"), self._locked():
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
            if self._db.execute(_ANY_ENTRY).fetchone() is None:
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            self.is_from_earlier_release = self._pragma("application_id") != _APPLICATION_ID

    def get(self, keys: Sequence[bytes], is_sound: IsSound = _anything) -> dict[bytes, Any]:
        """Return the stored values by key. A damaged one is left out, so that it is computed again and replaced."""
        found: dict[bytes, Any] = {}
        with self._locked():
            for some in in_batches(keys, _KEYS_PER_QUERY):
                query = f"SELECT key, CAST(value AS BLOB) FROM entries WHERE key IN ({','.join('?' * len(some))})"
                for key, text in self._db.execute(query, some):
                    with suppress(orjson.JSONDecodeError):
                        found[key] = orjson.loads(text)
        return {key: value for key, value in found.items() if is_sound(value)}

    def put(self, entries: Mapping[bytes, Any]) -> None:
        if not entries:
            return
        with self._locked(), self._db:
            rows = [(key, orjson.dumps(value)) for key, value in entries.items()]
            self._db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)
            while self._max_bytes is not None and self._bytes() > self._max_bytes:
                if not self._evict_oldest():
                    break

    def is_empty(self) -> bool:
        with self._locked():
            return self._db.execute(_ANY_ENTRY).fetchone() is None

    def close(self) -> None:
        with self._locked():
            self._db.close()

    def _evict_oldest(self) -> int:
        return self._db.execute("DELETE FROM entries WHERE rowid < (SELECT min(rowid) FROM entries) + 64").rowcount

    def _bytes(self) -> int:
        return (self._pragma("page_count") - self._pragma("freelist_count")) * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Admit one thread at a time, and turn SQLite's errors into messages that say what to do."""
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
    """The finished work of one model's weights, in a job's own store and in the size-limited one that jobs share."""

    def __init__(self, identity: str = "", *, job: Store | None = None, shared: Store | None = None) -> None:
        self.hits = 0
        self._prefix = key_of(identity)
        self._job = job
        self._shared = shared
        self.stores_work = job is not None or shared is not None

    def get(self, keys: Sequence[bytes], is_sound: IsSound = _anything) -> dict[bytes, Any]:
        stored_keys = [self._prefix + key for key in keys]
        found = self._job.get(stored_keys, is_sound) if self._job else {}
        if self._shared:
            from_other_jobs = self._shared.get([key for key in stored_keys if key not in found], is_sound)
            if self._job:  # The job keeps its own copy, which eviction can't reach.
                self._job.put(from_other_jobs)
            found |= from_other_jobs
        self.hits += len(found)
        return {key.removeprefix(self._prefix): value for key, value in found.items()}

    def put(self, entries: Mapping[bytes, Any], *, shared: bool = True) -> None:
        stored = {self._prefix + key: value for key, value in entries.items()}
        if self._job:
            self._job.put(stored)
        if self._shared and shared:
            self._shared.put(stored)


def default_path() -> Path:
    named = os.environ.get("PROMETHEUS_REWARD_CACHE")
    return Path(named) if named else platformdirs.user_cache_path("prometheus-reward") / "cache.sqlite"


def fits(value: Any, shape: Any) -> bool:
    """Return whether JSON data has a shape.

    A shape is a type, `[shape]` for a list of any length, a tuple of shapes for a fixed list, or a dict of shapes.
    """
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(fits(value.get(name), each) for name, each in shape.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(each, shape[0]) for each in value)
    if isinstance(shape, tuple):
        return isinstance(value, list) and len(value) == len(shape) and all(map(fits, value, shape))
    if shape is float:
        return type(value) in (int, float)
    return isinstance(value, shape)
