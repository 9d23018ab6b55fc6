"""The default models, and the settings that cannot be inferred from the shapes of a checkpoint's tensors."""

import dataclasses
from typing import Any

from jaxpure.settings import Range, Settings, declared, setting

DEFAULT_SCORE, DEFAULT_CLASSIFIER = "ddpm-cifar10", "cifar10-resnet56"
PREDICTIONS = ("noise", "v", "x0")
ATTENTION_ORDERS = ("legacy", "new")


@dataclasses.dataclass(kw_only=True)
class Overrides(Settings):
    """Settings that a checkpoint may not record. Each given value replaces the default of the model's family."""

    mean: tuple[float, ...] | None = setting(
        None,
        "The per-channel mean that normalises the classifier's input, on the [0, 1] pixel scale. Default: the "
        "checkpoint's value, or the usual one for its family.",
        keep_order=True,
    )
    std: tuple[float, ...] | None = setting(
        None,
        "The per-channel standard deviation that normalises the classifier's input, on the [0, 1] pixel scale. "
        "Default: the checkpoint's value, or the usual one for its family.",
        keep_order=True,
    )
    image_size: int | None = setting(
        None,
        "The side, in pixels, of the images that the model was trained on. Default: the checkpoint's value, or the "
        "usual one for its family.",
        within=Range(1),
    )
    ema: bool | None = setting(
        None,
        "Load the moving average (EMA) of the weights, if the checkpoint has one beside the plain weights. By "
        "default, only checkpoints in score_sde's format load their moving average.",
    )
    schedule: str | None = setting(
        None,
        "The noise schedule that the score model was trained on, such as linear, cosine:steps=4000, sub-vp or ve. "
        "Default: the checkpoint's schedule, or the usual one for its family.",
    )
    prediction: str | None = setting(
        None,
        "What the score model's network predicts. Default: what the checkpoint states, and otherwise the noise.",
        choices=PREDICTIONS,
    )
    fir: bool | None = setting(
        None,
        "Whether an NCSN++ applies a FIR filter when it resamples. Default: only if the network has an input pyramid.",
    )
    attention_order: str | None = setting(
        None,
        "The order of the queries, keys and values in the attention layers of an ADM or improved-diffusion U-Net. "
        "Default: legacy.",
        choices=ATTENTION_ORDERS,
    )
    heads: int | None = setting(
        None, "The number of attention heads, for a score model with the same number in every layer.", within=Range(1)
    )
    head_width: int | None = setting(
        None,
        "The number of channels per attention head, for a score model whose heads all have the same width.",
        within=Range(1),
    )

    @property
    def overrides(self) -> dict[str, Any]:
        """The overrides as keyword arguments for `open_model`."""
        return {name: getattr(self, name) for name in declared(Overrides)}
