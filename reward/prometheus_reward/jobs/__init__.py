"""Long jobs over a user's rows: what each command does with them, and carrying on after a crash."""

from prometheus_reward.jobs.context import Context, listed
from prometheus_reward.jobs.operations import BestOfN, Compare, Operation, Pairs, Score
from prometheus_reward.jobs.run import Files, run
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.jobs.workspace import work_folder, workspace

__all__ = [
    "BestOfN",
    "Compare",
    "Context",
    "Files",
    "Operation",
    "Pairs",
    "Score",
    "Summary",
    "listed",
    "run",
    "work_folder",
    "workspace",
]
