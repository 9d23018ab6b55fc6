"""Translating, on reading, the folders that earlier releases stored. Only a folder's description is ever rewritten.

An evaluation of format 1 had one budget and one seed, which only its settings state. From format 2, every record, and
the name of every measurement and attack, includes its budget and seed. From format 3, `default_attack` in `run.json` is
the attack that the folder uses when none is named. Any other key that a folder lacks is given the value with which its
work was done.

In version 1 of the papers' protocols, `diffpure` drew all its images from one subset. `lee-kim` used the first images
of the source, clipped its purifier's output, and set no options for `multi-round`. Before the setting `skip` existed,
a certification used the first images of the source.
"""

import dataclasses
import dis
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.attacks.stored import with_room_for_bytes
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.threats.base import ThreatModel

_FIRST_DEFAULT_ATTACK = "pgd"
_OPTIONS_ADDED_LATER: dict[Any, dict[str, Any]] = {
    "diffpure": {"clip": True},
    "multi-round": {"clip": True, "surrogate": "longer"},
    **{method: {"sampler": "ddpm"} for method in ("gdmp", "ilvr", "dda", "oap-guided", "dual-path")},
}
SELECTION_AT_FIRST = {"protocol_version": 1, "subset_size": None, "skip": 1}
"""The settings that select a folder's images, with the values that apply to a chunk which does not record them."""
_COLUMNS_ADDED_LATER = {"clean_ensemble": np.nan, "robust_ensemble": np.nan, "stride_warning": "", "projected": False}


def upgraded_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the content of a `training.json` to the current format."""
    return {"precision": "float32", "deterministic": False, "channels": 3, **stored}


def upgraded_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the content of a `run.json` to the current format."""
    settings = {**stored["settings"], "deterministic": stored["settings"].get("deterministic", False)}
    inputs = {name: _OPTIONS_ADDED_LATER.get(own.get("method"), {}) | own for name, own in stored["inputs"].items()}
    inputs["data"].setdefault("channels", 3)
    upgraded = {key: value for key, value in stored.items() if key != "implied"} | {
        "settings": settings,
        "inputs": inputs,
    }
    # Before the choice of kernels was recorded, only float32 had any, and `kernels` lists those that were taken.
    if taken := [name.split()[0] for name in stored.get("kernels", ())]:
        upgraded.setdefault("chosen_kernels", {"float32": taken})
    if settings.get("command") == "certify":
        settings.setdefault("skip", SELECTION_AT_FIRST["skip"])
    if settings.get("command") == "evaluate":
        settings.setdefault("quantize", False)
        settings.setdefault("ensemble", 1)
        settings.setdefault("max_calls", None)
        settings.setdefault("known_noise", False)
        if settings.get("protocol"):
            settings.setdefault("protocol_version", SELECTION_AT_FIRST["protocol_version"])
        if stored["format"] == 1:
            settings |= {"budget": [settings["budget"]], "seed": [settings["seed"]]}
        if stored["format"] < 3:
            upgraded["default_attack"] = _FIRST_DEFAULT_ATTACK
    return upgraded


def default_attack_of_work(folder: Path, today: str) -> str:
    """Infer the default attack with which a folder was started from its stored attacks, when its `run.json` is lost."""
    attacks = " ".join(path.name for path in folder.glob("attacked/*"))
    is_older = f"_{_FIRST_DEFAULT_ATTACK}_exact_" in attacks and f"_{today}_" not in attacks
    return _FIRST_DEFAULT_ATTACK if is_older else today


def protocol_settings_as_begun(stated: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the settings that the current protocol has `stated` to those of the run's version of that protocol."""
    if settings.get("protocol_version") != 1 or settings["protocol"] == "standard":
        return dict(stated)
    if settings["protocol"] == "lee-kim":
        return {**stated, "subset_seed": None, "scoring": "mean"}
    return {**stated, "subset_size": None, "images": 200 if stated["attack"] == ("bpda-eot",) else 512}


def protocol_options_as_begun(
    stated: Mapping[str, Any], settings: Mapping[str, Any], method: str | None
) -> dict[str, Any]:
    """Convert the purifier options that the current protocol has `stated` to those of the run's version of it."""
    if (settings.get("protocol"), settings.get("protocol_version")) != ("lee-kim", 1):
        return dict(stated)
    return {key: value for key, value in stated.items() if method == "diffpure" and key != "clip"}


def lists_by_class(protocol: str | None, version: int | None) -> bool:
    """Whether that version of a protocol indexes image files in the order in which torchvision lists them."""
    return protocol == "diffpure" or (protocol == "lee-kim" and version != 1)


def skip_as_begun(begun_under: Mapping[str, Any]) -> int | None:
    """Return the default `skip` for a certification folder that used the source's first images, and otherwise None."""
    return 1 if begun_under.get("skip") == SELECTION_AT_FIRST["skip"] else None


def digest_as_begun(data: Dataset, stored: str | None) -> str:
    """Return the digest of data whose labels are not used, or the `stored` digest if only the labels differ from it.

    Earlier releases gave the label 0 to images in a subfolder that is not a class, and gave no labels to the images in
    Tiny-ImageNet's `val/images`.
    """
    if stored and data.files is not None and data.class_folders is None:
        for labels in (np.zeros(len(data), np.int32), None):
            if dataclasses.replace(data, labels=labels).digest() == stored:
                return stored
    return data.digest()


def shipped_study_as_begun(tables: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the tables of a built-in study, without `accuracy_sampler` if its folder was started without one."""
    keeps_it = stored is None or stored["settings"].get("accuracy_sampler")
    return {key: value for key, value in tables.items() if keeps_it or key != "accuracy_sampler"}


def threat_of_stored_images(threat: ThreatModel, shape: tuple[int, ...]) -> ThreatModel:
    """The threat model that stored attacked images must satisfy. Format 2 ignored the budget in rounding to 8 bits."""
    return with_room_for_bytes(threat, shape) if threat.quantized else threat


def _lacks_seed(measurement: str) -> bool:
    return not measurement.rsplit("/", 1)[-1].isdecimal()


@dataclasses.dataclass(frozen=True)
class WorkTranslation:
    """The translation of a folder's chunks and attacks. `implied` holds the budget and seed of any work in format 1."""

    implied: Mapping[str, Any]

    @classmethod
    def of(
        cls, folder: Path, stored: Mapping[str, Any] | None, settings: Mapping[str, Any], measurements: Iterable[str]
    ) -> "WorkTranslation":
        """Infer the translation from the unconverted `stored` run.json, or from the `settings` of an adopted folder."""
        implied = (stored or {}).get("implied", {})
        if stored and stored["format"] == 1 and stored["settings"].get("command") == "evaluate":
            implied = {key: stored["settings"][key] for key in ("budget", "seed")}
        elif not stored and settings.get("command") == "evaluate" and any(map(_lacks_seed, measurements)):
            if len(settings["budget"]) > 1 or len(settings["seed"]) > 1:
                raise InputError(
                    f"{folder} was started with a single budget and a single seed. To adopt it, give only that budget "
                    "and that seed."
                )
            implied = {key: settings[key][0] for key in ("budget", "seed")}
        if implied and (settings.get("scoring") == "ensemble" or settings.get("protocol") == "diffpure"):
            raise InputError(
                f"{folder} is in the older format 1, which did not store the logits that ensemble scoring needs. "
                "Choose another --out."
            )
        return cls(implied)

    def as_json(self) -> dict[str, Any]:
        """The keys that `run.json` must keep for this translation."""
        return {"implied": self.implied} if self.implied else {}

    def measurement(self, name: str) -> str:
        """Return the current name of a measurement that a chunk lists."""
        return f"{name}/{self.implied['budget']}/{self.implied['seed']}" if self.implied and _lacks_seed(name) else name

    def table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Add the missing columns to a chunk's table."""
        columns = {**self.implied, **(_COLUMNS_ADDED_LATER if name == "evaluate" else {})}
        return table.assign(**{key: value for key, value in columns.items() if key not in table})

    def attack_folder(self, names: Sequence[str], budget: float, seed: int) -> str | None:
        """The folder name that format 1 gave to a purifier, attack and gradient, or None for another budget or seed."""
        if self.implied != {"budget": budget, "seed": seed}:
            return None
        readable = "_".join(re.sub(r"[^a-z0-9-]+", "-", name.lower())[:40] for name in names)
        return f"{readable}_{hashlib.sha256('/'.join(names).encode()).hexdigest()[:6]}"


def _plain(values: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted((key, value) for key, value in values.items() if isinstance(value, int | float | str))


def _visible_parts(function: Any) -> list[Any]:
    """A function's source, and the numbers and strings that it is bound to or reads without changing them."""
    if isinstance(function, functools.partial):
        return [_plain(dict(enumerate(function.args))), _plain(function.keywords), *_visible_parts(function.func)]
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        return [_plain(getattr(function.__self__, "__dict__", {})), *_visible_parts(function.__func__)]
    if not inspect.isfunction(function):
        return _visible_parts(function.__call__) if inspect.ismethod(function.__call__) else []
    try:
        source: Any = inspect.getsource(function)
    except OSError:  # It was typed at a prompt.
        source = (function.__code__.co_code, _plain(dict(enumerate(function.__code__.co_consts))))
    outer = inspect.getclosurevars(function)
    changed = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("STORE_")}
    read = {name: value for name, value in {**outer.globals, **outer.nonlocals}.items() if name not in changed}
    return [source, _plain(read), _plain(function.__kwdefaults__ or {})]


def comparable_identity(stored: Mapping[str, Any], now: Mapping[str, Any], attack: Callable[..., Any] | None) -> Any:
    """Return an input's stored identity in a form that can be compared with the identity that it has `now`.

    Older folders identify a user's `attack` by a hash of its source code, which is checked here.
    """
    if attack is None or "sha256" not in stored:
        return stored
    is_same = stored["sha256"] == hashlib.sha256(repr(_visible_parts(attack)).encode()).hexdigest()
    return now if is_same else {**now, **stored}
