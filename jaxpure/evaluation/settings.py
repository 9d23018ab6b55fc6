"""An evaluation's settings: the keywords of `jaxpure.evaluate`, and what the command needs besides."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.settings import MAX_DRAWS, AttackSettings
from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, Inputs
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, as_text, same_as, setting

DEFAULT_ATTACK = "auto"
SCORINGS, ENSEMBLE = ("mean", "majority", "worst"), "ensemble"
PROTOCOLS = {"diffpure": "The evaluation of Nie et al. 2022", "lee-kim": "That of Lee and Kim 2023"}


def with_default_attack(given: Mapping[str, Any], default: str = DEFAULT_ATTACK) -> dict[str, Any]:
    """The given settings, with the attack that they imply if they name none.

    Images that were attacked elsewhere need none, a protocol brings its own, and a gradient mode alone means PGD.
    """
    if given.get("attacked"):
        return {"attack": ()} | dict(given)
    if given.get("protocol"):
        return dict(given)
    return {"attack": "pgd" if "gradient" in given else default} | dict(given)


@dataclasses.dataclass(kw_only=True)
class EvaluationOptions(AttackSettings):
    """How purifiers that are already loaded are attacked and scored."""

    attack: tuple[str, ...] = setting(
        DEFAULT_ATTACK,
        "Attacks, as 'jaxpure list' shows, or package.module:name. With --gradient alone, it is pgd.",
        repeatable=True,
        may_be_empty=True,
    )
    attacked: tuple[str, ...] | None = setting(
        None, "Score images that were attacked elsewhere: an .npz, a .pth or a run folder.", repeatable=True
    )
    gradient: tuple[str, ...] = setting("exact", "Gradient modes, as 'jaxpure list' shows.", repeatable=True)
    draws: int = setting(10, "Draws that each image is scored on.", within=Range(1, MAX_DRAWS))
    scoring: str = setting("mean", "What the paper's table and the figures count.", choices=(*SCORINGS, ENSEMBLE))
    quantize: bool = setting(False, "Allow only 8-bit attacked images, as a PNG holds them.")
    seed: tuple[int, ...] = same_as(Inputs, "seed", help="Each fixes all noise of one repetition, as 0,1,2.")
    batch: int | None = same_as(Inputs, "batch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and self.budget[0] * 255 < 1 - 1e-3:
            raise InputError(
                f"A budget of {as_text(self.budget[0])} is below one pixel step, 1/255, so with --quantize no attack "
                "could change an image. Raise the budget, or leave --quantize out."
            )


@dataclasses.dataclass(kw_only=True)
class EvaluationSettings(EvaluationOptions, Inputs):  # type: ignore[misc]  # It has several seeds.
    """The flags of `jaxpure evaluate`, and the keys of a study file's [evaluate]."""

    purifier: tuple[str, ...] = same_as(SharedOptions, "purifier", repeatable=True)
    images: int = same_as(ImageCount, "images", default=512)
    horizons: tuple[int, ...] | None = same_as(
        SharedOptions,
        "horizon",
        default=None,
        help="Steps of 1000 to start from, as 100,200. Default: each purifier's own.",
        may_be_empty=True,
    )
    sampler: str | None = same_as(SharedOptions, "sampler", default=None)
    stride: int | None = same_as(SharedOptions, "stride", default=None)
    weights: str | None = same_as(SharedOptions, "weights")
    protocol: str | None = setting(
        None, "Take a paper's settings, where no flag says otherwise.", choices=tuple(PROTOCOLS)
    )

    @property
    def purifier_defaults(self) -> dict[str, Any]:
        """The options that go to each purifier whose name leaves them open."""
        horizon = self.horizons[0] if self.horizons else None
        return {"horizon": horizon, "sampler": self.sampler, "stride": self.stride, "weights": self.weights}
