"""A report's page, and the files that it goes into."""

from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2

from prometheus_reward.errors import InputError


def render(template: str, /, **values: Any) -> str:
    """Templates are named `package/file`, also where one extends or imports another. All values are escaped.

    A page extends "prometheus_reward.reports/frame.html.jinja", and fills the blocks `title` and `body`.
    """
    environment = jinja2.Environment(loader=jinja2.FunctionLoader(_source_of), autoescape=True)
    return environment.get_template(template).render(values)


def report_files(output: str, overwrite: bool) -> tuple[Path, Path]:
    """The report.json and report.html in the folder `output`. Whose the first is, `jobs.workspace` checks."""
    folder = Path(output).expanduser()
    report_file, page_file = folder / "report.json", folder / "report.html"
    if folder.is_file() or output == "-":
        raise InputError(f"The report is two files, so -o must name a folder, not {output}.")
    if page_file.exists() and not (report_file.exists() or overwrite):
        raise InputError(f"{page_file} exists and isn't from this job. Choose another folder, or pass --overwrite.")
    return report_file, page_file


def _source_of(template: str) -> str:
    package, _, name = template.partition("/")
    return (package_files(package) / name).read_text(encoding="utf-8")
