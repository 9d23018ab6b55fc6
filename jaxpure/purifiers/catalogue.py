"""Purifiers by name. A name with options is written `gdmp:distance=ssim:rounds=2`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxpure.errors import InputError, choose
from jaxpure.purifiers import adp, baselines, chains, dual_path, ebm, jpeg, restoring
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import Setting, declared, proper_keys

PURIFIERS: dict[str, type[PurifierOptions]] = {
    "none": baselines.IdentityOptions,
    "diffusion": chains.DiffusionOptions,
    "diffpure": chains.DiffPureOptions,
    "damped": chains.DampedOptions,
    "multi-round": chains.MultiRoundOptions,
    "gdmp": chains.GDMPOptions,
    "ilvr": chains.ILVROptions,
    "dda": chains.DDAOptions,
    "oap": restoring.OAPOptions,
    "oap-guided": chains.OAPGuidedOptions,
    "dual-path": dual_path.DualPathOptions,
    "disco": restoring.DiscoOptions,
    "adp": adp.ADPOptions,
    "ebm": ebm.EBMOptions,
    "jpeg": jpeg.JPEGOptions,
    "blur": baselines.BlurOptions,
}

HORIZON_IN_NAME = re.compile(r":horizon=(\d+)(?=:|$)")


def summary_of(name: str) -> str:
    """What a purifier is, and the names of its options."""
    kind = PURIFIERS[name]
    return f"{kind.__doc__} ({', '.join(declared(kind))})" if declared(kind) else f"{kind.__doc__}"


def split_name(text: str) -> tuple[str, dict[str, str]]:
    """The name and the options of "name:key=value:key=value"."""
    name, *pairs = re.split(r":(?=\s*[\w-]+\s*=)", text.strip())
    options = {key.strip().lower(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
    if len(options) < len(pairs):
        raise InputError(f"{text} gives an option twice.")
    return name, options


def _can_take(option: Setting | None, value: Any) -> bool:
    if option is None or value is None:
        return False
    return not option.declaration.choices or str(value).strip().lower() in option.declaration.choices


def options_of(text: str, defaults: Mapping[str, Any] = {}, **keywords: Any) -> PurifierOptions:  # noqa: B006
    """A named purifier's options. Of the `defaults`, those apply that it can take and that `text` does not give."""
    name, written = split_name(text)
    name = choose("purifier", name, PURIFIERS)
    kind = PURIFIERS[name]
    if not declared(kind) and (written or keywords):
        raise InputError(f"The purifier {name} has no options.")
    fitting = {key: value for key, value in defaults.items() if _can_take(declared(kind).get(key), value)}
    return kind(**fitting | proper_keys(name, written | keywords, kind))
