"""The public function that gives our models to PyTorch. It imports torch when it is called."""

import numbers
from typing import TYPE_CHECKING

from jaxpure.errors import InputError
from jaxpure.protocols import Logits, Purify, as_pytree
from jaxpure.pytorch.adapters import ready_for_keys
from jaxpure.settings import require

if TYPE_CHECKING:
    import torch


def to_torch(purify: Purify | None, logits: Logits | None = None, seed: int = 0) -> "torch.nn.Module":
    """Return a `torch.nn.Module` from NCHW images in [0, 1] to their logits or, without `logits`, to purified images.

    Each call draws fresh noise, from `seed`, the number of the call and the image's place in the batch. Its backward
    pass is JAX's gradient at that call's noise. Tensors on a device that JAX uses are shared, and not copied.
    `purify` may be None, for the classifier alone, and `logits` may be random, as `logits(keys, x)`.

    >>> import jaxpure, torch
    >>> model = jaxpure.to_torch(jaxpure.diffusion_purifier(lambda x, s: -x, 10), lambda x: x.mean((1, 2)))
    >>> x = torch.full((2, 3, 8, 8), 0.5, requires_grad=True)
    >>> model(x).sum().backward()
    >>> x.grad.shape
    torch.Size([2, 3, 8, 8])
    """
    if purify is None and logits is None:
        raise InputError("Give a purifier, a classifier or both.")
    require(
        isinstance(seed, numbers.Integral) and 0 <= seed < 2**31, "seed", seed, "a whole number from 0 to 2,147,483,647"
    )
    try:
        from jaxpure.pytorch.defended import Defended
    except ImportError:
        raise InputError("to_torch needs PyTorch: install jaxpure's 'torch' extra.") from None
    classify = None if logits is None else ready_for_keys(as_pytree(logits))
    return Defended(None if purify is None else as_pytree(purify), classify, seed)
