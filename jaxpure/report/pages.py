"""Writing an HTML page, and the parts of a report that a command prints."""

import dataclasses
from pathlib import Path
from typing import Any

import jinja2

from jaxpure.report.text import Display
from jaxpure.storage import files


@dataclasses.dataclass(frozen=True)
class Report:
    """The parts of a report that the command line prints."""

    page: Path
    findings: list[str]
    summaries: list[Display]
    warnings: list[str]
    preview: bool


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill one of the package's templates. Every value is escaped, so that users' text stays text."""
    loader = jinja2.PackageLoader("jaxpure.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    files.write_text(path, environment.get_template(template).render(**values))
