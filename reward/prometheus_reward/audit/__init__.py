"""Can this judge be trusted as a reward? Measurements on the user's rows, findings, and a report."""

from prometheus_reward.audit import (
    agreement,
    consistency,
    evidence,
    findings,
    hackability,
    inputs,
    length,
    probes,
    unrelated_rubrics,
    within_prompt,
    wordings,
)
from prometheus_reward.audit.audit_job import measure, run_audit
from prometheus_reward.audit.data import AuditData, Pair, Response
from prometheus_reward.audit.evidence import Compared, Evidence, Graded
from prometheus_reward.reports import stats
