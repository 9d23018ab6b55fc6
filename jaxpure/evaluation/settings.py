"""An evaluation's settings: the keywords of `jaxpure.evaluate`, and what the command needs besides."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxpure.attacks.settings import IMAGENET_SIDE, MAX_DRAWS, AttackSettings
from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, InputSettings
from jaxpure.names import Named, name_in
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, as_text, same_as, setting
from jaxpure.threats.norms import USUAL_NORMS, threat_model

if TYPE_CHECKING:
    from jaxpure.data.dataset import Dataset
    from jaxpure.threats.base import ThreatModel

DEFAULT_ATTACK = "auto"
DEFAULT_IMAGES = 512
SCORINGS, ENSEMBLE = ("mean", "majority", "worst"), "ensemble"
STANDARD = "standard"
PROTOCOLS = {
    STANDARD: "Our proposal for a common table. It writes an entry for the leaderboard",
    "diffpure": "The evaluation of Nie et al. 2022",
    "lee-kim": "The evaluation of Lee and Kim 2023",
}
PROTOCOL_VERSIONS = {STANDARD: 1, "diffpure": 2, "lee-kim": 2}
"""A version rises when its protocol's values change, since a run folder keeps those that it began under."""


def is_imagenet(settings: Mapping[str, Any]) -> bool:
    """Whether a protocol takes its values for ImageNet, and not those for CIFAR-10."""
    return settings["data"].lower() == "imagenet" or (settings.get("crop") or 0) >= IMAGENET_SIDE


class Subsets(NamedTuple):
    """The random subsets that one of DiffPure's figures is a mean over. Their seeds are 0, 1, 2 and so on."""

    number: int
    size: int

    def __str__(self) -> str:
        return f"{self.number} subsets of {self.size}"


def diffpure_attacks(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the run's attacks that DiffPure's paper has, or else its first."""
    attacks = dict.fromkeys(map(name_in, settings["attack"]))
    return tuple(name for name in attacks if name in ("autoattack-rand", "bpda-eot")) or ("autoattack-rand",)


def subsets_of(settings: Mapping[str, Any]) -> Subsets:
    """DiffPure's subsets for the run's data and attacks. A run with both attacks takes AutoAttack's."""
    if is_imagenet(settings):
        return Subsets(32, 16)
    return Subsets(5, 200) if diffpure_attacks(settings) == ("bpda-eot",) else Subsets(8, 64)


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
    eot: int | None = same_as(
        AttackSettings,
        "eot",
        help="Draws of the defence's noise in each gradient. 1,4,16 makes a column each. Default: each attack's own.",
        metavar="LIST",
    )
    max_calls: int | None = setting(
        None,
        "Shorten each attack until its search takes at most this many calls of the purifier's networks per image.",
        within=Range(1),
    )
    attacked: tuple[Named, ...] | None = setting(
        None, "Score images that were attacked elsewhere: an .npz, a .pth or a run folder.", repeatable=True
    )
    gradient: tuple[str, ...] = setting("exact", "Gradient modes, as 'jaxpure list' shows.", repeatable=True)
    draws: int = setting(10, "Draws that each image is scored on.", within=Range(1, MAX_DRAWS))
    scoring: str = setting("mean", "What the paper's table and the figures count.", choices=(*SCORINGS, ENSEMBLE))
    quantize: bool = setting(False, "Allow only 8-bit attacked images, as a PNG holds them.")
    known_noise: bool = setting(False, "The attacker knows each image's noise, and is scored on that same noise.")
    ensemble: int = setting(1, "Attack and score the mean logits of so many purifications.", within=Range(1, 1000))
    seed: tuple[int, ...] = same_as(InputSettings, "seed", help="Each fixes all noise of one repetition, as 0,1,2.")
    batch: int | None = same_as(InputSettings, "batch")
    protocol: str | None = setting(
        None, "Take the standard settings or a paper's, where no flag says otherwise.", choices=tuple(PROTOCOLS)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, is_given in (("--quantize", self.quantize), (f"--protocol {self.protocol}", self.protocol)):
            if is_given and self.norm not in USUAL_NORMS:
                raise InputError(f"{flag} takes the norm {' or '.join(USUAL_NORMS)}, not {self.norm}.")
        if self.known_noise and self.protocol:
            raise InputError(f"--protocol {self.protocol} scores on fresh noise, so it cannot take --known-noise.")
        if self.known_noise and self.attacked:
            raise InputError(
                "Images that were attacked elsewhere were made without knowing this run's noise, so --attacked cannot "
                "take --known-noise."
            )
        if self.quantize and self.budget[0] * 255 < 1 - 1e-3:
            raise InputError(
                f"A budget of {as_text(self.budget[0])} is below one pixel step, 1/255, so with --quantize no attack "
                "could change an image. Raise the budget, or leave --quantize out."
            )

    def threat_model(self, budget: float | None = None) -> "ThreatModel":
        """What an attack may do to an image at that budget, which is by default the smallest."""
        return threat_model(self.norm, self.budget[0] if budget is None else budget, quantized=self.quantize)


@dataclasses.dataclass(kw_only=True)
class EvaluationSettings(EvaluationOptions, InputSettings):  # type: ignore[misc]  # It has several seeds.
    """The flags of `jaxpure evaluate`, and the keys of a study file's [evaluate]."""

    classifier: Named = same_as(
        InputSettings,
        "classifier",
        help="The classifier, given as a score model is. LABEL=MODEL names it in the tables.",
        may_have_label=True,
    )
    purifier: tuple[Named, ...] = same_as(
        SharedOptions,
        "purifier",
        help="As 'jaxpure list' shows, package.module:name or file.py:name. LABEL=NAME labels a row, and an option "
        "with several numbers, as in blur:sigma=0.5,0.9, makes a row for each.",
        repeatable=True,
        may_have_label=True,
    )
    images: int | None = same_as(
        ImageCount,
        "images",
        default=None,
        help=f"How many images. A larger number extends a run. Default: {DEFAULT_IMAGES}, or the protocol's.",
    )
    subset_size: int | None = setting(
        None, "Take random subsets of this size in turn, with the seeds from --subset-seed on.", within=Range(1)
    )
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
    protocol_version: int | None = None
    """The version of the protocol that the run's folder began under. The folder sets it."""

    @property
    def purifier_defaults(self) -> dict[str, Any]:
        """The options that go to each purifier whose name leaves them open."""
        horizon = self.horizons[0] if self.horizons else None
        return {"horizon": horizon, "sampler": self.sampler, "stride": self.stride, "weights": self.weights}

    def image_counts(self, source: "Dataset") -> dict[str, int]:
        """The run's `images`. Under DiffPure's protocol, also the `protocol_images` that its subsets hold together."""
        from jaxpure.data.subsets import union_size

        if self.protocol != "diffpure":
            return {"images": self.images or DEFAULT_IMAGES}
        subsets = subsets_of(self.as_stored())
        in_subsets = union_size(len(source), self.subset_seed or 0, subsets.size, subsets.number)
        return {"images": self.images or in_subsets, "protocol_images": in_subsets}

    def select_images(self, source: "Dataset", by_class: bool = False) -> "Dataset":
        from jaxpure.data.subsets import select_in_order, subsets_in_turn
        from jaxpure.runs.older_formats import lists_by_class

        if self.protocol and source.image_size >= IMAGENET_SIDE and not is_imagenet(self.as_stored()):
            raise InputError(
                f"{source.name} has images of ImageNet's size. Give --crop {source.image_size}, for the protocol's "
                "values there."
            )
        count = self.image_counts(source)["images"]
        if self.subset_size:
            order = subsets_in_turn(source, self.subset_seed or 0, self.subset_size)
            return select_in_order(source, order, count, self.offset, self.classes)
        by_class = lists_by_class(self.protocol, self.protocol_version)
        return source.select(count, self.offset, self.subset_seed, self.classes, by_class=by_class)
