"""An evaluation's settings: the keywords of `jaxpure.evaluate`, and what the command needs besides."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxpure.attacks.settings import MAX_DRAWS, AttackSettings
from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, InputSettings
from jaxpure.names import Named
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, as_text, same_as, setting

if TYPE_CHECKING:
    from jaxpure.data.dataset import Dataset

DEFAULT_ATTACK = "auto"
IMAGENET_SIDE = 224
SCORINGS, ENSEMBLE = ("mean", "majority", "worst"), "ensemble"
PROTOCOLS = {"diffpure": "The evaluation of Nie et al. 2022", "lee-kim": "That of Lee and Kim 2023"}


def is_imagenet(settings: Mapping[str, Any]) -> bool:
    """Whether a protocol takes its values for ImageNet, and not those for CIFAR-10."""
    return settings["data"].lower() == "imagenet" or (settings["crop"] or 0) >= IMAGENET_SIDE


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

    attack: tuple[Named, ...] = setting(
        DEFAULT_ATTACK,
        "Attacks, as 'jaxpure list' shows, or package.module:name. With --gradient alone, it is pgd.",
        repeatable=True,
        may_be_empty=True,
        has_options=True,
    )
    attacked: tuple[Named, ...] | None = setting(
        None, "Score images that were attacked elsewhere: an .npz, a .pth or a run folder.", repeatable=True
    )
    gradient: tuple[str, ...] = setting("exact", "Gradient modes, as 'jaxpure list' shows.", repeatable=True)
    draws: int = setting(10, "Draws that each image is scored on.", within=Range(1, MAX_DRAWS))
    scoring: str = setting("mean", "What the paper's table and the figures count.", choices=(*SCORINGS, ENSEMBLE))
    quantize: bool = setting(False, "Allow only 8-bit attacked images, as a PNG holds them.")
    seed: tuple[int, ...] = same_as(InputSettings, "seed", help="Each fixes all noise of one repetition, as 0,1,2.")
    batch: int | None = same_as(InputSettings, "batch")
    protocol: str | None = setting(
        None, "Take a paper's settings, where no flag says otherwise.", choices=tuple(PROTOCOLS)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and self.budget[0] * 255 < 1 - 1e-3:
            raise InputError(
                f"A budget of {as_text(self.budget[0])} is below one pixel step, 1/255, so with --quantize no attack "
                "could change an image. Raise the budget, or leave --quantize out."
            )


@dataclasses.dataclass(kw_only=True)
class EvaluationSettings(EvaluationOptions, InputSettings):  # type: ignore[misc]  # It has several seeds.
    """The flags of `jaxpure evaluate`, and the keys of a study file's [evaluate]."""

    purifier: tuple[Named, ...] = same_as(SharedOptions, "purifier", repeatable=True)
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

    @property
    def purifier_defaults(self) -> dict[str, Any]:
        """The options that go to each purifier whose name leaves them open."""
        horizon = self.horizons[0] if self.horizons else None
        return {"horizon": horizon, "sampler": self.sampler, "stride": self.stride, "weights": self.weights}

    def select_images(self, source: "Dataset", by_class: bool = False) -> "Dataset":
        if self.protocol and source.image_size >= IMAGENET_SIDE and not is_imagenet(self.as_stored()):
            raise InputError(
                f"{source.name} has images of ImageNet's size. Give --crop {source.image_size}, for the protocol's "
                "values there."
            )
        return super().select_images(source, by_class=self.protocol == "diffpure")
