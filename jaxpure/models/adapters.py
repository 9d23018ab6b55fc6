"""Networks as `score(x, s)` and `logits(x)`. Only this module handles time scales and pixel normalisation."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxpure.contracts.channels import repeated
from jaxpure.contracts.outputs import require_finite
from jaxpure.devices.memory import LARGEST_BATCH, equal_parts, fitting_batch, halvings, memory_of, with_first_that_fits
from jaxpure.devices.stored_programs import StoredJit
from jaxpure.diffusion.schedule import sigma
from jaxpure.errors import InputError
from jaxpure.models.noise_prediction import predict_noise
from jaxpure.models.schedules import Schedule
from jaxpure.models.unet import UNet
from jaxpure.protocols import Images, Logits


def _checked(x: Images, channels: int, multiple: int) -> Images:
    """Check the images' shape and type. The networks are convolutional, so a side may be any multiple of `multiple`."""
    x = jnp.asarray(x)
    fits = x.ndim == 4 and x.shape[3] == channels and not (x.shape[1] % multiple or x.shape[2] % multiple)
    if not (fits and jnp.issubdtype(x.dtype, jnp.floating)):
        raise InputError(
            f"The model needs floating-point NHWC images with {channels} channels, whose height and width are "
            f"multiples of {multiple}, but it got {x.dtype} images of shape {x.shape}."
        )
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class ScoreModel(nnx.Module):
    """A diffusion network as the function `score(x, s)`.

    The score is `-ε / σ(s)`, where ε is the noise that the network predicts and σ(s) is the standard deviation of the
    noise at diffusion time s. The states x have the shape `(batch, height, width, channels)` and are on the scale
    from -1 to 1. The time s is the noise level divided by 1,000. The score has the shape of x.

    Attributes:
        network: The U-Net, as a Flax NNX module.
        schedule: The noise schedule that the network was trained on. It defaults to that of the network's family.
        image_size: The side of the images that the network was trained on, in pixels.
        channels: The number of image channels.
        guessed: The names of the settings that the checkpoint does not record and that jaxpure guessed. A run tests
            them against its images.
        stated: The names of the settings that the checkpoint does not record and that the user gave. A run tests
            these too.
    """

    def __init__(
        self,
        network: UNet,
        schedule: Schedule | None = None,
        guessed: tuple[str, ...] = (),
        stated: tuple[str, ...] = (),
    ) -> None:
        self.network, self.guessed, self.stated = network, guessed, stated
        self.schedule = schedule or network.usual_schedule()
        self.image_size: int = network.config.image_size
        self.channels: int = network.config.channels

    def _evaluate(self, x: Images, s: Any, timestep: Callable[[Array], Array]) -> tuple[Images, Images | None]:
        x = _checked(x, self.channels, 2 ** (len(self.network.config.widths) - 1))
        s = jnp.asarray(s, x.dtype).reshape(-1)
        noise, code = predict_noise(self.network, self.schedule, x, s, timestep)
        return -noise / sigma(s).reshape(-1, 1, 1, 1), code

    def with_variance(self, x: Images, s: Float[Array, ""] | float) -> tuple[Images, Images | None]:
        """Return the score, and the network's output in [-1, 1] that encodes the variance of the reverse step.

        The second result is None unless the network learned a variance on the noise levels of jaxpure's samplers.
        """
        return self._evaluate(x, s, self.network.timestep)

    def as_in_diffpure(self, x: Images, s: Float[Array, ""] | float) -> Images:
        """Return the score, with the time input that DiffPure's code gives to networks of this family."""
        return self._evaluate(x, s, self.network.diffpure_timestep)[0]

    def __call__(self, x: Images, s: Float[Array, ""] | float) -> Images:
        return self.with_variance(x, s)[0]


class Classifier(nnx.Module):
    """A classification network as the function `logits(x) = network((x - mean) / std)`.

    The images x have the shape `(batch, height, width, channels)` and pixels in [0, 1]. The logits have the shape
    `(batch, classes)`. If the network expects colour images, the channel of a grey image is repeated.

    Attributes:
        network: The network, which receives normalised images.
        mean: The mean of each channel, for the normalisation.
        std: The standard deviation of each channel, for the normalisation.
        image_size: The side of the images that the network was trained on, in pixels.
        classes: The number of classes.
        channels: The number of image channels that the network expects.
        guessed: The names of the settings that the checkpoint does not record and that jaxpure guessed. A run tests
            them against its images.
        stated: The names of the settings that the checkpoint does not record and that the user gave. A run tests
            these too.
    """

    def __init__(
        self,
        network: Any,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        guessed: tuple[str, ...] = (),
        stated: tuple[str, ...] = (),
    ) -> None:
        self.network, self.guessed, self.stated = network, guessed, stated
        self.mean, self.std = mean, std
        self.image_size: int = network.config.image_size
        self.classes: int = network.config.classes
        self.channels: int = getattr(network.config, "channels", 3)

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        x = _checked(repeated(x, self.channels), self.channels, getattr(self.network, "size_multiple", 4))
        return self.network((x - jnp.asarray(self.mean, x.dtype)) / jnp.asarray(self.std, x.dtype))


@StoredJit
def _predict(logits: Logits, images: Images) -> jax.Array:
    values = logits(images)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def logits_all(
    logits: Logits, images: Float[np.ndarray, "n h w c"], names: Iterable[object] | None = None
) -> Float[np.ndarray, "n classes"]:
    """The logits of each image in [0, 1], in batches that fit the device. `names` identify the images in errors."""
    rows = range(len(images))

    def needed(batch: int) -> int:
        return memory_of(_predict.lower(logits, images[equal_parts(rows, batch)[0]]).compile())

    def predict(batch: int) -> np.ndarray:
        return np.concatenate([_predict(logits, images[part]) for part in equal_parts(rows, batch)])[: len(rows)]

    most = min(len(rows), LARGEST_BATCH)
    batches = halvings(fitting_batch(needed, most, most))
    values = with_first_that_fits(predict, batches, "predictions of {} images at a time".format)
    message = "The classifier's logits for image {} are not finite, so the image cannot be classified."
    require_finite(values, rows if names is None else names, message.format)
    return values


def predict_all(
    logits: Logits, images: Float[np.ndarray, "n h w c"], names: Iterable[object] | None = None
) -> Int[np.ndarray, " n"]:
    """The most likely class of each image, by `logits_all`."""
    return logits_all(logits, images, names).argmax(-1).astype(np.int32)
