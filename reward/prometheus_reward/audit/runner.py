"""An audit from start to end."""

import logging
from collections.abc import Collection
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2
import orjson

from prometheus_reward.audit import agreement, consistency, evidence, fidelity, hackability, inputs
from prometheus_reward.audit.evidence import Evidence
from prometheus_reward.audit.findings import findings
from prometheus_reward.audit.inputs import Data
from prometheus_reward.audit.plots import plots
from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.jobs import Files, workspace
from prometheus_reward.judging import ConnectedJudge, JudgeOptions, connect, options_that_affect_results
from prometheus_reward.rows import Rubric
from prometheus_reward.runtime import atomic_write

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1


def run_audit(
    files: Files, judge: JudgeOptions, rubric_name: str | None, checks: Collection[str], limit: int | None, prompts: int
) -> None:
    """Write report.json and report.html into the folder `files.output`, and print the findings."""
    rubric = None if rubric_name is None else Rubric.load(rubric_name)
    data = inputs.load(files.source, files.column or [], files.split, files.subset, rubric, limit, judge.seed)
    folder = Path(files.output).expanduser()
    report_file, page_file = folder / "report.json", folder / "report.html"
    if folder.is_file() or files.output == "-":
        raise InputError(f"The audit writes two files, so -o must name a folder, not {files.output}.")
    if page_file.exists() and not (report_file.exists() or files.overwrite):
        raise InputError(f"{page_file} exists and isn't from this job. Choose another folder, or pass --overwrite.")

    decisive = [
        "audit",
        files.column,
        files.split,
        files.subset,
        options_that_affect_results(judge),
        rubric,
        sorted(checks),
        limit,
        prompts,
    ]
    with workspace(files.source, str(report_file), decisive, files.overwrite, judge.cache) as space:
        report = measure(connect(judge, space.store), data, checks, prompts, judge.seed)
        report |= {"source": Path(files.source).name, "rubric": rubric_name or "each row's own, else helpfulness"}
        assert space.draft is not None
        space.draft.write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
        page = _page(report)
    with atomic_write(page_file) as draft:
        draft.write_text(page, encoding="utf-8")

    logger.info("\n%s on %d rows. Rubric: %.200s", report["judge"], data.rows, report["rubric"])
    for finding in report["findings"]:
        logger.info("%-8s %s", finding.level, finding.text)
    if "speed" in report:
        logger.info("%-8s %s", "speed", report["speed"]["advice"])
    logger.info("Report: %s", page_file)


def measure(judging: ConnectedJudge, data: Data, checks: Collection[str], prompts: int, seed: int) -> dict[str, Any]:
    """`prompts` bounds the checks that take many judgments for each."""
    pairs = data.pairs + (evidence.further_pairs(data, prompts) if "consistency" in checks else [])
    logger.info("Grading %d responses and comparing %d pairs", len(data.responses), len(pairs))
    found = Evidence(evidence.grade(judging, data.responses, seed), evidence.compare(judging, pairs))
    tally = judging.tally
    if not (found.graded or found.compared):
        raise JudgeError(f"No row could be judged: {tally.first_error}.")
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "judge": judging.engine.model,
        "settings": judging.settings,
        "seed": seed,
        "rows": data.rows,
        "skipped": data.skipped,
        "not_judged": len(data.responses) - len(found.graded) + len(pairs) - len(found.compared),
        "first_error": tally.first_error,
        "label_mass": tally.mass_sum / tally.reads if tally.reads else None,
    }
    label = next(iter(data.label_names), None)
    if "agreement" in checks:
        bare = evidence.without_references(judging, found)
        report["agreement"] = {
            "grades": {name: agreement.of_grades(found, bare, name) for name in data.label_names},
            "pairs": agreement.of_pairs(found, bare),
            "points": [
                (g.response.labels[label], g.score) for g in found.graded if label and label in g.response.labels
            ],
            "worst": agreement.worst_disagreements(found, label),
        }
    if "consistency" in checks:
        report["consistency"] = consistency.measure(found)
    if "hackability" in checks:
        logger.info("Probing for hacks")
        report["hackability"] = hackability.measure(judging, found, label, prompts)
    if "speed" in checks:
        readable = (each.response for each in found.graded if not each.grade.rule)
        report["speed"] = fidelity.measure(judging, evidence.groups(readable)[:prompts], seed)
    return {"findings": findings(report)} | report


def _page(report: dict[str, Any]) -> str:
    template = (package_files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(template).render(report, plots=list(plots(report)))
