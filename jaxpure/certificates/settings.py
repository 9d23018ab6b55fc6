"""The flags of `jaxpure certify`, and the keys of a study file's [certify]."""

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, InputSettings
from jaxpure.settings import Range, same_as, setting

if TYPE_CHECKING:
    from jaxpure.data.dataset import Dataset

MAX_SAMPLES = 10_000_000
PUBLISHED_IMAGES = 500


@dataclasses.dataclass(kw_only=True)
class CertificateSettings(InputSettings):
    """A certification's settings. The defaults are those of Cohen, Rosenfeld and Kolter 2019."""

    sigmas: tuple[float, ...] = setting(
        (0.25, 0.5, 1.0),
        "The standard deviations (σ) of the Gaussian smoothing noise, with pixels from 0 to 1. Each image is "
        "certified at each σ.",
        within=Range(0, 50, open_low=True),
    )
    samples: int = setting(
        100_000,
        "The number of noise samples per image (n) that give the lower bound on the top class's probability.",
        within=Range(1, MAX_SAMPLES),
    )
    selection_samples: int = setting(
        100,
        "The number of noise samples per image (n0) that choose the top class before it is certified.",
        within=Range(1, MAX_SAMPLES),
    )
    alpha: float = setting(
        0.001,
        "The largest allowed probability that an image's certificate is wrong.",
        within=Range(0, 0.5, open_low=True),
    )
    purifier: str = setting(
        "diffusion",
        "The denoiser in front of the classifier: diffusion removes the noise in one call of the score model, and "
        "none classifies the noisy image.",
        choices=("diffusion", "none"),
    )
    images: int | None = same_as(
        ImageCount,
        "images",
        default=None,
        help="The number of images to certify. A larger number extends an existing run. Default: "
        f"{PUBLISHED_IMAGES}, or all the images that --skip selects.",
    )
    skip: int | None = setting(
        None,
        f"Certify every N-th image of the data set. Default: the N that spreads {PUBLISHED_IMAGES} images over the "
        "data set, which is 20 on CIFAR-10.",
        within=Range(1, 2**31 - 1),
    )
    default_skip: int | None = None
    """The `skip` that the run folder was begun with, if the default has changed since. It is read from the folder."""

    def as_stored(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_stored().items() if key != "default_skip"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha ** (1 / self.samples) < 0.5:
            raise InputError(
                f"--samples {self.samples} is too few to certify any radius at --alpha {self.alpha:g}. Raise --samples."
            )
        if self.subset_seed is not None and self.skip not in (None, 1):
            raise InputError("--skip and --subset-seed are two ways to choose the images. Give only one of them.")

    def selection(self, source: "Dataset") -> dict[str, int]:
        """The `skip` and the number of `images` that the run selects from that source."""
        from jaxpure.data.subsets import passes

        spread = 1 if self.subset_seed is not None else max(1, len(source) // PUBLISHED_IMAGES)
        skip = self.skip or self.default_skip or spread
        if self.images:
            return {"skip": skip, "images": self.images}
        rows = passes(source, self.skip or 1)[0]
        held = sum(label in self.classes for label in source.require_labels()[rows]) if self.classes else len(rows)
        if self.skip and held <= self.offset:
            raise InputError(
                f"--skip {skip} selects {held} images of {source.name}, which is too few for --offset {self.offset}. "
                "Lower --skip or --offset."
            )
        left = max(1, held - self.offset)  # `Dataset.select` refuses an offset past the end.
        return {"skip": skip, "images": left if self.skip else min(left, PUBLISHED_IMAGES)}

    def select_images(self, source: "Dataset", by_class: bool = False) -> "Dataset":
        import numpy as np

        from jaxpure.data.subsets import passes, select_in_order

        selection = self.selection(source)
        if selection["skip"] == 1:
            return source.select(selection["images"], self.offset, self.subset_seed, self.classes)
        order = np.concatenate(passes(source, selection["skip"]))
        return select_in_order(source, order, selection["images"], self.offset, self.classes)
