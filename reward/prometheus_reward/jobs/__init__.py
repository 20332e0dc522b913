"""Long jobs over a user's rows: what each command does with them, and resuming after a crash."""

from prometheus_reward.jobs.context import Context, Operation, listed
from prometheus_reward.jobs.operations import BestOfN, Compare, Score
from prometheus_reward.jobs.pairs import CUT_OFF, SAMPLED_TEXT, TEMPLATE_DATE, Pairs
from prometheus_reward.jobs.runner import Files, records, run_job, work_through
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.jobs.workspace import work_folder, workspace
