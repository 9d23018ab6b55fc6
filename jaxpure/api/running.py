"""`jaxpure.run`: any command that fills a run folder, with objects in place of paths."""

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
    """Run a study in the folder `out`, write its report, and return it as `load_run` does. The same call resumes.

    `study` is a command ("evaluate", "certify", "injection" and so on), a study's name or file, or a dict with a file's
    tables. The keywords are the command's flags. `score` and `classifier` may be functions or PyTorch modules, and
    `data` a pair of images and labels. `purifier`, `attack` and `attacked` may hold objects too, which a mapping names.
    A list of tables under "evaluate" runs each into a subfolder, and returns them joined.
    In an evaluation or a certification, `purifier=None` is the bare classifier.
    With `dry_run`, nothing is written, and the result has the `evaluations`, `memory` and `seconds` that are left.
    Where images can stop early, as under an attack or with `residual`, evaluations and seconds are upper bounds.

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
        raise InputError(f"A study is a name, a file or a dict, not a {type(study).__name__}.")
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
