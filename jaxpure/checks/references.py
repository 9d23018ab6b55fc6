"""PyTorch models to compare with. Importing this module imports torch."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jaxpure.checkpoints.diffusers_config import diffusers_arguments, read_unet_config
from jaxpure.checkpoints.diffusers_unet import modern_diffusers_names
from jaxpure.checkpoints.foreign import key_table
from jaxpure.checkpoints.keys import export
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.weights import read_weights
from jaxpure.checks.torch_chain import deviation_at
from jaxpure.checks.twin import Twin
from jaxpure.errors import InputError
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import import_object
from jaxpure.names import Named
from jaxpure.pytorch.trial import try_module, usual_shape

BUILT_IN_REFERENCES = {"ddpm": "diffusers", "ncsnpp": "twin"}


def _diffusers(model: Model, path: Path | None) -> Any:
    try:
        from diffusers import UNet2DModel
    except ImportError:
        raise InputError(
            "This model's PyTorch reference needs the diffusers package. Install jaxpure's 'reference' extra."
        ) from None
    if path and (saved := read_unet_config(path)):
        return UNet2DModel.from_config(saved)
    return UNet2DModel(**diffusers_arguments(model.network.config))


class _PredictsNoise(nn.Module):
    """A user's score module, called as a DDPM's network is."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        shape = usual_shape(model.source, model.module, "score", model.image_size or 0)
        self.module, self.form = model.module, try_module(model.source, model.module, "score", shape).caller.form

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        s = (t + 1) / 1000
        return -self.module(x, s if self.form.time_per_image else s[0]) * deviation_at(s[0])


def state_shape(model: Model | TorchModel) -> tuple[int, int, int]:
    """The channels, height and width of the score model's input."""
    if isinstance(model, TorchModel):
        height, width, channels = usual_shape(model.source, model.module, "score", model.image_size or 0)
        return channels, height, width
    config = model.network.config
    return config.channels, config.image_size, config.image_size


def reference_module(model: Model | TorchModel, path: Path | None, name: str | None) -> tuple[nn.Module, str]:
    """Return the reference and its name: the user's "package.module:name", or the model family's built-in reference.

    A built-in reference reads its weights directly from the checkpoint at `path`. If there is no checkpoint in the
    reference's layout, the weights come from `model`.
    """
    if isinstance(model, TorchModel):
        if name:
            raise InputError(f"{model.source} is a PyTorch module, so it is its own reference. Leave out --reference.")
        return _PredictsNoise(model), model.source
    own = BUILT_IN_REFERENCES.get(model.architecture)
    if name and name.lower() not in BUILT_IN_REFERENCES.values():
        module = import_object(Named(name, name))()
        if not isinstance(module, nn.Module):
            raise InputError(f"{name} returned a {type(module).__name__}, not a torch.nn.Module.")
        return module.eval().requires_grad_(False), name
    if own is None or (name or own).lower() != own:
        raise InputError(
            f"Models of the {model.architecture} family do not have a {name or 'built-in'} reference. Give "
            "--reference a function that returns the PyTorch module, as package.module:name. 'jaxpure parity' also "
            "accepts an .npz file of stored reference outputs."
        )
    path = path if path and path.is_file() else None
    tensors = modern_diffusers_names(read_weights(path, "moving_average" in model.origin).tensors) if path else {}
    table = key_table(model)
    if tensors.keys() != {key for entry in table.entries(model.network) for key in entry.keys}:
        path, tensors = None, export(model.network, table)
    module = Twin(model.network.config) if own == "twin" else _diffusers(model, path)
    module.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    return module.eval().requires_grad_(False), own
