"""Can this judge be trusted as a reward? Measurements on the user's rows, findings, and a report."""

from prometheus_reward.audit import evidence, hackability, inputs, probes, stats
from prometheus_reward.audit.data import Data, Pair, Response
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.runner import measure, run_audit

__all__ = [
    "Data",
    "Evidence",
    "Graded",
    "Pair",
    "Response",
    "evidence",
    "hackability",
    "inputs",
    "measure",
    "probes",
    "run_audit",
    "stats",
]
