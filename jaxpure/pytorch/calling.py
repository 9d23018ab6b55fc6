"""Calling a user's module in the form that it takes, and checking what it returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jaxpure.contracts.outputs import described
from jaxpure.errors import InputError
from jaxpure.protocols import Role

CALLS = {"score": "module(x, s)", "classifier": "module(x)", "purifier": "module(x)"}


class Form(NamedTuple):
    """How a module wants to be called. Most take the defaults."""

    time_per_image: bool = False
    """Whether s has one entry for each image, and is no scalar."""
    fewest_images: int = 1
    """A module that squeezes its batch away gets one image twice."""
    needs_autograd: bool = False
    """Whether it takes gradients of its own without turning them on."""


class Caller(nn.Module):
    """The module as a function of NCHW float32 images and, for a score, of a scalar s. Both may be on any device."""

    def __init__(self, name: str, module: nn.Module, role: Role, form: Form) -> None:
        super().__init__()
        self.name, self.module, self.role, self.form = name, module, role, form
        floats = (tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point())
        first = next(floats, torch.empty(0, dtype=torch.float32, device="cpu"))
        self.device, self.dtype = first.device, first.dtype

    def forward(self, x: Tensor, *times: Tensor) -> Tensor:
        images = len(x)
        # A copy, since the module may write to it.
        x = x.to(self.device, self.dtype).expand(max(images, self.form.fewest_images), -1, -1, -1).clone()
        shape, wide = len(x) if self.form.time_per_image else (), torch.promote_types(self.dtype, torch.float32)
        times = tuple(s.to(self.device, wide).expand(shape).clone() for s in times)
        return self._checked(self.module(x, *times), x.shape)[:images].float()

    def _checked(self, output: Any, given: torch.Size) -> Tensor:
        if self.role == "score" and hasattr(output, "sample"):
            raise InputError(
                f"{self.name} is a diffusers network, which takes a timestep and predicts the noise. Give its folder "
                "or hub id, or wrap it in a module that takes s in (0, 1] and returns the score."
            )
        is_classifier = self.role == "classifier"
        if is_classifier and not isinstance(output, Tensor):
            output = getattr(output, "logits", output)
        if isinstance(output, Tensor) and output.is_floating_point():
            whole = output[None] if given[0] == 1 and output.ndim == (1 if is_classifier else 3) else output
            if (whole.ndim == 2 and len(whole) == given[0]) if is_classifier else whole.shape == given:
                return whole
        wanted = f"({given[0]}, classes)" if is_classifier else tuple(given)
        raise InputError(
            f"{self.name} returns {described(output)} for x of shape {tuple(given)}, but as a {self.role}, "
            f"{CALLS[self.role]} must return one tensor of floats, of shape {wanted}."
        )
