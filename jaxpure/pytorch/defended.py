"""A JAX purifier and classifier as a `torch.nn.Module`, for attacks that are written in PyTorch."""

import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array
from torch import Tensor, nn

from jaxpure.diffusion.activations import recomputing
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.errors import InputError
from jaxpure.models.random_classifier import with_keys
from jaxpure.protocols import Logits, Purify, true_float32


def _is_shared(device: torch.device) -> bool:
    """Whether JAX computes on that device. It may see fewer of a machine's GPUs than PyTorch does."""
    if (device.type, jax.default_backend()) == ("cuda", "gpu"):
        return any(own.local_hardware_id == device.index for own in jax.local_devices())
    return device.type == jax.default_backend() == "cpu"


def to_jax(tensor: Tensor) -> Array:
    """Convert a tensor to an array, without a copy if the tensor is on a device that JAX uses."""
    tensor = tensor.detach().contiguous()
    if not _is_shared(tensor.device) or tensor.is_pinned():  # JAX asks its CUDA back end for pinned memory.
        return jnp.asarray(tensor.cpu().numpy())
    with torch.cuda.device_of(tensor):  # PyTorch exports only the tensors of its current GPU.
        return jax.dlpack.from_dlpack(tensor)


def _on_one_device(arguments: tuple[Any, ...], x: Tensor) -> tuple[tuple[Any, ...], Array]:
    """The arguments and the images as arrays. The weights follow images that are on another GPU than the first."""
    images = to_jax(x)
    (device,) = images.devices()
    return arguments if device == jax.local_devices()[0] else jax.device_put(arguments, device), images


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Convert an array to a tensor on `device`, without a copy if the array is already there."""
    return (torch.from_dlpack(array) if _is_shared(device) else torch.from_numpy(np.array(array))).to(device)


@true_float32()
def _defended(purify: Purify | None, logits: Logits | None, seed: int, call: Array, x: Array) -> Array:
    """Purify and classify NCHW images, with noise that the seed and the number of the call determine."""
    x, keys = jnp.moveaxis(x, 1, -1), addressed(image_keys(seed, jnp.arange(len(x))), Stream.CALL, call)
    if purify is not None:
        x = purify(keys, x)
    return (jnp.moveaxis(x, -1, 1) if logits is None else with_keys(logits, keys)(x)).astype(jnp.float32)


_forward = jax.jit(_defended)


@jax.jit
@true_float32()
def _backward(pull: Any, cotangent: Array) -> Array:
    return pull(cotangent)[0]


@jax.jit
def _with_pullback(arguments: tuple[Any, ...], x: Array) -> tuple[Array, Any]:
    with recomputing():  # PyTorch may hold the pullbacks of any number of calls.
        return jax.vjp(functools.partial(_defended, *arguments), x)


class _ThroughJax(torch.autograd.Function):
    """The pullback holds the forward pass's states, so any number of backward passes see its noise."""

    @staticmethod
    def forward(context: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        output, context.pull = _with_pullback(*_on_one_device(arguments, x))
        return to_tensor(output, x.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return to_tensor(_backward(context.pull, to_jax(cotangent)), cotangent.device), None


class _Calls:
    """Counts a module's calls, and knows the batch sizes that they have compiled. DataParallel's replicas share it."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._count = 0
        self._widths: set[int] = set()

    def next_number(self) -> int:
        with self._lock:
            self._count += 1
            return self._count - 1

    def width_for(self, images: int) -> int:
        """The batch size to pad to. Attacks drop broken images, and padding is cheaper than recompiling."""
        with self._lock:
            width = min((width for width in self._widths if images <= width < 2 * images), default=images)
            self._widths.add(width)
            return width


class Defended(nn.Module):
    """The module that `jaxpure.to_torch` returns."""

    def __init__(self, purify: Purify | None, logits: Logits | None, seed: int) -> None:
        super().__init__()
        self._arguments, self._calls = (purify, logits, np.int32(seed)), _Calls()
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        is_nhwc = x.ndim == 4 and x.shape[1] > 4 and (x.shape[3] == 3 or x.shape[2:] == (x.shape[1], 1))
        if x.ndim != 4 or not x.is_floating_point() or is_nhwc:
            raise InputError(
                "The module from to_torch needs a batch of floating-point images in [0, 1] with shape (batch, "
                f"channels, height, width), but got {x.dtype} of shape {tuple(x.shape)}."
            )
        arguments = (*self._arguments, np.uint32(self._calls.next_number()))
        missing = self._calls.width_for(len(x)) - len(x)
        padded = torch.cat([x, x[:missing].detach()]).float() if missing else x.float()
        if padded.requires_grad and torch.is_grad_enabled():
            output = _ThroughJax.apply(padded, arguments)
        else:
            placed, images = _on_one_device(arguments, padded)
            output = to_tensor(_forward(*placed, images), x.device)
        return (output[: len(x)] if missing else output).to(x.dtype)
