"""What a run's report says: its tables with their warnings, its findings and its settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.certificates.summaries import summarize_certificates
from jaxpure.evaluation import defaults
from jaxpure.report import certificates, evaluations
from jaxpure.report.details import details
from jaxpure.report.displays import displays
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.joining.results import JoinedEvaluations
from jaxpure.report.paper_table import paper_table
from jaxpure.report.published import Published
from jaxpure.report.sample_sizes import sample_sizes
from jaxpure.report.study_findings import study_findings
from jaxpure.report.text import Display
from jaxpure.runs.records import Tables
from jaxpure.runs.warnings import TableWarning, stored_warnings, warning_texts, with_warnings
from jaxpure.settings import as_text
from jaxpure.study import paper
from jaxpure.study.summaries import summarize
from jaxpure.study.worst_gains import unconverged_warnings

_PREVIEW = TableWarning("This is a preview, with few images and possibly shortened chains. Do not quote its numbers.")


class Content(NamedTuple):
    """The content of a report. `leads` are the tables that the page opens with.

    `details` has sentences, keyed by the table they describe. `unlike_paper` has, by experiment, the settings for which
    the paper's values are left out of `paper`. `joined` has the results behind an evaluation's figures.
    """

    tables: dict[str, pd.DataFrame]
    displays: list[Display]
    findings: list[str]
    warnings: list[str]
    leads: Sequence[Display] = ()
    details: Mapping[str, list[str]] = {}
    paper: Published = Published.of(())
    unlike_paper: Mapping[str, list[str]] = {}
    joined: JoinedEvaluations | None = None
    is_preview: bool = False


def evaluation_content(runs: Sequence[StoredRun]) -> Content:
    """The content of the report on one evaluation, or on several as one table."""
    joined = JoinedEvaluations(runs)
    tables, of_results = joined.tables(), evaluations.warnings(joined)
    is_preview = any(run.settings.get("preview") for run in runs)
    table_warnings = [*of_results, _PREVIEW] if is_preview else of_results
    leads = [paper_table(joined).with_notes(evaluations.remarks(runs), table_warnings)]
    leads += evaluations.check_displays(joined)
    shown = evaluations.detailed_displays(joined)
    shown += [evaluations.rows_display(tables["evaluate_rows"])] if len(runs) > 1 else []
    findings = evaluations.findings(joined)
    return Content(tables, shown, findings, warning_texts(of_results), leads, joined=joined, is_preview=is_preview)


def certificate_content(description: Mapping[str, Any], records: Tables) -> Content:
    """The content of a certification's report, from its `run.json` and records."""
    samples, alpha = (description["settings"][key] for key in ("samples", "alpha"))
    tables, table_warnings = summarize_certificates(records["certify"], samples, alpha), stored_warnings(description)
    tables["certify"] = with_warnings("certify", tables["certify"], table_warnings)
    lead = certificates.table(tables["certify"], samples, alpha)
    findings = certificates.findings(tables, samples, alpha)
    return Content(tables, [], findings, warning_texts(table_warnings), [lead.with_notes([], table_warnings)])


def study_content(description: Mapping[str, Any], records: Tables) -> Content:
    """The content of a study's report, from its `run.json` and records."""
    settings, data = description["settings"], description["inputs"]["data"]["sha256"]
    stored = [*stored_warnings(description), *unconverged_warnings(records, settings.get("sensitivity.residual"))]
    table_warnings = [*stored, _PREVIEW] if settings["preview"] else stored
    unlike = {name: paper.unlike_paper(name, settings, data) for name in Published._fields}
    published = Published.of([name for name in unlike if not unlike[name]])
    summaries = summarize(records, description["precision"])
    tables = {
        name: table if name == "sensitivity_images" else with_warnings(name, table, table_warnings)
        for name, table in (summaries | sample_sizes(summaries, published)).items()
    }
    shown = [display.with_notes([], table_warnings) for display in displays(tables, published)]
    findings = study_findings(tables, preview=settings["preview"])
    sentences = details(tables, published)
    content = Content(tables, shown, findings, warning_texts(stored), (), sentences, published, unlike)
    return content._replace(is_preview=settings["preview"])


def content_of(runs: Sequence[StoredRun]) -> Content:
    """The content of the report on a run of any kind, or on several evaluations."""
    if runs[0].command == "evaluate":
        return evaluation_content(runs)
    (run,) = runs
    return (certificate_content if run.command == "certify" else study_content)(run.description, run.records)


_SETTING_REMARKS: dict[str | None, tuple[Callable[..., dict[str, str]], str]] = {
    "evaluate": (
        defaults.departures,
        "Settings of the latest command on this folder; * marks a value that differs from the default or the protocol",
    ),
    "certify": (certificates.setting_remarks, "Settings of the latest command on this folder"),
    None: (
        lambda settings, _: paper.departures(settings),
        "Settings of the study; * marks a value that differs from the paper's",
    ),
}
"""For each command: the function that makes the remarks on its settings, and the title of their table."""


def settings_display(description: Mapping[str, Any]) -> Display:
    """The settings in a `run.json`, each marked if it is unused, or departs from the paper or its method."""
    unused = description.get("unused", {})
    settings = description["settings"] | unused
    departures, title = _SETTING_REMARKS[settings.get("command")]
    marks = departures(settings, description.get("inputs"))
    rows = [
        [key, as_text(value), "unused" if key in unused else marks.get(key, "")]
        for key, value in settings.items()
        if value is not None and value is not False
    ]
    return Display("settings", title, ["setting", "value", "remark"], rows)
