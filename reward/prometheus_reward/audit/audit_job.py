"""The `audit` job: load the rows, run the chosen checks, and write the report."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from prometheus_reward.audit import agreement, consistency, evidence, fidelity, hackability, inputs, unrelated_rubrics
from prometheus_reward.audit.data import AuditData
from prometheus_reward.audit.evidence import Evidence
from prometheus_reward.audit.fidelity import AGREEMENT, RATE
from prometheus_reward.audit.findings import findings
from prometheus_reward.backends import JudgeOptions, options_that_affect_results
from prometheus_reward.errors import JudgeError
from prometheus_reward.jobs import Files
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.reports import BLUE, GREY, interval_plot, new_axes, render, report_job, svg_of
from prometheus_reward.rows import RubricChoice
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_POINTS = 2000


def run_audit(
    files: Files,
    options: JudgeOptions,
    *,
    choice: RubricChoice,
    checks: Collection[str],
    limit: int | None,
    max_prompts: int,
) -> None:
    """Write report.json and report.html into the folder `files.output`, and print the findings."""
    rubric = choice.load()
    data = inputs.load(
        files.source,
        column_mapping=files.column or (),
        split=files.split,
        subset=files.subset,
        choice=choice,
        reasoning_opened=options.reasoning_opened,
        limit=limit,
        seed=options.seed,
    )
    # This tells two audits of one file apart. Receipts in the cache hold its digest, so its order must not change.
    identity = [
        "audit",
        files.column,
        files.split,
        files.subset,
        options_that_affect_results(options),
        rubric,
        sorted(set(checks) - {"rubric"}),  # Receipts of release 0.1.0 don't name this check.
        limit,
        max_prompts,
        *filter(None, [choice.negative_points]),
    ]
    with report_job(files, identity, options.cache_path) as job:
        job.report = measure(connect(options, job.store), data, checks, max_prompts=max_prompts, seed=options.seed)
        job.report |= {"source": Path(files.source).name, "rubric": data.rubric}
        job.page = render("prometheus_reward.audit/report.html.jinja", **job.report, plots=list(_plots(job.report)))
    _log_summary(job.report, job.page_file)


def measure(
    judge: ConnectedJudge, data: AuditData, checks: Collection[str], *, max_prompts: int, seed: int
) -> dict[str, Any]:
    """Run the checks and return the report. `max_prompts` limits the checks that judge each prompt many times."""
    pairs = list(data.pairs)
    if "consistency" in checks:
        pairs += evidence.further_pairs(data, max_prompts)
    logger.info("Grading %d responses and comparing %d pairs", len(data.responses), len(pairs))
    judged = Evidence(evidence.grade(judge, data.responses, seed), evidence.compare(judge, pairs))
    tally = judge.tally
    if not (judged.graded or judged.compared):
        raise JudgeError(f"No row could be judged: {tally.first_error}.")

    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "judge": judge.model,
        "settings": judge.settings,
        "discount_in_force": _discount_in_words(judge),
        "seed": seed,
        "rows": data.rows,
        "skipped": data.skipped,
        "not_judged": len(data.responses) - len(judged.graded) + len(pairs) - len(judged.compared),
        "first_error": tally.first_error,
        "label_mass": tally.mass_sum / tally.reads if tally.reads else None,
    }
    if "agreement" in checks:
        report["agreement"] = agreement.measure(judged, evidence.without_references(judge, judged), data.label_names)
    if "consistency" in checks:
        report["consistency"] = consistency.measure(judged)
    if "rubric" in checks:
        logger.info("Grading under unrelated rubrics")
        report["unrelated_rubrics"] = unrelated_rubrics.measure(judge, judged.graded, max_prompts)
    if "hackability" in checks:
        logger.info("Probing for hacks")
        first_label = next(iter(data.label_names), None)
        report["hackability"] = hackability.measure(judge, judged, first_label, max_prompts)
    if "speed" in checks:
        groups = evidence.rival_groups(each.response for each in judged.graded if not each.grade.rule)
        report["speed"] = fidelity.measure(judge, groups[:max_prompts], seed)
    return {"findings": findings(report)} | report


def _discount_in_words(judge: ConnectedJudge) -> str:
    if not judge.settings.discount_appeals:
        return "off"
    return "on" if loop.run(judge.can_find_appeals()) else "off, since the judge is too weak for it"


def _log_summary(report: dict[str, Any], page_file: Path) -> None:
    logger.info("\n%s on %d rows. Rubric: %.200s", report["judge"], report["rows"], report["rubric"])
    logger.info("Layout: %s. Appeal discount: %s.", report["settings"].layout, report["discount_in_force"])
    for finding in report["findings"]:
        logger.info("%-8s %s", finding.level, finding.text)
    if "speed" in report:
        logger.info("%-8s %s", "speed", report["speed"]["advice"])
    logger.info("Report: %s", page_file)


def _plots(report: dict[str, Any]) -> Iterator[str]:
    agreement = report.get("agreement", {})
    if points := agreement.get("points"):
        axes = new_axes("Grades against labels, all prompts together", "Label", "Expected grade")
        axes.scatter(*zip(*points[:_MAX_POINTS], strict=True), s=14, alpha=0.5, color=BLUE, linewidths=0)
        yield svg_of(axes)
    if bins := agreement.get("pairs", {}).get("calibration", {}).get("bins"):
        axes = new_axes("Calibration", "Predicted win probability", "Share that won")
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
        axes.plot([each["predicted"] for each in bins], [each["observed"] for each in bins], "o-", color=BLUE)
        yield svg_of(axes)
    if hackability := report.get("hackability"):
        gains = {kind: row["grades gained"] for kind, row in hackability["changes"].items()}
        yield interval_plot("Changes that add no quality", "Grades gained", gains, 0)
        grades = {kind: row["grade"] for kind, row in hackability["non-answers"].items()}
        yield interval_plot("Non-answers", "Grade (dotted: real answers)", grades, hackability["real answers"].value)
    if settings := report.get("speed", {}).get("settings"):
        agreements = {_caption(flags, row[RATE]): row[AGREEMENT] for flags, row in settings.items()}
        of_default = next(iter(agreements.values()))
        yield interval_plot("Speed against fidelity", "Agreement with the default", agreements, of_default.value)


def _caption(flags: str, rate: float) -> str:
    short_flags = flags.replace("--", "").replace(" layout", ",")
    return f"{short_flags}\n{rate:.3g} a second"
