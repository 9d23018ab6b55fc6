"""Purifiers by name. A name with options is written `gdmp:distance=ssim:rounds=2`."""

from collections.abc import Mapping
from typing import Any

from jaxpure.errors import InputError, choose
from jaxpure.names import Named
from jaxpure.purifiers import (
    adp,
    baselines,
    chains,
    dual_path,
    ebm,
    freqpure,
    jpeg,
    mimic,
    restoring,
    score_optimisation,
)
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import Setting, declared, proper_keys, same_value

PURIFIERS: dict[str, type[PurifierOptions]] = {
    "none": baselines.IdentityOptions,
    "diffusion": chains.DiffusionOptions,
    "diffpure": chains.DiffPureOptions,
    "damped": chains.DampedOptions,
    "multi-round": chains.MultiRoundOptions,
    "gdmp": chains.GDMPOptions,
    "ilvr": chains.ILVROptions,
    "dda": chains.DDAOptions,
    "adbm": chains.ADBMOptions,
    "mimic": mimic.MimicOptions,
    "freqpure": freqpure.FreqPureOptions,
    "lm": score_optimisation.LMOptions,
    "scoreopt": score_optimisation.ScoreOptOptions,
    "oap": restoring.OAPOptions,
    "oap-guided": chains.OAPGuidedOptions,
    "dual-path": dual_path.DualPathOptions,
    "disco": restoring.DiscoOptions,
    "adp": adp.ADPOptions,
    "ebm": ebm.EBMOptions,
    "jpeg": jpeg.JPEGOptions,
    "blur": baselines.BlurOptions,
}


def summary_of(name: str) -> str:
    """A purifier's description, with the names of its options."""
    kind = PURIFIERS[name]
    return f"{kind.__doc__} ({', '.join(declared(kind))})" if declared(kind) else f"{kind.__doc__}"


def _can_take(option: Setting | None, value: Any) -> bool:
    if option is None or value is None:
        return False
    choices = option.declaration.choices
    return not choices or any(same_value(value, choice) for choice in choices)


def options_of(named: Named, defaults: Mapping[str, Any] = {}, **keywords: Any) -> PurifierOptions:  # noqa: B006
    """The options of a built-in purifier.

    A value in `defaults` applies if the purifier accepts it, and neither the name nor a keyword sets that option.
    """
    name = choose("purifier", "none" if named.source is None else named.source, PURIFIERS)
    kind = PURIFIERS[name]
    if not declared(kind) and (named.options or keywords):
        raise InputError(f"The purifier {name} has no options. Give its name alone.")
    fitting = {key: value for key, value in defaults.items() if _can_take(declared(kind).get(key), value)}
    return kind(**fitting | proper_keys(name, named.options | keywords, kind))
