"""A job's work folder beside its output, which holds the finished work, and the output until it is complete."""

import hashlib
import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from prometheus_reward.errors import InputError
from prometheus_reward.runtime import SHARED_BYTES, Store, atomic_write, default_path, digest_of_files, key_of, loop


class _FolderInUse(InputError):
    """Another job holds the folder's lock."""


@dataclass(frozen=True)
class Workspace:
    store: Store
    draft: Path | None
    """Where to write the output. None for standard output."""


@contextmanager
def workspace(
    source: str, output: str, settings: object, overwrite: bool, cache: str | Path | None
) -> Iterator[Workspace]:
    """Yield a store for a job's work and a draft of its output, which gets its real name only if the block succeeds.

    `settings` is everything but the input that decides the output. A receipt in `cache` records that this job wrote
    this output, so that the same job, and no other, may write it again.
    """
    origin = Path(source).expanduser()
    job = [settings, str(origin.resolve())]
    if origin.is_file():
        job += [origin.stat().st_size, origin.stat().st_mtime_ns]
    if output == "-":
        with _work_folder_for_stdout(cache, key_of(job).hex()) as store:
            yield Workspace(store, None)
        return

    path = Path(output).expanduser()
    receipt_store = None
    if cache is not None and source != "-":
        receipt_store = Store(Path(cache).expanduser(), SHARED_BYTES)

    def check_may_write() -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if overwrite or not path.exists():
            return
        if origin.exists() and path.samefile(origin):
            raise InputError(f"{path} is the input. Choose another output, or pass --overwrite.")
        if not (receipt_store and receipt_store.get([_receipt(job, path)])):
            raise InputError(f"{path} exists and isn't from this job. Choose another output, or pass --overwrite.")

    check_may_write()
    folder = path.with_name(f"{path.name}.partial")
    with work_folder(folder) as store, atomic_write(path, draft_folder=folder) as draft:
        yield Workspace(store, draft)
        if receipt_store:
            receipt_store.put({_receipt(job, draft): True})
        check_may_write()  # Another file may have appeared there while the job ran.


@contextmanager
def work_folder(folder: Path) -> Iterator[Store]:
    """Lock `folder` and yield a store in it. The folder is removed afterwards, unless there is work to resume."""
    has_other_files = folder.is_dir() and any(folder.iterdir()) and not (folder / "lock").exists()
    if folder.is_file() or has_other_files:
        raise InputError(f"{folder} is in the way of this job's working folder. Move it, or choose another output.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock", preserve_lock_file=True).acquire(timeout=0)
    except Timeout:
        raise _FolderInUse(f"Another job is at work in {folder}. Wait for it, or choose another output.") from None
    with lock:
        with closing(Store(folder / "work.sqlite")) as store:
            try:
                yield store
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    loop.finish_shielded_work()
                # After a closed pipe, as with `| head`, nobody wants the rest.
                if isinstance(error, BrokenPipeError) or store.is_empty():
                    shutil.rmtree(folder, ignore_errors=True)
                raise
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _work_folder_for_stdout(cache: str | Path | None, name: str) -> Iterator[Store]:
    """Yield a store for a job that writes to standard output. Its folder is beside the cache."""
    parent = default_path().parent / "jobs"
    was_begun_there = (parent / f"{name}-0").exists()
    if cache is not None and not was_begun_there:
        parent = Path(cache).expanduser().parent / "jobs"
    to_tidy = [parent, *(folder for folder in parent.parents if not folder.exists())]
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, to_tidy)
        # Equal pipelines may run side by side, so each takes the first numbered folder that no other has.
        for number in itertools.count():
            with suppress(_FolderInUse):
                store = stack.enter_context(work_folder(parent / f"{name}-{number}"))
                break
        yield store


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _receipt(job: object, path: Path) -> bytes:
    return key_of(["output of", job], digest_of_files([path], algorithm=hashlib.sha256))
