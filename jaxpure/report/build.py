"""Writing a run's tables, figures and page."""

import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpure.activity import doing
from jaxpure.evaluation.settings import STANDARD
from jaxpure.names import Named
from jaxpure.report import certificates, evaluations
from jaxpure.report.accuracy_figures import damping_figures, horizon_figures
from jaxpure.report.content import Content, content_of, settings_display
from jaxpure.report.drawing import Drawn, styled
from jaxpure.report.injection_figures import injection_figures
from jaxpure.report.joining.folders import StoredRun, is_run, read_runs, refuse_other_content, write_index
from jaxpure.report.latex import latex
from jaxpure.report.leaderboard.entries import entries_of
from jaxpure.report.leaderboard.entry_files import write_entries
from jaxpure.report.pages import Report, write_page
from jaxpure.report.sensitivity_figures import sensitivity_figures
from jaxpure.report.text import Display, write_csv
from jaxpure.report.trajectory_figures import trajectory_figures
from jaxpure.storage import files

_INTRODUCTIONS = {
    "evaluate": "Each attacked image is scored on the real defence, which is the purifier followed by the classifier. "
    "A random defence is run several times on each image, with noise that no attack saw, and each run is called a "
    "noise sample. In the name of an attack, the word in parentheses says how the attack obtains its gradient.",
    "certify": "The smoothed classifier adds Gaussian noise of standard deviation σ to an image, denoises and "
    "classifies it, and predicts the most likely class. No perturbation whose L2 norm is below the certified radius of "
    "an image can change that prediction.",
    "trajectory": "How far apart do a clean image and its attacked version move during purification? The attack is "
    "PGD on the classifier alone. Both images get the same forward noise up to the horizon. The L2 distance between "
    "their two chains, with pixels from −1 to 1, is then measured at every noise level t, down to the output at t = 0.",
    "injection": "Does a perturbation change the output more if it enters early or late? A random perturbation of L2 "
    "norm ε is added at position q of the chain, where q = 0 is the first step and q = 1 is the end. The output gap is "
    "the L2 distance between the outputs of the perturbed and the unperturbed chain, and the gain R is that gap "
    "divided by ε.",
    "horizon": "How does accuracy depend on the horizon, the noise level at which purification starts? The attack "
    "sees only the classifier and not the purifier, so the accuracies on attacked images are not robust accuracies. "
    "With shared noise, an attacked image is purified with the same noise as its clean version.",
    "damping": "Does it help to damp the start of the chain? Damping multiplies the updates from the chain's first K "
    "noise levels, including their noise, by a factor α. Each setting is compared with the undamped chain on the same "
    "images.",
    "sensitivity": "Which perturbations does the chain amplify? Differentiating the chain at fixed noise gives the "
    "gain of an infinitesimal perturbation: its size at the output divided by its size at the noise level t where it "
    "is added. The gain is measured in a random direction, in the direction of a PGD attack on the classifier, and in "
    "the direction that the chain amplifies most.",
}
_NOT_PROVENANCE = ("settings", "unused", "warnings", "input_warnings", "probe", "gradient probe")


class _Figure(NamedTuple):
    name: str
    caption: str
    base64_png: str


class _Section(NamedTuple):
    name: str
    introduction: str
    displays: list[Display]
    figures: list[_Figure]
    details: list[str]


def _provenance(description: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in description.items():
        if key in _NOT_PROVENANCE:
            continue
        if isinstance(value, Mapping):
            yield from _provenance(value, f"{prefix}{key}: ")
        elif value is not None:
            yield [prefix + key, f"{value:,.0f}" if key in ("evaluations", "seconds") else str(value)]


def _drawings(content: Content, run: StoredRun) -> dict[str, Iterator[Drawn]]:
    """The figures by experiment. These are generators, so an experiment that the run lacks draws nothing."""
    if content.joined:
        return {"evaluate": evaluations.figures(content.joined)}
    tables, records, sides = content.tables, run.records, run.description.get("image_sides")
    return {
        "certify": certificates.figures(tables),
        "trajectory": trajectory_figures(tables, records, content.paper, sides),
        "injection": injection_figures(tables),
        "horizon": horizon_figures(tables, content.paper),
        "damping": damping_figures(tables),
        "sensitivity": sensitivity_figures(tables, records, sides),
    }


def _sections(content: Content, run: StoredRun, figures_folder: Path) -> Iterator[_Section]:
    for name, drawn in _drawings(content, run).items():
        if name in content.tables:
            introduction = _INTRODUCTIONS[name]
            if unlike := content.unlike_paper.get(name):
                introduction += (
                    " The paper's values are not shown, because this run differs from the paper in these settings: "
                    f"{', '.join(unlike)}."
                )
            figures = [
                _Figure(each.name, each.caption, b64encode(each.save(figures_folder)).decode()) for each in drawn
            ]
            details = [text for about, texts in content.details.items() if about.startswith(name) for text in texts]
            displays = [display for display in content.displays if display.name.startswith(name)]
            yield _Section(name, introduction, displays, figures, details)


def _origin(run: StoredRun) -> tuple[str, Display, Display]:
    rows = list(_provenance(run.description))
    provenance = Display("provenance", "Inputs, software and cost", ["item", "value"], rows)
    return run.name, settings_display(run.description), provenance


@doing("Writing the report")
def write_report(runs: Sequence[StoredRun], out: Path) -> Report:
    """Write everything that is derived from the runs' records into `out`. A run may be unfinished."""
    content, first = content_of(runs), runs[0]
    written = []
    for name, table in content.tables.items():
        written.append(out / f"{name}.csv")
        write_csv(written[-1], table)
    for display in (*content.leads, *content.displays):
        written.append(out / "latex" / f"{display.name}.tex")
        files.write_text(written[-1], latex(display))
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # A name may use letters that the font lacks.
        sections = list(_sections(content, first, out / "figures"))
    drawn = [figure.name for section in sections for figure in section.figures]
    written += [out / "figures" / f"{name}.{suffix}" for name in drawn for suffix in ("pdf", "png")]

    preview = content.is_preview
    summaries = [] if preview else content.displays
    if first.command == "study":
        summaries = [each for each in content.displays if each.name in ("trajectory", "injection", "horizon")]
    report = Report(out / "report.html", content.findings, [*content.leads, *summaries], content.warnings, preview)
    parts = {"sections": sections, "leads": content.leads, "origins": list(map(_origin, runs))}
    write_page(report.page, "page.html.j2", report=report, command=first.command, **parts)
    if not is_run(out):
        write_index(out, runs, written)
    elif content.joined and first.settings.get("protocol") == STANDARD:
        write_entries(out, list(entries_of(content.joined)))
    return report


def build_report(path: Path) -> Report:
    """Write the report of a run into its own folder."""
    return write_report([StoredRun.read(path)], path)


def build_joined_report(folders: Sequence[Named], out: Path) -> Report:
    """Write one report on the run folders into a folder of its own."""
    refuse_other_content(out)
    return write_report(read_runs(folders), out)
