"""An evaluation's settings: the keywords of `jaxpure.evaluate`, and the further flags of the command."""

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
    STANDARD: "jaxpure's proposed protocol for comparable results. It also writes an entry for the leaderboard",
    "diffpure": "The evaluation protocol of the DiffPure paper (Nie et al. 2022)",
    "lee-kim": "The evaluation protocol of Lee and Kim 2023: PGD with EOT on a surrogate gradient",
}
PROTOCOL_VERSIONS = {STANDARD: 1, "diffpure": 2, "lee-kim": 2}
"""A protocol's version rises when its values change, since a run folder keeps the values that it was begun with."""


def is_imagenet(settings: Mapping[str, Any]) -> bool:
    """Whether a protocol uses its values for ImageNet, and not those for CIFAR-10."""
    return settings["data"].lower() == "imagenet" or (settings.get("crop") or 0) >= IMAGENET_SIDE


class Subsets(NamedTuple):
    """The random subsets that one of DiffPure's figures is a mean over. Their seeds are 0, 1, 2 and so on."""

    number: int
    size: int

    def __str__(self) -> str:
        return f"{self.number} subsets of {self.size}"


def diffpure_attacks(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The run's attacks that appear in DiffPure's paper, or `autoattack-rand` if none does."""
    attacks = dict.fromkeys(map(name_in, settings["attack"]))
    return tuple(name for name in attacks if name in ("autoattack-rand", "bpda-eot")) or ("autoattack-rand",)


def subsets_of(settings: Mapping[str, Any]) -> Subsets:
    """DiffPure's subsets for the run's data and attacks. A run with both attacks uses those of AutoAttack."""
    if is_imagenet(settings):
        return Subsets(32, 16)
    return Subsets(5, 200) if diffpure_attacks(settings) == ("bpda-eot",) else Subsets(8, 64)


def with_default_attack(given: Mapping[str, Any], default: str = DEFAULT_ATTACK) -> dict[str, Any]:
    """The given settings, with the attack that they imply if they name none.

    Images that were attacked elsewhere need no attack, a protocol sets its own, and a gradient mode alone means PGD.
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
        "The attacks to run: names from 'jaxpure list', with options as in pgd:eot=4, or your own function as "
        "package.module:name. If --gradient is given without --attack, the attack is pgd.",
        repeatable=True,
        may_be_empty=True,
        has_options=True,
    )
    eot: int | None = same_as(
        AttackSettings,
        "eot",
        help="The number of EOT samples: the noise samples of the defence that each gradient is averaged over. A "
        "list, as in 1,4,16, runs each attack at each number. Default: each attack's own number.",
        metavar="LIST",
    )
    max_calls: int | None = setting(
        None,
        "Shorten each built-in attack so that its search makes at most this many calls of the purifier's networks "
        "per image. Default: no limit.",
        within=Range(1),
    )
    attacked: tuple[Named, ...] | None = setting(
        None,
        "Score images that were attacked elsewhere: an .npz, .npy or .pth file, a folder of image files, or a "
        "run folder.",
        repeatable=True,
    )
    gradient: tuple[str, ...] = setting(
        "exact",
        "How attacks obtain their gradient through the purifier: gradient modes from 'jaxpure list'. The attacks "
        "auto, staged and bpda-eot choose their own.",
        repeatable=True,
    )
    draws: int = setting(
        10,
        "The number of noise samples that each image is scored on, if the defence is random.",
        within=Range(1, MAX_DRAWS),
    )
    scoring: str = setting(
        "mean",
        "How an image is scored from its noise samples in the main table, the findings and the figures: by the share "
        "that is classified correctly (mean), by the most frequent class (majority), as correct only if all samples "
        "are (worst), or by the mean logits (ensemble).",
        choices=(*SCORINGS, ENSEMBLE),
    )
    quantize: bool = setting(False, "Restrict attacks to 8-bit images, such as a PNG file can hold.")
    known_noise: bool = setting(
        False, "Let the attacker know the defence's noise for each image, and score the image on that same noise."
    )
    ensemble: int = setting(
        1,
        "Make the defence an ensemble: attack and score the mean logits of this many purifications.",
        within=Range(1, 1000),
    )
    seed: tuple[int, ...] = same_as(
        InputSettings,
        "seed",
        help="The random seed, which fixes all noise. A list, as in 0,1,2, repeats the evaluation for each seed.",
    )
    batch: int | None = same_as(InputSettings, "batch")
    protocol: str | None = setting(
        None,
        "Use the settings of jaxpure's standard protocol or of a paper's protocol. Any setting that you give "
        "overrides the protocol's.",
        choices=tuple(PROTOCOLS),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, is_given in (("--quantize", self.quantize), (f"--protocol {self.protocol}", self.protocol)):
            if is_given and self.norm not in USUAL_NORMS:
                raise InputError(
                    f"{flag} supports only the norm {' or '.join(USUAL_NORMS)}, but this run's norm is {self.norm}."
                )
        if self.known_noise and self.protocol:
            raise InputError(
                f"--protocol {self.protocol} scores each image on fresh noise, so it cannot be combined with "
                "--known-noise, which scores it on noise that the attacker knows. Leave out one of them."
            )
        if self.known_noise and self.attacked:
            raise InputError(
                "--attacked cannot be combined with --known-noise, because images that were attacked elsewhere were "
                "made without knowledge of this run's noise. Leave out one of them."
            )
        if self.quantize and self.budget[0] * 255 < 1 - 1e-3:
            raise InputError(
                f"A budget of {as_text(self.budget[0])} is below one pixel step, 1/255, so with --quantize no attack "
                "could change an image. Raise the budget, or leave out --quantize."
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
        help="The classifier: a name from 'jaxpure list', a checkpoint, a folder, a hub id, package.module:name "
        "or file.py:name. Write LABEL=MODEL to name it in the tables.",
        may_have_label=True,
    )
    purifier: tuple[Named, ...] = same_as(
        SharedOptions,
        "purifier",
        help="The purifiers to evaluate: names from 'jaxpure list', or your own as package.module:name or "
        "file.py:name. Write LABEL=NAME to label a purifier's row. An option with several numbers, as in "
        "blur:sigma=0.5,0.9, makes one row for each number.",
        repeatable=True,
        may_have_label=True,
    )
    images: int | None = same_as(
        ImageCount,
        "images",
        default=None,
        help="The number of images to evaluate. A larger number extends an existing run. Default: "
        f"{DEFAULT_IMAGES}, or the protocol's number, or the number of images in --attacked.",
    )
    subset_size: int | None = setting(
        None,
        "Select the images as consecutive random subsets of this size, as DiffPure does. The first subset has "
        "the seed --subset-seed, and each later subset has the next seed.",
        within=Range(1),
    )
    horizons: tuple[int, ...] | None = same_as(
        SharedOptions,
        "horizon",
        default=None,
        help="The noise level (t*), out of 1000, at which purification starts. A list, as in 100,200, makes one "
        "row for each level. Default: each purifier's own level.",
        may_be_empty=True,
    )
    sampler: str | None = same_as(SharedOptions, "sampler", default=None)
    stride: int | None = same_as(SharedOptions, "stride", default=None)
    weights: str | None = same_as(SharedOptions, "weights")
    preview: bool = setting(False, "Mark the report as a preview, whose numbers should not be quoted.")
    protocol_version: int | None = None
    """The version of the protocol that the run folder was begun with. It is read from the folder."""

    @property
    def purifier_defaults(self) -> dict[str, Any]:
        """The options that are passed to each purifier that does not set them after its name."""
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
                f"{source.name} has images of ImageNet's size. Give --crop {source.image_size}, so that the protocol "
                "uses its ImageNet settings."
            )
        count = self.image_counts(source)["images"]
        if self.subset_size:
            order = subsets_in_turn(source, self.subset_seed or 0, self.subset_size)
            return select_in_order(source, order, count, self.offset, self.classes)
        by_class = lists_by_class(self.protocol, self.protocol_version)
        return source.select(count, self.offset, self.subset_seed, self.classes, by_class=by_class)
