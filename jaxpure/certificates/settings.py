"""The flags of `jaxpure certify`, and the keys of a study file's [certify]."""

import dataclasses

from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, InputSettings
from jaxpure.settings import Range, same_as, setting

MAX_SAMPLES = 10_000_000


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
    images: int = same_as(ImageCount, "images", default=500)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha ** (1 / self.samples) < 0.5:
            raise InputError(f"{self.samples} samples can certify nothing at alpha = {self.alpha:g}. Give more.")
