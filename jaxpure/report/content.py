"""What a run's report says: its tables with their warnings, its findings and its settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.evaluation import defaults
from jaxpure.evaluation.summaries import WORST_CASE, summarize_evaluation
from jaxpure.evaluation.warnings import find_cautions
from jaxpure.report import robustness
from jaxpure.report.displays import displays
from jaxpure.report.findings import findings
from jaxpure.report.published import Published
from jaxpure.report.text import Display
from jaxpure.runs.cautions import Caution, texts, with_warnings
from jaxpure.runs.records import Tables
from jaxpure.settings import as_text
from jaxpure.study import paper
from jaxpure.study.summaries import summarize

_PREVIEW = Caution("This is a preview, with few images and long steps. Do not quote its numbers.")


class Content(NamedTuple):
    """`unlike_paper` has, by experiment, the settings for which the paper's values are left out of `paper`."""

    tables: dict[str, pd.DataFrame]
    displays: list[Display]
    findings: list[str]
    warnings: list[str]
    paper: Published
    unlike_paper: dict[str, list[str]]


def _with_notes(display: Display, cautions: list[Caution], remarks: list[str]) -> Display:
    warnings = [f"Warning: {text}" for text in texts(cautions, display.name)]
    return dataclasses.replace(display, notes=[*remarks, *warnings])


def evaluation_content(description: Mapping[str, Any], records: Tables) -> Content:
    """From an evaluation's `run.json` and records."""
    tables = summarize_evaluation(records)
    precision = description["precision"]["evaluation"]
    cautions = find_cautions(records["evaluate"], tables.get("evaluate_gradient"), precision)
    tables["evaluate"] = with_warnings("evaluate", tables["evaluate"], cautions, WORST_CASE)
    remarks = defaults.purifier_remarks(description["inputs"], tables["evaluate"].purifier)
    shown = [
        _with_notes(display, cautions, remarks) if display.name in ("evaluate", "evaluate_clean") else display
        for display in robustness.displays(tables)
    ]
    return Content(tables, shown, [*robustness.findings(tables), *remarks], texts(cautions), Published.of(()), {})


def study_content(description: Mapping[str, Any], records: Tables) -> Content:
    """From a study's `run.json` and records."""
    settings, data = description["settings"], description["inputs"]["data"]["sha256"]
    stored = [Caution(**caution) for caution in description.get("warnings", ())]
    cautions = [*stored, _PREVIEW] if settings["preview"] else stored
    tables = {
        name: table if name == "sensitivity_images" else with_warnings(name, table, cautions)
        for name, table in summarize(records, description["precision"]).items()
    }
    unlike = {name: paper.unlike_paper(name, settings, data) for name in Published._fields}
    published = Published.of([name for name in unlike if not unlike[name]])
    shown = [_with_notes(display, cautions, []) for display in displays(tables, published)]
    return Content(tables, shown, findings(tables, published), texts(stored), published, unlike)


def settings_display(description: Mapping[str, Any]) -> Display:
    """The settings in a `run.json`, each marked if it is unused, or departs from the paper or its method."""
    unused = description.get("unused", {})
    settings = description["settings"] | unused
    if settings.get("command") == "evaluate":
        title = "Of the latest call; * marks a departure from a method's default"
        marks = defaults.departures(settings, description["inputs"])
    else:
        title, marks = "* marks a departure from the paper", paper.departures(settings)
    rows = [
        [key, as_text(value), "unused" if key in unused else marks.get(key, "")]
        for key, value in settings.items()
        if value is not None and value is not False
    ]
    return Display("settings", title, ["setting", "value", "remark"], rows)
