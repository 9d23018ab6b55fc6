"""`jaxpure.run`, which runs a command from Python and accepts objects in place of paths."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from jaxpure.api.kinds import KINDS, kind_of, read_tables
from jaxpure.api.parts import build_study_report, check_later_parts, parse_parts
from jaxpure.api.results import Result, load_run
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.dataset import Dataset
from jaxpure.devices import hosts
from jaxpure.devices.start import DETERMINISTIC_FLAGS, open_devices
from jaxpure.errors import InputError
from jaxpure.inputs.labels import label_objects
from jaxpure.protocols import true_float32
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.report.build import build_report
from jaxpure.runs.job import Estimate
from jaxpure.runs.progress import meter
from jaxpure.storage.files import refuse_unwritable
from jaxpure.study.settings import EXPERIMENTS

Study = str | os.PathLike[str] | Mapping[str, Any]
Out = str | os.PathLike[str] | None
_COMMANDS = ("evaluate", "certify", *EXPERIMENTS)


def _as_dataset(data: Any) -> Dataset:
    images, labels = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
    return Dataset.from_arrays("The data", np.asarray(images), None if labels is None else np.asarray(labels))


@overload
def run(study: Study, out: Out = None, *, dry_run: Literal[False] = False, **flags: Any) -> Result: ...
@overload
def run(study: Study, out: Out = None, *, dry_run: Literal[True], **flags: Any) -> Estimate: ...
@true_float32()
def run(study: Study, out: Out = None, *, dry_run: bool = False, **flags: Any) -> Result | Estimate:
    """Run an evaluation, a certification or a study in a run folder, write its report, and return its results.

    If a run is interrupted, the same call resumes it.

    Args:
        study: What to run. This is the name of a command (`"evaluate"`, `"certify"`, `"injection"` and so on), the name
            of a built-in study, the path of a study file, or a dict with the tables of such a file. If `"evaluate"`
            holds a list of tables, each evaluation runs in its own subfolder, and their results are joined.
        out: The run folder. The default is `runs/NAME`, after the command or the study.
        dry_run: If true, estimate the cost of the remaining work, and write nothing.
        **flags: The command's flags, with underscores in place of hyphens. `score` and `classifier` may be functions or
            PyTorch modules. `data` may be an array of images, or a pair of images and labels. `purifier`, `attack` and
            `attacked` also accept objects, and a dict from names to objects gives them names. In an evaluation or a
            certification, `purifier=None` means the classifier without a purifier.

    Returns:
        A `Result`, as `load_run` returns it. With `dry_run`, the result is instead a named tuple with the remaining
        network `evaluations`, the `memory` in bytes per device, and the remaining `seconds`. The evaluations and
        seconds are upper bounds if images can stop early, as they do under an attack or with `residual`.

    Raises:
        InputError: If a setting, a model or the data cannot be used, or if `out` holds a run with conflicting settings.

    Examples:
        >>> import jaxpure, numpy as np, tempfile
        >>> images = np.full((2, 8, 8, 3), 0.5)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     study = {"injection": {"horizons": 10, "epsilons": 0.1, "positions": [0.2, 0.8]}, "coupling": "shared"}
        ...     result = jaxpure.run(study, out, score=lambda x, s: -x, data=images, control_images=0)
        >>> result.table("injection").q.tolist(), len(result.records("injection"))
        ([0.2, 0.8], 4)
    """
    if isinstance(study, Mapping):
        name = next((key.lower() for key in study if key.lower() in _COMMANDS), "study")
    elif isinstance(study, str | os.PathLike):
        name = command if (command := os.fspath(study).lower()) in _COMMANDS else Path(study).stem
    else:
        raise InputError(
            f"study must be the name of a command or a study, a path or a dict, not a {type(study).__name__}."
        )
    folder = Path(out).expanduser() if out else Path("runs", name)
    if not dry_run:
        refuse_unwritable(folder)
    content = study if isinstance(study, Mapping) else read_tables(os.fspath(study), flags, folder)
    kind = kind_of(content)
    if flags.get("purifier", ()) is None and kind is not KINDS["study"]:
        flags["purifier"] = "none"
    flags = {key: value for key, value in flags.items() if value is not None}
    if not isinstance(flags.get("data", ""), str | os.PathLike):
        flags["data"] = data = _as_dataset(flags["data"])
        if not _states_images({**content, **dict.fromkeys(flags)}):
            flags.setdefault("images", len(data.select(None, flags.get("offset", 0), None, flags.get("classes"))))

    parts = parse_parts(content, label_objects(flags, [*PURIFIERS, *ATTACKS], kind.settings), folder)
    is_deterministic = any(part.settings.deterministic for part in parts)
    if is_deterministic and DETERMINISTIC_FLAGS not in os.environ.get("XLA_FLAGS", ""):
        raise InputError(f"For deterministic=True, put {DETERMINISTIC_FLAGS} in XLA_FLAGS before JAX starts.")
    open_devices(in_torch=any(part.settings.in_torch for part in parts))
    if dry_run:
        return Estimate.of_all([part.open().estimate() for part in parts])
    check_later_parts(parts)
    for part in parts:
        opened = part.open()
        with meter(kind.unit_for(part.settings)) as progress:
            opened.execute(progress.begin)
            if hosts.leads():
                build_report(part.folder)
    if parts[0].name:
        if hosts.leads():
            build_study_report(parts, folder)
        hosts.meet(folder)
    return load_run(folder)


def _states_images(content: Mapping[str, Any]) -> bool:
    values = (each for value in content.values() for each in (value if isinstance(value, list) else [value]))
    tables = [content, *(value for value in values if isinstance(value, Mapping))]
    return any(key.lower() in ("images", "skip") for table in tables for key in table)
