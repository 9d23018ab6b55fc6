"""The tables for reading, the findings and the figures of joined evaluations, across their threat models."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from jaxpure.evaluation import defaults
from jaxpure.report import robustness
from jaxpure.report.attack_checks import checks_display
from jaxpure.report.drawing import Drawn
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.joining.results import JoinedEvaluations, ThreatResults
from jaxpure.report.robustness_figures import robustness_figures
from jaxpure.report.robustness_findings import robustness_findings
from jaxpure.report.text import Display
from jaxpure.runs.warnings import TableWarning

_Part = TypeVar("_Part", bound=Display | Drawn)


def _remarks_on(run: StoredRun) -> Iterator[str]:
    yield from defaults.protocol_remark(run.description)
    yield from defaults.purifier_remarks(run.settings, run.description["inputs"], run.records["evaluate"].purifier)
    if run.settings["quantize"]:
        yield "The attacked images were rounded to 8 bits."
    if run.settings["known_noise"]:
        yield "The attacker knew the defence's noise for each image, and the image was scored on that same noise."
    if (size := run.settings["ensemble"]) > 1 and "ensemble" not in run.description.get("unused", {}):
        yield f"Each random defence is an ensemble, which classifies by the mean logits of {size:,} runs."


def remarks(runs: Sequence[StoredRun]) -> list[str]:
    """The remarks that must accompany these runs' accuracies. One that holds for only some runs names them."""
    folders: dict[str, list[str]] = collections.defaultdict(list)
    for run in runs:
        for remark in _remarks_on(run):
            folders[remark].append(run.name)
    return [text if len(own) == len(runs) else f"In the run {', '.join(own)}: {text}" for text, own in folders.items()]


def _named_apart(parts: Iterable[tuple[ThreatResults, _Part]]) -> Iterator[_Part]:
    """The first table or figure of a name keeps it. Later ones get their threat model after it, as in `evaluate_l2`."""
    taken: set[str] = set()
    for found, part in parts:
        suffix = re.sub(r"\W+", "_", " ".join([found.kind.norm, *found.kind.limits]))
        yield dataclasses.replace(part, name=f"{part.name}_{suffix}") if part.name in taken else part
        taken.add(part.name)


def _titled(joined: JoinedEvaluations, by_threat: Iterable[tuple[ThreatResults, Display]]) -> list[Display]:
    def title(found: ThreatResults, display: Display) -> str:
        is_clear = len(joined.threats) == 1 or found.kind.title() in display.title
        return display.title if is_clear else f"{display.title} ({found.kind.title()})"

    return list(_named_apart((found, dataclasses.replace(own, title=title(found, own))) for found, own in by_threat))


def check_displays(joined: JoinedEvaluations) -> list[Display]:
    """The checks under each kind of threat model. Their notes are the same, so only the last table has them."""
    tables = ((found, checks_display(found.tables["evaluate_checks"])) for found in joined.threats)
    displays = _titled(joined, ((found, display) for found, display in tables if display))
    return [*(dataclasses.replace(display, notes=()) for display in displays[:-1]), *displays[-1:]]


def warnings(joined: JoinedEvaluations) -> list[TableWarning]:
    """All warnings. A warning that does not hold under every threat model begins with its own threat model."""
    everywhere = set.intersection(*({warning.text for warning in found.warnings} for found in joined.threats))
    return [
        warning if warning.text in everywhere else warning._replace(text=f"{found.kind.title()}: {warning.text}")
        for found in joined.threats
        for warning in found.warnings
    ]


def detailed_displays(joined: JoinedEvaluations) -> list[Display]:
    """The tables that follow the figures. The tables of accuracies carry their remarks and warnings."""

    def with_notes(found: ThreatResults, display: Display) -> Display:
        is_of_accuracy = display.name in ("evaluate", "evaluate_clean")
        return display.with_notes(remarks(found.runs), found.warnings) if is_of_accuracy else display

    by_threat = ((found, own) for found in joined.threats for own in robustness.displays(found.tables))
    return _titled(joined, ((found, with_notes(found, own)) for found, own in by_threat))


def rows_display(rows: Mapping[str, Sequence[object]]) -> Display:
    """Say where each row of a joined table comes from. `rows` is the table `evaluate_rows`."""
    columns = {name: rows[name] for name in ("classifier", "purifier", "source", "data", "images", "folders")}
    return Display.of_columns(
        "evaluate_rows", "The source and the run folders of each row of the main table", columns, keys=2
    )


def findings(joined: JoinedEvaluations) -> list[str]:
    """The findings under each kind of threat model, which lead with its standard budget."""
    found = (robustness_findings(each.tables, each.kind, each.budgets[0]) for each in joined.threats)
    return list(dict.fromkeys(finding for own in found for finding in own))


def figures(joined: JoinedEvaluations) -> Iterator[Drawn]:
    """The figures under each kind of threat model."""
    return _named_apart((found, drawn) for found in joined.threats for drawn in robustness_figures(found, joined.rows))
