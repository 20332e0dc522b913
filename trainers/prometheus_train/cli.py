"""`prometheus-train`. Each command reads TRL's config conventions: `--config FILE` and `--any_key VALUE`."""

import argparse
import importlib
import importlib.util
import sys

from prometheus_reward import InputError
from prometheus_reward.runtime import console
from prometheus_train.exiting import exit_cleanly

# Each command has a module with `main(command, argv)`, imported only when it runs, and a summary for `--help`.
_COMMANDS = {
    "ppo": ("recipes.online", "online PPO with judge rewards"),
    "grpo": ("recipes.online", "TRL's GRPO with judge rewards"),
    "rloo": ("recipes.online", "TRL's RLOO with judge rewards"),
    "dpo": ("recipes.dpo", "DPO from pairs, or from prompts in judged rounds"),
    "synthesize": ("evaluator.synthesize", "write a judge's training data with a teacher model"),
    "sft": ("evaluator.sft", "fine-tune a grading expert, a comparing expert, or both"),
    "merge": ("evaluator.merge", "merge the two experts into one judge"),
    "distill": ("evaluator.distill", "train a judge that needs one forward pass"),
}


def program() -> None:
    """The entry point. Unlike `main`, it must be the last thing that the process does."""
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
