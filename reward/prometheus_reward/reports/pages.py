"""What the pages of `audit`, `versus` and a training run share: findings, examples, a frame and their files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2
import orjson

from prometheus_reward.errors import InputError
from prometheus_reward.jobs import Files, workspace
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import Store, atomic_write

Level = Literal["problem", "unclear", "fine"]
WORST_FIRST: tuple[Level, ...] = get_args(Level)


@dataclass(frozen=True)
class Finding:
    """One thing that the figures show, as a sentence for the reader."""

    level: Level
    topic: str
    text: str


@dataclass
class ReportJob:
    """A job that ends in a report. Its caller fills in `report` and `page`."""

    store: Store
    """Keeps the finished work, in case the job is started again."""
    page_file: Path
    report: dict[str, Any] = field(default_factory=dict)
    page: str = ""


@contextmanager
def report_job(files: Files, identity: object, cache: Path | None) -> Iterator[ReportJob]:
    """Write report.json and report.html into the folder `files.output`, if the block ends without an error.

    `identity` is whatever tells this job from another on the same input. Only the same job may replace the report.
    """
    folder = Path(files.output).expanduser()
    report_file, page_file = folder / "report.json", folder / "report.html"
    if folder.is_file() or files.output == "-":
        raise InputError(f"The report is two files, so -o must name a folder, not {files.output}.")
    refuse_to_replace(page_file, files.overwrite)
    with workspace(files.source, str(report_file), identity, files.overwrite, cache) as space:
        job = ReportJob(space.store, page_file)
        yield job
        assert space.draft is not None
        space.draft.write_bytes(orjson.dumps(job.report, option=orjson.OPT_INDENT_2))
    write_page(page_file, job.page)


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    """Raise if `path` is a user's file. One beside a report.json is that report's, whose job `workspace` checks."""
    if path.exists() and not (overwrite or path.with_name("report.json").exists()):
        raise InputError(f"{path} exists and isn't from this job. Choose another folder, or pass --overwrite.")


def write_page(path: Path, page: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def with_roles(conversation: Conversation) -> str:
    """Return a conversation as an example shows it. A single turn needs no role."""
    if len(conversation.turns) == 1:
        return conversation.text
    return "\n\n".join(f"{turn.role}: {Conversation((turn,)).text}" for turn in conversation.turns)


def render(template: str, /, **values: Any) -> str:
    """Render the template named `package/file`, with all values escaped. Templates name each other that way too.

    A page extends "prometheus_reward.reports/frame.html.jinja", and fills the blocks `title` and `body` with the
    macros of "prometheus_reward.reports/parts.html.jinja".
    """
    environment = jinja2.Environment(loader=jinja2.FunctionLoader(_source_of), autoescape=True)
    return environment.get_template(template).render(values)


def _source_of(template: str) -> str:
    package, _, name = template.partition("/")
    return (package_files(package) / name).read_text(encoding="utf-8")
