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
        (0.25, 0.5, 1.0), "The noise's deviations, on the 0 to 1 scale.", within=Range(0, 50, open_low=True)
    )
    samples: int = setting(100_000, "The draws that bound the top class's chance.", within=Range(1, MAX_SAMPLES))
    selection_samples: int = setting(100, "The draws that choose that class.", within=Range(1, MAX_SAMPLES))
    alpha: float = setting(0.001, "The chance that a certificate is wrong.", within=Range(0, 0.5, open_low=True))
    purifier: str = setting("diffusion", "What removes the noise, in one call.", choices=("diffusion", "none"))
    images: int | None = same_as(
        ImageCount,
        "images",
        default=None,
        help=f"How many images. A larger number extends a run. Default: {PUBLISHED_IMAGES}, or all that --skip takes.",
    )
    skip: int | None = setting(
        None,
        f"Take every k-th image. Default: what spreads {PUBLISHED_IMAGES} over the data, as 20 does on CIFAR-10.",
        within=Range(1, 2**31 - 1),
    )
    default_skip: int | None = None
    """The `skip` that the run's folder began under, where that is not today's default. The folder sets it."""

    def as_stored(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_stored().items() if key != "default_skip"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha ** (1 / self.samples) < 0.5:
            raise InputError(f"{self.samples} samples can certify nothing at alpha = {self.alpha:g}. Give more.")
        if self.subset_seed is not None and self.skip not in (None, 1):
            raise InputError("--skip and --subset-seed are two ways to choose the images. Give one of them.")

    def selection(self, source: "Dataset") -> dict[str, int]:
        """The `skip` and the number of `images` that the run takes from that source."""
        from jaxpure.data.subsets import passes

        spread = 1 if self.subset_seed is not None else max(1, len(source) // PUBLISHED_IMAGES)
        skip = self.skip or self.default_skip or spread
        if self.images:
            return {"skip": skip, "images": self.images}
        rows = passes(source, self.skip or 1)[0]
        held = sum(label in self.classes for label in source.require_labels()[rows]) if self.classes else len(rows)
        if self.skip and held <= self.offset:
            raise InputError(f"--skip {skip} takes {held} images of {source.name}, too few for offset {self.offset}.")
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
