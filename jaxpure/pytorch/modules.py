"""jaxpure's private copy of a user's module, in evaluation mode. The user's object is never run or changed."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jaxpure.errors import InputError


class Normalised(nn.Module):
    """Computes module((x - mean) / std). If `reverses` is true, the channels are first put in BGR order."""

    def __init__(self, module: nn.Module, mean: Sequence[float], std: Sequence[float], reverses: bool = False) -> None:
        super().__init__()
        self.module, self.reverses = module, reverses
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32, device="cpu")[:, None, None])

    def forward(self, x: Tensor) -> Any:
        return self.module(((x.flip(1) if self.reverses else x) - self.mean.to(x)) / self.std.to(x))


def _uncopyable_attributes(module: nn.Module) -> Iterator[Any]:
    """Yield the attributes that `deepcopy` fails on, such as an open file, a lock or the weight of `weight_norm`."""
    parts = {id(part): part for part in module.modules()}
    for part in parts.values():
        for value in (value for name, value in vars(part).items() if name not in ("_parameters", "_buffers")):
            try:
                copy.deepcopy(value, dict(parts))
            except Exception:  # An object's own way of copying itself may raise anything.
                yield value


def private_copy(module: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """Copy a module to the CPU in `dtype`. Without a `dtype`, the copy keeps the module's device and precision."""
    if any(map(nn.parameter.is_lazy, _named_tensors(module).values())):
        raise InputError(
            f"{type(module).__name__} has lazy layers whose weights are not initialised. Load its weights first."
        )
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module
    with torch.inference_mode(False), torch.no_grad():
        copies: dict[int, Any] = {id(value): value for value in _uncopyable_attributes(module)}
        shared = set(copies)
        own = copy.deepcopy(module, copies)
        # Layers in a plain list are not submodules, and the module's own `eval` would miss them.
        others = [part for key, part in copies.items() if isinstance(part, nn.Module) and key not in shared]
        registered = set(own.modules())
        for root in [*(part for part in others if part not in registered), own]:
            with contextlib.suppress(NotImplementedError):  # An exported module has one mode.
                root.eval()
            if dtype:
                _to_cpu(root, dtype)
    return own


def copy_with_same_weights(module: nn.Module) -> nn.Module:
    """A copy to export. Exporting leaves tensors without values in any object that the module assigns to."""
    shared = [*_uncopyable_attributes(module), *_named_tensors(module).values()]
    return copy.deepcopy(module, {id(value): value for value in shared})


def _to_cpu(module: nn.Module, dtype: torch.dtype) -> None:
    def moved(tensor: Tensor) -> Tensor:
        own = dtype.to_complex() if tensor.is_complex() else dtype if tensor.is_floating_point() else None
        return tensor.to("cpu", own)

    module._apply(moved)  # The module's own `to` would drop the imaginary part of a complex weight.
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor):
                vars(part)[name] = moved(value)


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers. A tensor with several names is listed under the first."""
    return {**dict(module.named_buffers()), **dict(module.named_parameters())}


def float_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's floating-point parameters and buffers."""
    return {name: tensor for name, tensor in _named_tensors(module).items() if tensor.is_floating_point()}


def digest(module: nn.Module) -> str:
    """A SHA-256 of the module's parameters and buffers, the same on any device."""
    found = hashlib.sha256()
    for _, tensor in sorted(_named_tensors(module).items()):
        tensor = tensor.detach().cpu()
        found.update((tensor.float() if tensor.is_floating_point() else tensor).numpy().tobytes())
    return found.hexdigest()
