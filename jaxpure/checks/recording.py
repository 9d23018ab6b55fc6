"""Running a PyTorch reference and recording its outputs, in the layout of a golden file.

Arrays are NCHW: `x`, `t`, `y`, `cotangent`, `grad_x` and `act/<module>` for the network, and `x0`, `e`, `z` and
`states` for a purification. Importing this module imports torch.
"""

from typing import Any

import numpy as np
import torch

from jaxpure.checkpoints.model import Model
from jaxpure.checks.settings import MODULE_IMAGE_SIZE
from jaxpure.checks.torch_chain import TorchChain, noised, output_tensor
from jaxpure.errors import InputError

_BATCH = 2


def record(module: torch.nn.Module, model: Model, layers: set[str], horizon: int, seed: int) -> dict[str, np.ndarray]:
    """Run the reference on the CPU, on seeded random inputs. `layers` names the modules whose outputs to keep."""
    config, generator = model.network.config, torch.Generator().manual_seed(seed)
    side = config.image_size or MODULE_IMAGE_SIZE
    shape = (_BATCH, getattr(config, "channels", 3), side, side)
    found = {"x": torch.rand(shape, generator=generator)}
    if model.schedule:
        fourier = getattr(config, "fourier", False)
        takes_a_level = fourier or model.schedule.name == "edm"
        found["t"] = torch.tensor([0.3, 5.0] if takes_a_level else [9.0, 349.5])
        found["x"] = found["x"] if fourier else 2 * found["x"] - 1

    def keep(name: str, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            found[f"act/{name}"] = output[:1].detach().clone()

    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=short: keep(name, output))
        for name, layer in module.cpu().named_modules()
        if (short := name.removeprefix("module.").removeprefix("model.")) in layers
    ]
    inputs = [found["x"].requires_grad_(), *([found["t"]] if "t" in found else [])]
    try:
        found["y"] = output_tensor(module, *inputs)
    except (RuntimeError, TypeError) as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in inputs)
        raise InputError(f"The reference module cannot be called on tensors of shape {shapes}: {error}") from None
    for hook in hooks:
        hook.remove()
    found["cotangent"] = torch.randn(found["y"].shape, generator=generator)
    (found["grad_x"],) = torch.autograd.grad(found["y"], found["x"], found["cotangent"])

    if model.schedule:
        found |= {"x0": found["x"].detach(), "e": torch.randn(shape, generator=generator)}
        found["z"] = torch.randn((horizon, *shape), generator=generator)
        chain, states = TorchChain(model), [noised(found["x0"], horizon, found["e"])]
        with torch.no_grad():
            for t, z in zip(range(horizon, 0, -1), found["z"], strict=True):
                states.append(chain.step(module, states[-1], torch.tensor(t / 1000), z))
        found["states"] = torch.stack(states)
    return {key: value.detach().numpy() for key, value in found.items()}
