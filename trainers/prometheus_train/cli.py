"""The `prometheus-train` program. Its commands take settings as TRL's do: `--config FILE` and `--any_key VALUE`."""

import argparse
import atexit
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_reward import InputError
from prometheus_reward.runtime import Ranks, console

# Each command has a module with `main(command, argv)`, imported only when it runs, and a summary for `--help`.
_COMMANDS = {
    "ppo": ("recipes.online", "online PPO with judge rewards"),
    "grpo": ("recipes.online", "TRL's GRPO with judge rewards"),
    "rloo": ("recipes.online", "TRL's RLOO with judge rewards"),
    "dpo": ("recipes.dpo", "DPO from pairs, or from prompts in judged rounds"),
    "synthesize": ("judge_training.synthesize", "write a judge's training data with a teacher model"),
    "sft": ("judge_training.sft", "fine-tune a grading expert, a comparing expert, or both"),
    "merge": ("judge_training.merge", "merge the two experts into one judge"),
    "distill": ("judge_training.distill", "train a judge that needs one forward pass"),
}


def program() -> None:
    """Run a command as the last thing that the process does. To run one within a longer program, call `main`."""
    with exit_cleanly():
        main()


def main() -> None:
    parser = argparse.ArgumentParser("prometheus-train", epilog="COMMAND --help lists a command's keys.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(sys.argv[1:2]).command
    module, _ = _COMMANDS[command]
    with console.command():
        if importlib.util.find_spec("trl") is None:
            raise InputError("Training needs TRL. Install prometheus-reward with its `train` extra.")
        importlib.import_module(f"prometheus_train.{module}").main(command, sys.argv[2:])


@contextmanager
def exit_cleanly() -> Iterator[None]:
    """Wrap a whole program, so that how the block ends decides the exit status of a rank that uses gloo.

    A gloo thread frees a collective's tensors after the caller has moved on, and needs the GIL for it. If Python has
    begun to tear itself down by then, it kills the thread inside a C++ destructor, and the process dies of SIGABRT.

    `destroy_process_group` doesn't prevent that: the threads live as long as anything refers to the group, as DDP
    models and some of torch's own default arguments do. So a gloo rank skips the teardown. It waits for no other rank,
    and therefore can't hang if one has failed.
    """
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
