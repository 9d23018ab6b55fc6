"""The settings of `jaxpure purify`."""

import dataclasses
from typing import Any

from jaxpure.inputs.settings import InputSettings
from jaxpure.names import Named
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Settings, same_as, setting


@dataclasses.dataclass(kw_only=True)
class PurifySettings(Settings):
    """The settings of `jaxpure purify`. With a classifier, each image is classified before and after purification."""

    resize: bool = setting(False, "Crop the centre square of each image and scale it to the model's input size.")
    purifier: Named = same_as(SharedOptions, "purifier")
    weights: str | None = same_as(SharedOptions, "weights")
    score: Named = same_as(InputSettings, "score")
    classifier: Named | None = same_as(InputSettings, "classifier", default=None)
    horizon: int | None = same_as(SharedOptions, "horizon", default=None, other_flag="--horizons")
    sampler: str | None = same_as(SharedOptions, "sampler", default=None)
    stride: int | None = same_as(SharedOptions, "stride", default=None)
    seed: int = same_as(InputSettings, "seed")
    precision: str = same_as(InputSettings, "precision")
    batch: int | None = same_as(InputSettings, "batch")
    deterministic: bool = same_as(InputSettings, "deterministic")
    mean: tuple[float, ...] | None = same_as(InputSettings, "mean")
    std: tuple[float, ...] | None = same_as(InputSettings, "std")
    image_size: int | None = same_as(InputSettings, "image_size")
    ema: bool | None = same_as(InputSettings, "ema")
    schedule: str | None = same_as(InputSettings, "schedule")
    prediction: str | None = same_as(InputSettings, "prediction")
    attention_order: str | None = same_as(InputSettings, "attention_order")
    heads: int | None = same_as(InputSettings, "heads")
    head_width: int | None = same_as(InputSettings, "head_width")
    in_torch: bool = same_as(InputSettings, "in_torch")

    @property
    def purifier_defaults(self) -> dict[str, Any]:
        """The options that the purifier receives, unless its name sets them."""
        return {"horizon": self.horizon, "sampler": self.sampler, "stride": self.stride, "weights": self.weights}
