"""Keeps a rank that has finished from being aborted as it exits.

A gloo thread frees a collective's tensors after the caller has moved on, and needs the GIL for it. If Python has begun
to tear itself down by then, it kills the thread inside a C++ destructor, and the process dies of SIGABRT.

`destroy_process_group` doesn't prevent that: the threads live as long as anything refers to the group, as DDP models
and some of torch's own default arguments do. So a gloo rank skips the teardown. It waits for no other rank, and
therefore can't hang if one has failed.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_reward.runtime import Ranks


@contextmanager
def exit_cleanly() -> Iterator[None]:
    """Put it around a whole program: how the block ends settles the exit status, whatever follows."""
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.code, int):
            _skip_teardown_under_gloo(stop.code)
        raise
    _skip_teardown_under_gloo(0)


def _skip_teardown_under_gloo(status: int) -> None:
    if Ranks().size == 1:
        return
    import torch.distributed

    from prometheus_train.internals import run_exit_handlers

    if "gloo" in torch.distributed.get_backend_config():
        # Python first joins its threads, and then calls the newest handler.
        atexit.register(_exit, status, run_exit_handlers)


def _exit(status: int, run_exit_handlers: Callable[[], None]) -> None:
    """Do what is left of a normal exit, except for the teardown."""
    atexit.unregister(_exit)
    run_exit_handlers()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
