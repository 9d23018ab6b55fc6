"""An evaluation's settings, from flags or from the [evaluate] section of a study file."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.defence import GRADIENTS
from jaxpure.attacks.suites import ATTACKS, Protocol
from jaxpure.diffusion.sampler import check_horizon
from jaxpure.errors import InputError, choose
from jaxpure.purifiers.catalogue import split_name
from jaxpure.runs.purifiers import settings_of
from jaxpure.runs.study import Inputs
from jaxpure.settings import build, proper_keys, require

MAX_CELLS = 1000
_LISTS = ("purifier", "attack", "gradient")


@dataclasses.dataclass
class EvaluationSettings(Protocol, Inputs):
    """`horizons`, `sampler`, `stride` and `weights` go to each purifier whose name leaves that option open."""

    purifier: tuple[str, ...] = ("diffusion",)
    attack: tuple[str, ...] = ("pgd",)
    gradient: tuple[str, ...] = ("exact",)
    images: int = 512
    horizons: tuple[int, ...] | None = None
    sampler: str | None = None
    stride: int | None = None
    weights: str | None = None

    def __post_init__(self) -> None:
        Protocol.__post_init__(self)
        Inputs.__post_init__(self)
        require(self.images >= 1, "images", self.images, "1 or more")
        self.attack = tuple(dict.fromkeys(choose("attack", name, ATTACKS) for name in self.attack))
        self.gradient = tuple(dict.fromkeys(choose("gradient", name, GRADIENTS) for name in self.gradient))
        horizons, names = [check_horizon(horizon) for horizon in self.horizons or ()], []
        for name in self.purifier:
            settings = settings_of(name, self.defaults)
            bare, written = split_name(name)
            name = ":".join([bare.lower(), *map("=".join, written.items())]) if settings else name
            varies = len(horizons) > 1 and hasattr(settings, "horizon") and "horizon" not in written
            names += [f"{name}:horizon={horizon}" for horizon in horizons] if varies else [name]
        self.purifier = tuple(dict.fromkeys(names))
        if (cells := len(self.purifier) * len(self.attack) * len(self.gradient)) > MAX_CELLS:
            raise InputError(f"The evaluation has {cells:,} rows; the limit is {MAX_CELLS:,}.")

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that flags give to all purifiers."""
        horizon = self.horizons[0] if self.horizons else None
        return {"horizon": horizon, "sampler": self.sampler, "stride": self.stride, "weights": self.weights}


def _names(key: str, value: Any) -> tuple[str, ...]:
    """Names in the order given. A comma separates them, unless it is part of a path."""
    texts = value if isinstance(value, list | tuple) else [value]
    require(all(isinstance(text, str) for text in texts), key, repr(value), "text in quotes")
    return tuple(
        name.strip() for text in texts for name in re.split(r",(?=\s*[\w.-]*\s*(?:[:,]|$))", text) if name.strip()
    )


def parse_evaluation(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> EvaluationSettings:
    """From a file's keys, at the top or under [evaluate], and from flags, which win unless they are None."""
    top = proper_keys("study", content, EvaluationSettings, ("evaluate",))
    table = top | proper_keys("evaluate", top.pop("evaluate", {}), EvaluationSettings)
    table.pop("evaluate", None)
    table |= proper_keys(
        "evaluate", {key: value for key, value in overrides.items() if value is not None}, EvaluationSettings
    )
    lists = {key: _names(key, table.pop(key)) for key in _LISTS if key in table}
    return build(EvaluationSettings, table, "", **lists)
