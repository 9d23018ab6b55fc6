"""The public function that wraps JAX models as a PyTorch module. It imports torch only when it is called."""

import numbers
from typing import TYPE_CHECKING

from jaxpure.errors import InputError
from jaxpure.protocols import Logits, Purify, as_pytree
from jaxpure.pytorch.adapters import ready_for_keys
from jaxpure.settings import require

if TYPE_CHECKING:
    import torch


def to_torch(purify: Purify | None, logits: Logits | None = None, seed: int = 0) -> "torch.nn.Module":
    """Wrap a JAX purifier, a JAX classifier or both as a `torch.nn.Module`, for attacks written in PyTorch.

    The module accepts a floating-point tensor of shape `(batch, channels, height, width)` with pixels in [0, 1]. It
    converts the images to the channels-last layout of the JAX functions, purifies them and then classifies them.

    Each call of the module draws fresh noise, which is determined by `seed`, the number of earlier calls and the
    image's position in the batch. The backward pass is JAX's gradient with respect to the images, under the same noise
    as that call's forward pass. Second derivatives are not supported. Tensors in float32 on a device that JAX uses are
    shared with JAX instead of being copied.

    Args:
        purify: The purifier `purify(keys, x)`, such as the result of `load_purifier` or `diffusion_purifier`. It maps
            images of shape `(batch, height, width, channels)` in [0, 1] to images of the same shape and range, with
            one random key per image. Give `None` to wrap only the classifier.
        logits: The classifier `logits(x)`, such as the result of `load_classifier`, or a random classifier
            `logits(keys, x)`. It maps images of shape `(batch, height, width, channels)` in [0, 1] to logits. Give
            `None` to wrap only the purifier.
        seed: The seed of the noise, a whole number from 0 to 2³¹ − 1.

    Returns:
        A module in evaluation mode, which returns logits of shape `(batch, classes)`. If `logits` is `None`, the module
            returns the purified images instead, in the shape of its input. The output has the type and the device of
            the input.

    Raises:
        InputError: If `purify` and `logits` are both `None`, if `seed` is invalid, or if PyTorch is not installed.

    Examples:
        Differentiate a toy defence with PyTorch's autograd:

        >>> import jaxpure, torch
        >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
        >>> model = jaxpure.to_torch(purify, lambda x: x.mean((1, 2)))
        >>> x = torch.full((2, 3, 8, 8), 0.5, requires_grad=True)
        >>> logits = model(x)
        >>> logits.shape
        torch.Size([2, 3])
        >>> logits.sum().backward()
        >>> x.grad.shape
        torch.Size([2, 3, 8, 8])
    """
    if purify is None and logits is None:
        raise InputError("to_torch needs a purifier, a classifier or both, but purify and logits are both None.")
    require(
        isinstance(seed, numbers.Integral) and 0 <= seed < 2**31, "seed", seed, "a whole number from 0 to 2,147,483,647"
    )
    try:
        from jaxpure.pytorch.defended import Defended
    except ImportError:
        raise InputError("to_torch needs PyTorch: install jaxpure's 'torch' extra.") from None
    classify = None if logits is None else ready_for_keys(as_pytree(logits))
    return Defended(None if purify is None else as_pytree(purify), classify, seed)
