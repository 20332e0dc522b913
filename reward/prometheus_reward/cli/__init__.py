"""`prometheus-reward`. Heavy imports wait until a command runs, so that `--help` is quick."""

import typer

from prometheus_reward.cli.flags import StrictCommand
from prometheus_reward.cli.judging_commands import audit, best_of_n, compare, pairs, score, versus
from prometheus_reward.cli.serving_commands import serve, serve_rewards
from prometheus_reward.runtime import console

app = typer.Typer(
    help="Rewards and preference labels from a Prometheus 2 judge.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (score, compare, best_of_n, pairs, audit, versus, serve_rewards):
    app.command(cls=StrictCommand)(command)
app.command(cls=StrictCommand, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)


def main() -> None:
    with console.command():
        app(prog_name="prometheus-reward")
