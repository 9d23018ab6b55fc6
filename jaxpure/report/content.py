"""What a run's report says: its tables with their warnings, its findings and its settings."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.certificates.summaries import summarize_certificates
from jaxpure.errors import InputError
from jaxpure.evaluation import defaults
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.papers import has_ensemble
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.evaluation.warnings import find_cautions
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
from jaxpure.runs.warnings import Caution, texts, with_warnings
from jaxpure.settings import as_text
from jaxpure.study import paper
from jaxpure.study.summaries import summarize
from jaxpure.study.worst_gains import unconverged_cautions

_PREVIEW = Caution("This is a preview, with few images and long steps. Do not quote its numbers.")


class Content(NamedTuple):
    """`lead` is the table that the page opens with, and `checks` the one below it.

    `details` has sentences by the table that they are about. `unlike_paper` has, by experiment, the settings for which
    the paper's values are left out of `paper`.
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


def _with_notes(display: Display, cautions: list[Caution], remarks: list[str]) -> Display:
    return dataclasses.replace(display, notes=[*display.notes, *remarks], warnings=texts(cautions, display.name))


def _stored_cautions(description: Mapping[str, Any]) -> list[Caution]:
    return [Caution(**caution) for caution in description.get("warnings", ())]


def evaluation_content(description: Mapping[str, Any], records: Tables) -> Content:
    """From an evaluation's `run.json` and records."""
    settings, precision = description["settings"], description["precision"]["evaluation"]
    tables = summarize_evaluation(records, settings.get("scoring", "mean"), ensemble=has_ensemble(settings))
    cautions = find_cautions(records["evaluate"], tables, precision)
    for name in ("evaluate", "evaluate_paper"):
        tables[name] = with_warnings(name, tables[name], cautions, WORST_CASE)
    remarks = defaults.protocol_remark(description)
    remarks += defaults.purifier_remarks(settings, description["inputs"], tables["evaluate"].purifier)
    remarks += ["Attacked images have 8 bits."] if settings.get("quantize") else []
    shown = [
        _with_notes(display, cautions, remarks) if display.name in ("evaluate", "evaluate_clean") else display
        for display in robustness.displays(tables)
    ]
    lead = _with_notes(paper_table(tables), cautions, remarks)
    checks = checks_display(tables["evaluate_checks"])
    return Content(tables, shown, robustness_findings(tables), texts(cautions), lead, checks=checks)


def certificate_content(description: Mapping[str, Any], records: Tables) -> Content:
    """From a certification's `run.json` and records."""
    samples, alpha = (description["settings"][key] for key in ("samples", "alpha"))
    tables, cautions = summarize_certificates(records["certify"], samples, alpha), _stored_cautions(description)
    tables["certify"] = with_warnings("certify", tables["certify"], cautions)
    lead = certificates.table(tables["certify"], samples, alpha)
    findings = certificates.findings(tables, samples, alpha)
    return Content(tables, [], findings, texts(cautions), _with_notes(lead, cautions, []))


def study_content(description: Mapping[str, Any], records: Tables) -> Content:
    """From a study's `run.json` and records."""
    settings, data = description["settings"], description["inputs"]["data"]["sha256"]
    stored = [*_stored_cautions(description), *unconverged_cautions(records, settings.get("sensitivity.residual"))]
    cautions = [*stored, _PREVIEW] if settings["preview"] else stored
    unlike = {name: paper.unlike_paper(name, settings, data) for name in Published._fields}
    published = Published.of([name for name in unlike if not unlike[name]])
    summaries = summarize(records, description["precision"])
    tables = {
        name: table if name == "sensitivity_images" else with_warnings(name, table, cautions)
        for name, table in (summaries | sample_sizes(summaries, published)).items()
    }
    shown = [_with_notes(display, cautions, []) for display in displays(tables, published)]
    return Content(
        tables, shown, study_findings(tables), texts(stored), None, details(tables, published), published, unlike
    )


def read_run(path: Path) -> tuple[dict[str, Any], Records, Content]:
    """A run folder's `run.json`, its records, and what they say. An unfinished run gives what it has."""
    folder = RunFolder(path)
    description, records = folder.description(), folder.records()
    if description is None or not records:
        raise InputError(f"{path} holds no records to report.")
    by_command = {"evaluate": evaluation_content, "certify": certificate_content}
    return (
        description,
        records,
        by_command.get(description["settings"].get("command"), study_content)(description, records),
    )


def settings_display(description: Mapping[str, Any]) -> Display:
    """The settings in a `run.json`, each marked if it is unused, or departs from the paper or its method."""
    unused = description.get("unused", {})
    settings = description["settings"] | unused
    if settings.get("command") == "evaluate":
        title = "Of the latest call; * marks a departure from a method's default or the protocol"
        marks = defaults.departures(settings, description["inputs"])
    elif settings.get("command") == "certify":
        title, marks = "Of the latest call", {}
    else:
        title, marks = "* marks a departure from the paper", paper.departures(settings)
    rows = [
        [key, as_text(value), "unused" if key in unused else marks.get(key, "")]
        for key, value in settings.items()
        if value is not None and value is not False
    ]
    return Display("settings", title, ["setting", "value", "remark"], rows)
