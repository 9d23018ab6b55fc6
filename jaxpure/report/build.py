"""Writing a run's tables, figures and page."""

import base64
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from jaxpure.activity import doing
from jaxpure.protocols import Sides
from jaxpure.report import certificates
from jaxpure.report.accuracy_figures import damping_figures, horizon_figures
from jaxpure.report.content import Content, read_run, settings_display
from jaxpure.report.drawing import styled
from jaxpure.report.injection_figures import injection_figures
from jaxpure.report.robustness_figures import robustness_figures
from jaxpure.report.sensitivity_figures import sensitivity_figures
from jaxpure.report.text import Display, write_csv
from jaxpure.report.trajectory_figures import trajectory_figures
from jaxpure.runs.records import Tables
from jaxpure.storage import files

_INTRODUCTIONS = {
    "evaluate": "Each attacked image is scored on the real purifier, under draws of noise that no attack saw. Mean is "
    "the share of draws that are right, majority their vote, and worst asks that all be right. Ensemble takes the "
    "class of the mean logits.",
    "certify": "The smoothed classifier gives the class that is most likely under Gaussian noise, after denoising. No "
    "change within an image's radius alters that class.",
    "trajectory": "A clean image and its attacked version get the same forward noise, and their distance is followed "
    "to the end.",
    "injection": "A random push of length ε is added a fraction q of the way along the chain. R is the output gap "
    "over ε.",
    "horizon": "The attack sees the classifier alone, so these are not robust accuracies. Damage is the share of "
    "correctly classified clean images that purification makes wrong.",
    "damping": "Each of the first K moves, noise included, is scaled by a.",
    "sensitivity": "Derivatives of the chain at fixed noise give the gain of an infinitesimal push. The worst gain is "
    "a lower bound, which tightens as the Lanczos residual falls.",
}
_NOT_PROVENANCE = ("settings", "unused", "warnings", "input_warnings", "probe", "gradient probe")


@dataclasses.dataclass(frozen=True)
class Report:
    """The parts of a report that the command line prints."""

    page: Path
    findings: list[str]
    summaries: list[Display]
    warnings: list[str]
    preview: bool


def _provenance(description: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in description.items():
        if key in _NOT_PROVENANCE:
            continue
        if isinstance(value, Mapping):
            yield from _provenance(value, f"{prefix}{key}: ")
        elif value is not None:
            yield [prefix + key, f"{value:,.0f}" if key in ("evaluations", "seconds") else str(value)]


def _sections(
    content: Content, records: Tables, sides: Sides | None, figures_folder: Path
) -> Iterator[tuple[Any, ...]]:
    tables = content.tables
    # These are generators, so an experiment that the run lacks draws nothing.
    drawings = {
        "evaluate": robustness_figures(tables, records, content.horizons, sides),
        "certify": certificates.figures(tables),
        "trajectory": trajectory_figures(tables, records, content.paper, sides),
        "injection": injection_figures(tables),
        "horizon": horizon_figures(tables, content.paper),
        "damping": damping_figures(tables),
        "sensitivity": sensitivity_figures(tables, records, sides),
    }
    for name, drawn in drawings.items():
        if name in tables:
            introduction = _INTRODUCTIONS[name]
            if unlike := content.unlike_paper.get(name):
                introduction += (
                    f" The paper's values are not shown beside ours, since these settings differ: {', '.join(unlike)}."
                )
            figures = [(each.caption, base64.b64encode(each.save(figures_folder)).decode()) for each in drawn]
            details = [text for about, texts in content.details.items() if about.startswith(name) for text in texts]
            displays = [display for display in content.displays if display.name.startswith(name)]
            yield name, introduction, displays, figures, details


@doing("Writing the report")
def build_report(path: Path) -> Report:
    """Make everything that is derived from a run folder's records; an unfinished run gives what it has."""
    description, records, content = read_run(path)
    command, lead = description["settings"].get("command", "study"), list(filter(None, (content.lead, content.checks)))
    for name, table in content.tables.items():
        write_csv(path / f"{name}.csv", table)
    for display in (*lead, *content.displays):
        files.write_text(path / "latex" / f"{display.name}.tex", display.latex())
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # A name may use letters that the font lacks.
        sections = list(_sections(content, records, description.get("image_sides"), path / "figures"))

    summaries = [d for d in content.displays if command != "study" or d.name in ("trajectory", "injection", "horizon")]
    preview = description["settings"].get("preview", False)
    report = Report(path / "report.html", content.findings, [*lead, *summaries], content.warnings, preview)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxpure.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html.j2").render(
        report=report,
        sections=sections,
        command=command,
        leads=lead,
        settings=settings_display(description),
        provenance=Display(
            "provenance", "Inputs, software and cost", ["item", "value"], list(_provenance(description))
        ),
    )
    files.write_text(report.page, page)
    return report
