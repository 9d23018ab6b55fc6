"""The default models, and what a checkpoint's shapes do not tell."""

import dataclasses
from typing import Any

from jaxpure.settings import Range, Settings, declared, setting

DEFAULT_SCORE, DEFAULT_CLASSIFIER = "ddpm-cifar10", "cifar10-resnet56"
PREDICTIONS = ("noise", "v", "x0")
ATTENTION_ORDERS = ("legacy", "new")


@dataclasses.dataclass(kw_only=True)
class Overrides(Settings):
    """Each replaces the default of the checkpoint's family."""

    mean: tuple[float, ...] | None = setting(
        None, "The classifier's channel means, if not its family's.", keep_order=True
    )
    std: tuple[float, ...] | None = setting(
        None, "The classifier's channel deviations, if not its family's.", keep_order=True
    )
    image_size: int | None = setting(
        None, "The size that a model was trained at, if not its family's.", within=Range(1)
    )
    ema: bool | None = setting(None, "Take a checkpoint's moving average of the weights. Default: score_sde's alone.")
    schedule: str | None = setting(
        None, "The score model's noise schedule, if not its family's: linear, cosine:steps=4000, sub-vp, ve and others."
    )
    prediction: str | None = setting(None, "What the score network predicts, if not the noise.", choices=PREDICTIONS)
    fir: bool | None = setting(None, "Whether an NCSN++ filters when it resamples.")
    attention_order: str | None = setting(
        None, "How an ADM or IDDPM orders its queries, keys and values. Default: legacy.", choices=ATTENTION_ORDERS
    )
    heads: int | None = setting(None, "A score model's number of attention heads, if that is fixed.", within=Range(1))
    head_width: int | None = setting(
        None, "A score model's channels per attention head, if those are fixed.", within=Range(1)
    )

    @property
    def overrides(self) -> dict[str, Any]:
        """The overrides as keyword arguments for `open_model`."""
        return {name: getattr(self, name) for name in declared(Overrides)}
