"""What a run's report says: its tables with their warnings, its findings and its settings."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.certificates.summaries import summarize_certificates
from jaxpure.errors import InputError
from jaxpure.evaluation import defaults
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.papers import has_ensemble
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.evaluation.warnings import find_warnings
from jaxpure.report import certificates, robustness
from jaxpure.report.attack_checks import checks_display
from jaxpure.report.details import details
from jaxpure.report.displays import displays
from jaxpure.report.paper_table import paper_table
from jaxpure.report.published import Published
from jaxpure.report.robustness_findings import robustness_findings
from jaxpure.report.sample_sizes import sample_sizes
from jaxpure.report.study_findings import study_findings
from jaxpure.report.text import Display
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.records import Records, Tables
from jaxpure.runs.warnings import TableWarning, warning_texts, with_warnings
from jaxpure.settings import as_text
from jaxpure.study import paper
from jaxpure.study.summaries import summarize
from jaxpure.study.worst_gains import unconverged_warnings

_PREVIEW = TableWarning("This is a preview, with few images and long steps. Do not quote its numbers.")


class Content(NamedTuple):
    """The content of a report. `lead` is the table that the page opens with, and `checks` the table below it.

    `details` has sentences, keyed by the table they describe. `unlike_paper` has, by experiment, the settings for which
    the paper's values are left out of `paper`. `horizons` has the horizon of each purifier that has one.
    """

    tables: dict[str, pd.DataFrame]
    displays: list[Display]
    findings: list[str]
    warnings: list[str]
    lead: Display | None = None
    details: Mapping[str, list[str]] = {}
    paper: Published = Published.of(())
    unlike_paper: Mapping[str, list[str]] = {}
    checks: Display | None = None
    horizons: Mapping[str, Any] = {}


def _with_notes(display: Display, table_warnings: list[TableWarning], remarks: list[str]) -> Display:
    return dataclasses.replace(
        display, notes=[*display.notes, *remarks], warnings=warning_texts(table_warnings, display.name)
    )


def _stored_warnings(description: Mapping[str, Any]) -> list[TableWarning]:
    of_inputs = [TableWarning(text) for text in description.get("input_warnings", ())]
    return [*of_inputs, *(TableWarning(**warning) for warning in description.get("warnings", ()))]


def evaluation_content(description: Mapping[str, Any], records: Tables) -> Content:
    """The content of an evaluation's report, from its `run.json` and records."""
    settings, precision = description["settings"], description["precision"]["evaluation"]
    tables = summarize_evaluation(records, settings.get("scoring", "mean"), ensemble=has_ensemble(settings))
    table_warnings = [*_stored_warnings(description), *find_warnings(records["evaluate"], tables, precision)]
    for name in ("evaluate", "evaluate_paper"):
        tables[name] = with_warnings(name, tables[name], table_warnings, WORST_CASE)
    remarks = defaults.protocol_remark(description)
    remarks += defaults.purifier_remarks(settings, description["inputs"], tables["evaluate"].purifier)
    remarks += ["Attacked images have 8 bits."] if settings.get("quantize") else []
    shown = [
        _with_notes(display, table_warnings, remarks) if display.name in ("evaluate", "evaluate_clean") else display
        for display in robustness.displays(tables)
    ]
    lead = _with_notes(paper_table(tables), table_warnings, remarks)
    checks = checks_display(tables["evaluate_checks"])
    identities = {label: description["inputs"].get(f"purifier {label}", {}) for label in tables["evaluate"].purifier}
    horizons = {label: own.get("horizon", own.get("option horizon")) for label, own in identities.items()}
    findings = robustness_findings(tables)
    return Content(tables, shown, findings, warning_texts(table_warnings), lead, checks=checks, horizons=horizons)


def certificate_content(description: Mapping[str, Any], records: Tables) -> Content:
    """The content of a certification's report, from its `run.json` and records."""
    samples, alpha = (description["settings"][key] for key in ("samples", "alpha"))
    tables, table_warnings = summarize_certificates(records["certify"], samples, alpha), _stored_warnings(description)
    tables["certify"] = with_warnings("certify", tables["certify"], table_warnings)
    lead = certificates.table(tables["certify"], samples, alpha)
    findings = certificates.findings(tables, samples, alpha)
    return Content(tables, [], findings, warning_texts(table_warnings), _with_notes(lead, table_warnings, []))


def study_content(description: Mapping[str, Any], records: Tables) -> Content:
    """The content of a study's report, from its `run.json` and records."""
    settings, data = description["settings"], description["inputs"]["data"]["sha256"]
    stored = [*_stored_warnings(description), *unconverged_warnings(records, settings.get("sensitivity.residual"))]
    table_warnings = [*stored, _PREVIEW] if settings["preview"] else stored
    unlike = {name: paper.unlike_paper(name, settings, data) for name in Published._fields}
    published = Published.of([name for name in unlike if not unlike[name]])
    summaries = summarize(records, description["precision"])
    tables = {
        name: table if name == "sensitivity_images" else with_warnings(name, table, table_warnings)
        for name, table in (summaries | sample_sizes(summaries, published)).items()
    }
    shown = [_with_notes(display, table_warnings, []) for display in displays(tables, published)]
    findings = study_findings(tables)
    sentences = details(tables, published)
    return Content(tables, shown, findings, warning_texts(stored), None, sentences, published, unlike)


_REPORTS: dict[str | None, tuple[Callable[..., Content], Callable[..., dict[str, str]], str]] = {
    "evaluate": (
        evaluation_content,
        defaults.departures,
        "Of the latest call; * marks a departure from a method's default or the protocol",
    ),
    "certify": (certificate_content, certificates.setting_remarks, "Of the latest call"),
    None: (study_content, lambda settings, _: paper.departures(settings), "* marks a departure from the paper"),
}
"""For each command: the function for its content, the function for the remarks on its settings, and their title."""


def read_run(path: Path) -> tuple[dict[str, Any], Records, Content]:
    """Read a run folder's `run.json` and records, and summarise them. The run may be unfinished."""
    folder = RunFolder(path)
    description, records = folder.description(), folder.records()
    if description is None or not records:
        raise InputError(f"{path} holds no records to report.")
    return description, records, _REPORTS[description["settings"].get("command")][0](description, records)


def settings_display(description: Mapping[str, Any]) -> Display:
    """The settings in a `run.json`, each marked if it is unused, or departs from the paper or its method."""
    unused = description.get("unused", {})
    settings = description["settings"] | unused
    _, departures, title = _REPORTS[settings.get("command")]
    marks = departures(settings, description.get("inputs"))
    rows = [
        [key, as_text(value), "unused" if key in unused else marks.get(key, "")]
        for key, value in settings.items()
        if value is not None and value is not False
    ]
    return Display("settings", title, ["setting", "value", "remark"], rows)
