"""Writing a run's tables, figures and page."""

import base64
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from jaxpure import files
from jaxpure.errors import InputError
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.evaluation.warnings import find_warnings
from jaxpure.report import robustness
from jaxpure.report.accuracy_figures import damping_figures, horizon_figures
from jaxpure.report.displays import displays
from jaxpure.report.drawing import styled
from jaxpure.report.findings import findings
from jaxpure.report.injection_figures import injection_figures
from jaxpure.report.sensitivity_figures import sensitivity_figures
from jaxpure.report.text import Display, write_csv
from jaxpure.report.trajectory_figures import trajectory_figures
from jaxpure.runs.folder import RunFolder
from jaxpure.study.paper import settings_rows
from jaxpure.study.summaries import summarize

_SECTIONS = {
    "evaluate": (
        robustness.figures,
        "Each attacked image is scored on the real purifier, under draws of noise that no attack saw. Mean is the "
        "share of draws that are right, majority their vote, and worst asks that all be right.",
    ),
    "trajectory": (
        trajectory_figures,
        "A clean image and its attacked version get the same forward noise, and their distance is followed to the end.",
    ),
    "injection": (
        injection_figures,
        "A random push of length ε is added a fraction q of the way along the chain. R is the output gap over ε.",
    ),
    "horizon": (
        horizon_figures,
        "The attack sees the classifier alone, so these are not robust accuracies. Damage is the share of correctly "
        "classified clean images that purification makes wrong.",
    ),
    "damping": (damping_figures, "Each of the first K moves, noise included, is scaled by a."),
    "sensitivity": (
        sensitivity_figures,
        "Derivatives of the chain at fixed noise give the gain of an infinitesimal push. The worst gain is a lower "
        "bound, which tightens as the Lanczos residual falls.",
    ),
}


@dataclasses.dataclass(frozen=True)
class Report:
    """What the command line repeats of a report."""

    page: Path
    findings: list[str]
    summaries: list[Display]
    warnings: list[str]
    preview: bool


def settings_display(settings: Mapping[str, Any]) -> Display:
    """A run's settings; those of a study, with their departures from the paper."""
    rows = [list(row) for row in settings_rows(settings)]
    if settings.get("command") == "evaluate":
        return Display("settings", "Of the latest call", ["setting", "value"], [row[:2] for row in rows])
    return Display("settings", "* marks a departure from the paper", ["setting", "value", "departure"], rows)


def _provenance(description: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in description.items():
        if isinstance(value, Mapping):
            yield from _provenance(value, f"{prefix}{key}: ")
        elif value is not None:
            yield [prefix + key, f"{value:,.0f}" if key in ("evaluations", "seconds") else str(value)]


def build_report(path: Path) -> Report:
    """Make everything that is derived from a run folder's records; an unfinished run gives what it has."""
    folder = RunFolder(path)
    description, records = folder.description(), folder.records()
    if description is None or not records:
        raise InputError(f"{path} holds no records to report.")
    evaluates = "evaluate" in records
    tables = summarize_evaluation(records) if evaluates else summarize(records)
    for name, table in tables.items():
        write_csv(path / f"{name}.csv", table)
    shown = list((robustness.displays if evaluates else displays)(tables))
    for display in shown:
        files.write_text(path / "latex" / f"{display.name}.tex", display.latex())

    sections = []
    with styled():
        for name, (draw, introduction) in _SECTIONS.items():
            if name in tables:
                figures = [
                    (d.caption, base64.b64encode(d.save(path / "figures")).decode()) for d in draw(tables, records)
                ]
                sections.append((name, introduction, [d for d in shown if d.name.startswith(name)], figures))

    settings = description.pop("settings")
    if evaluates:
        warnings = find_warnings(records["evaluate"], tables.get("evaluate_gradient"))
        report = Report(path / "report.html", robustness.findings(tables), shown, warnings, preview=False)
    else:
        summaries = [display for display in shown if display.name in ("trajectory", "injection", "horizon")]
        report = Report(path / "report.html", findings(tables), summaries, [], settings["preview"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxpure.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html.j2").render(
        report=report,
        sections=sections,
        evaluates=evaluates,
        settings=settings_display(settings),
        provenance=Display(
            "provenance", "Inputs, software and cost", ["item", "value"], list(_provenance(description))
        ),
    )
    files.write_text(report.page, page)
    return report
