"""One of the paper's experiments, or `auto` on `diffpure`, on a pack's models: a stage of `benchmarks.everything`.

The work grows in steps, first by horizons and then by images, and the tables are written again after each. A run folder
cannot change its horizons, so each horizon has its own folder, and the tables are made from the records of all folders.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.packed import read_manifest, unpack
from benchmarks.scripts import run_script
from benchmarks.tables import write_tables
from benchmarks.time_plan import GROWING
from jaxpure.api.kinds import kind_of
from jaxpure.cli.signals import stopping_on_signals
from jaxpure.devices.memory import LARGEST_BATCH
from jaxpure.devices.start import start
from jaxpure.evaluation.settings import DEFAULT_IMAGES
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.progress import meter
from jaxpure.runs.records import joined
from jaxpure.runs.study_files import read_study
from jaxpure.storage import files
from jaxpure.study.parsing import parse_study

# The images of the first step, and of each later one. The first 32 also run the null controls. Equal steps have equal
# shapes, which are compiled once, and an experiment with few chains needs more images to fill a device.
_IMAGES = {"trajectory": (32, 128), "horizon": (64, 64), "damping": (32, 32), "injection": (32, 32), "auto": (4, 4)}
_TINY_IMAGES = 2
_TINY = {
    "trajectory": {"horizons": [4]},
    "horizon": {"horizons": [2, 4]},
    "damping": {"horizons": [4], "alphas": [0.5], "steps": [2]},
    "injection": {"horizons": [5], "epsilons": [1e-3], "positions": [0.2, 0.8], "check_images": 1},
    "auto": {"horizons": [2], "iterations": 2, "eot": 1, "draws": 2},
}
_REHEARSAL = "This is a rehearsal, with a few steps on two images. Do not quote its numbers."


class Step(NamedTuple):
    """A run in the folder `name`: a study's tables, and the flags that say how far to go."""

    name: str
    content: Mapping[str, Any]
    flags: Mapping[str, Any]


def steps(stage: str, packed_images: int, *, tiny: bool) -> Iterator[Step]:
    """The stage's steps in their order, up to the paper's size or the end of the pack's images."""
    overrides = _TINY[stage] if tiny else {}
    if stage == "auto":
        content = {"evaluate": {"purifier": "diffpure", "attack": "auto", **overrides}}
        runs, most = {"run": {}}, DEFAULT_IMAGES
    else:
        content = {stage: read_study("paper")[stage] | overrides} | ({"control_images": 1} if tiny else {})
        experiment = parse_study(content, {}).experiments[stage]
        runs, most = {f"horizon-{h}": {"horizons": [h]} for h in experiment.horizons}, experiment.images
    first, more = (1, 1) if tiny else _IMAGES[stage]
    most = min(packed_images, _TINY_IMAGES if tiny else most)
    for images in [*range(first, most, more), most]:
        yield from (Step(name, content, flags | {"images": images}) for name, flags in runs.items())


def _run(step: Step, inputs: Mapping[str, Any], out: Path, warnings: list[str]) -> None:
    """Fill the step's run folder, without drawing its report. The folder keeps the `warnings` for any later report."""
    kind, folder = kind_of(step.content), out / step.name
    settings = kind.parse(step.content, {**inputs, **step.flags}, folder)
    run = kind.open(settings, folder)
    warnings = [*warnings, *run.description.earlier_input_warnings]
    run.description = dataclasses.replace(run.description, earlier_input_warnings=warnings)
    with meter(kind.unit_for(settings)) as progress:
        run.execute(progress.begin)


def write_stage_tables(out: Path, manifest: Mapping[str, Any], warnings: list[str]) -> None:
    """Make the tables that one run with the records of all the stage's folders would have. Each gets the `warnings`."""
    folders = [RunFolder(path.parent) for path in sorted(out.glob("*/run.json"))]
    descriptions = [folder.description() for folder in folders]
    description = descriptions[0]
    # The pack has the first images of its source, so the paper's values apply as they would to the source.
    description["inputs"]["data"]["sha256"] = manifest["data_sha256"]
    content = content_of([StoredRun(out, description, joined([folder.records() for folder in folders]), out.name)])
    devices = dict.fromkeys(each["device"]["kind"] for each in descriptions)
    precisions = dict.fromkeys(f"{work} in {name}" for each in descriptions for work, name in each["precision"].items())
    origin = "{score} and {classifier} on {data}. ".format_map(manifest["names"])
    origin += f"On {' and '.join(devices)}: {', '.join(precisions)}."
    displays = [
        dataclasses.replace(each, notes=[*each.notes, origin], warnings=[*dict.fromkeys([*warnings, *each.warnings])])
        for each in (*content.leads, *content.displays)
    ]
    tables = {
        name: table if "warning" in table else table.assign(warning=" ".join(warnings))
        for name, table in content.tables.items()
    }
    write_tables(out, tables, displays)


def grow(stage: str, pack: Path, unpacked: Path, out: Path, seconds: float, *, tiny: bool) -> None:
    """Take the stage's next step, and further ones until `seconds` have passed. A step that is begun is finished."""
    deadline, manifest, grown = time.monotonic() + seconds, read_manifest(pack), out / "steps.json"
    warnings = [manifest["note"], *[_REHEARSAL] * tiny]
    finished = files.read_json(grown)["finished"] if grown.exists() else 0
    # Searching for the batch would compile every program twice. One that does not fit is halved.
    batch = {} if jax.default_backend() == "cpu" else {"batch": LARGEST_BATCH}
    for step in itertools.islice(steps(stage, len(manifest["labels"]), tiny=tiny), finished, None):
        print(f"{stage}, {step.name}: up to image {step.flags['images']}", flush=True)
        _run(step, unpack(pack, unpacked) | batch, out, warnings)
        write_stage_tables(out, manifest, warnings)
        finished += 1
        files.write_json(grown, {"finished": finished})
        if time.monotonic() >= deadline:
            return
    print(f"{stage} has all its horizons and images.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=GROWING)
    for name in ("pack", "unpacked", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    with stopping_on_signals():
        start()
        grow(**vars(arguments))


if __name__ == "__main__":
    run_script(main)
