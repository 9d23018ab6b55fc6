"""Translating what earlier releases stored, as it is read. Nothing in a folder is rewritten but its description.

An evaluation of format 1 had one budget and one seed, which only its settings state. From format 2, every record and
the name of every measurement and attack has its own. From format 3, `default_attack` in `run.json` is the attack that
the folder takes when none is named. Any other key that a folder lacks has the value that its work was done under.

In version 1 of the papers' protocols, `diffpure` took all its images from one subset. `lee-kim` took the source's first
images, clipped, and stated nothing of `multi-round`. Before there was a `skip`, a certification took the source's first
images.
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
"""The settings by which a folder keeps its images, as they were for a chunk that does not state them."""
_COLUMNS_ADDED_LATER = {"clean_ensemble": np.nan, "robust_ensemble": np.nan, "stride_warning": "", "projected": False}


def upgraded_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `training.json`, as today's format has it."""
    return {"precision": "float32", "deterministic": False, "channels": 3, **stored}


def upgraded_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `run.json`, as today's format has it."""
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
    """The default attack that a folder began under, judged by its attacks because its description is lost."""
    attacks = " ".join(path.name for path in folder.glob("attacked/*"))
    is_older = f"_{_FIRST_DEFAULT_ATTACK}_exact_" in attacks and f"_{today}_" not in attacks
    return _FIRST_DEFAULT_ATTACK if is_older else today


def protocol_settings_as_begun(stated: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a run's version of its protocol gives, from those that are `stated` today."""
    if settings.get("protocol_version") != 1 or settings["protocol"] == "standard":
        return dict(stated)
    if settings["protocol"] == "lee-kim":
        return {**stated, "subset_seed": None, "scoring": "mean"}
    return {**stated, "subset_size": None, "images": 200 if stated["attack"] == ("bpda-eot",) else 512}


def protocol_options_as_begun(
    stated: Mapping[str, Any], settings: Mapping[str, Any], method: str | None
) -> dict[str, Any]:
    """The options that a run's version of its protocol gives a purifier, from those that are `stated` today."""
    if (settings.get("protocol"), settings.get("protocol_version")) != ("lee-kim", 1):
        return dict(stated)
    return {key: value for key, value in stated.items() if method == "diffpure" and key != "clip"}


def lists_by_class(protocol: str | None, version: int | None) -> bool:
    """Whether that version of a protocol indexes picture files as torchvision lists them."""
    return protocol == "diffpure" or (protocol == "lee-kim" and version != 1)


def skip_as_begun(begun_under: Mapping[str, Any]) -> int | None:
    """The default `skip` of a certification's folder that took the source's first images, and None for any other."""
    return 1 if begun_under.get("skip") == SELECTION_AT_FIRST["skip"] else None


def digest_as_begun(data: Dataset, stored: str | None) -> str:
    """The digest of data whose labels are not used. It is the `stored` one, if only the labels were read otherwise.

    Pictures in a subfolder that is no class once had the label 0, and those of Tiny-ImageNet's `val/images` had none.
    """
    if stored and data.files is not None and data.class_folders is None:
        for labels in (np.zeros(len(data), np.int32), None):
            if dataclasses.replace(data, labels=labels).digest() == stored:
                return stored
    return data.digest()


def shipped_study_as_begun(tables: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The tables of a shipped study, without the `accuracy_sampler` if its folder was begun without one."""
    keeps_it = stored is None or stored["settings"].get("accuracy_sampler")
    return {key: value for key, value in tables.items() if keeps_it or key != "accuracy_sampler"}


def threat_of_stored_images(threat: ThreatModel, shape: tuple[int, ...]) -> ThreatModel:
    """Where a folder's attacked images may lie. Format 2 rounded them to 8 bits without regard to the budget."""
    return with_room_for_bytes(threat, shape) if threat.quantized else threat


def _lacks_seed(measurement: str) -> bool:
    return not measurement.rsplit("/", 1)[-1].isdecimal()


@dataclasses.dataclass(frozen=True)
class WorkTranslation:
    """Translates a folder's chunks and attacks. `implied` has the budget and seed of its work of format 1, if any."""

    implied: Mapping[str, Any]

    @classmethod
    def of(
        cls, folder: Path, stored: Mapping[str, Any] | None, settings: Mapping[str, Any], measurements: Iterable[str]
    ) -> "WorkTranslation":
        """Find it from the `stored` run.json as it is, or from the `settings` under which the folder is adopted."""
        implied = (stored or {}).get("implied", {})
        if stored and stored["format"] == 1 and stored["settings"].get("command") == "evaluate":
            implied = {key: stored["settings"][key] for key in ("budget", "seed")}
        elif not stored and settings.get("command") == "evaluate" and any(map(_lacks_seed, measurements)):
            if len(settings["budget"]) > 1 or len(settings["seed"]) > 1:
                raise InputError(f"Adopt {folder} with the one budget and the one seed that it was begun with.")
            implied = {key: settings[key][0] for key in ("budget", "seed")}
        if implied and (settings.get("scoring") == "ensemble" or settings.get("protocol") == "diffpure"):
            raise InputError(f"{folder} is of format 1, which kept no logits for an ensemble. Choose another --out.")
        return cls(implied)

    def as_json(self) -> dict[str, Any]:
        """The keys that `run.json` must keep for it."""
        return {"implied": self.implied} if self.implied else {}

    def measurement(self, name: str) -> str:
        """Today's name of a measurement that a chunk lists."""
        return f"{name}/{self.implied['budget']}/{self.implied['seed']}" if self.implied and _lacks_seed(name) else name

    def table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """A chunk's table with the columns that it lacks."""
        columns = {**self.implied, **(_COLUMNS_ADDED_LATER if name == "evaluate" else {})}
        return table.assign(**{key: value for key, value in columns.items() if key not in table})

    def attack_folder(self, names: Sequence[str], budget: float, seed: int) -> str | None:
        """The folder that format 1 gave a purifier, attack and gradient, or None for another budget or seed."""
        if self.implied != {"budget": budget, "seed": seed}:
            return None
        readable = "_".join(re.sub(r"[^a-z0-9-]+", "-", name.lower())[:40] for name in names)
        return f"{readable}_{hashlib.sha256('/'.join(names).encode()).hexdigest()[:6]}"


def _plain(values: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted((key, value) for key, value in values.items() if isinstance(value, int | float | str))


def _visible_parts(function: Any) -> list[Any]:
    """A function's source, and the numbers and texts that it is bound to or reads without changing them."""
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
    """An input's stored identity. That of a user's `attack` may be a hash of its text, which is checked here."""
    if attack is None or "sha256" not in stored:
        return stored
    is_same = stored["sha256"] == hashlib.sha256(repr(_visible_parts(attack)).encode()).hexdigest()
    return now if is_same else {**now, **stored}
