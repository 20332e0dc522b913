"""The `audit` command."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Option

from prometheus_reward.cli.flags import FileFlags, JudgeFlags, with_flag_groups

Check = StrEnum("Check", ["agreement", "consistency", "rubric", "hackability", "speed"])


@dataclass(frozen=True)
class ReportFlags(FileFlags):
    output: Annotated[str, Option("--output", "-o", help="A folder for report.html and report.json.")]


@with_flag_groups
def audit(
    files: ReportFlags,
    judge: JudgeFlags,
    check: Annotated[list[Check] | None, Option(help="Run only this check. Repeatable.")] = None,
    limit: Annotated[int | None, Option(min=1, max=20_000, help="Draw a seeded sample of this many rows.")] = None,
    prompts: Annotated[int, Option(min=1, help="Prompts for the checks that take extra judgments.")] = 50,
) -> None:
    """Measure whether the judge can be trusted as a reward.

    Reads graded, paired or unlabelled rows, or one of the papers' benchmark files. Reports agreement with the labels,
    consistency, whether the judge follows the rubric, what a policy could gain by cheating, and what a faster setting
    costs.
    """
    from prometheus_reward.audit import run_audit
    from prometheus_reward.jobs import Files

    run_audit(
        Files(**vars(files)),
        judge.options(),
        choice=judge.rubric_choice,
        checks={each.value for each in check or Check},
        limit=limit,
        max_prompts=prompts,
    )
