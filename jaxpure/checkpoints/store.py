"""Converted and trained models on disk: `model.json` beside an Orbax checkpoint. Needs no PyTorch."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpure import files, hosts
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM, ADMConfig
from jaxpure.models.bottleneck import BottleneckConfig, BottleneckResNet
from jaxpure.models.convnet import ConvNet, ConvNetConfig
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.energy import Energy, EnergyConfig
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.resnet import ResNet, ResNetConfig
from jaxpure.models.restorer import Restorer, RestorerConfig
from jaxpure.models.swin import Swin, SwinConfig
from jaxpure.models.wideresnet import WideResNet, WideResNetConfig

FORMAT = 1
DESCRIPTION = "model.json"

ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "ncsnpp": (NCSNpp, NCSNppConfig),
    "ddpm": (DDPM, DDPMConfig),
    "adm": (ADM, ADMConfig),
    "resnet": (ResNet, ResNetConfig),
    "wideresnet": (WideResNet, WideResNetConfig),
    "bottleneck": (BottleneckResNet, BottleneckConfig),
    "swinv2": (Swin, SwinConfig),
    "convnet": (ConvNet, ConvNetConfig),
    "restorer": (Restorer, RestorerConfig),
    "energy": (Energy, EnergyConfig),
}


def variables(network: nnx.Module) -> dict[str, nnx.Variable]:
    """The network's own variables by dotted path."""
    nodes = nnx.iter_graph(network)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}


@dataclasses.dataclass(frozen=True)
class Model:
    """A float32 network and what its weights do not tell. Only classifiers have `mean` and `std`."""

    network: Any
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    assumed: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        """The network's name in `ARCHITECTURES`."""
        return next(name for name, (kind, _) in ARCHITECTURES.items() if type(self.network) is kind)

    @property
    def role(self) -> str:
        """ "classifier", "score model", or the purifier that the network was trained for."""
        return getattr(self.network.config, "purpose", "score model" if self.mean is None else "classifier")

    @property
    def parameters(self) -> int:
        """The number of trained values, batch statistics left out."""
        return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(self.network, nnx.Param)))

    def digest(self) -> str:
        """A SHA-256 of the weights, the same for a checkpoint and the folder converted from it."""
        digest = hashlib.sha256()
        for _, variable in sorted(variables(self.network).items()):
            digest.update(np.ascontiguousarray(variable.get_value()).data)
        return digest.hexdigest()

    def identity(self) -> dict[str, Any]:
        """Everything that decides the model's outputs."""
        config = dataclasses.asdict(self.network.config)
        return {
            "sha256": self.digest(),
            "architecture": self.architecture,
            **config,
            "mean": self.mean,
            "std": self.std,
        }


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer(multiprocessing_options=hosts.alone())


def save_model(model: Model, folder: Path) -> None:
    """Write a new model folder, whole or not at all."""
    weights = {path: np.asarray(variable.get_value()) for path, variable in variables(model.network).items()}
    description = {
        "format": FORMAT,
        "architecture": model.architecture,
        "config": dataclasses.asdict(model.network.config),
        "mean": model.mean,
        "std": model.std,
        "sha256": model.digest(),
        "origin": model.origin,
    }
    with files.atomic(folder) as partial, files.as_os_errors(), _checkpointer() as checkpointer:
        files.write_json(partial / DESCRIPTION, description)
        checkpointer.save(partial.absolute() / "weights", weights)


def restore_model(folder: Path) -> Model:
    """Read a folder that `save_model` wrote, and check its weights against their hash."""
    description = files.read_json(folder / DESCRIPTION, FORMAT)
    try:
        kind, config = ARCHITECTURES[description["architecture"]]
        network = kind(config(**{key: _frozen(value) for key, value in description["config"].items()}))
        slots = variables(network)
        with _checkpointer() as checkpointer:
            empty = {path: np.empty(slot.shape, np.float32) for path, slot in slots.items()}
            for path, array in checkpointer.restore(folder.absolute() / "weights", empty).items():
                slots[path].set_value(jnp.asarray(array))
    except Exception as error:  # Orbax raises bare Exceptions for unreadable arrays.
        raise InputError(f"{folder} is damaged ({str(error)[:120]!r}). Convert or copy it again.") from error
    model = Model(network, _frozen(description["mean"]), _frozen(description["std"]), description["origin"])
    if model.digest() != description["sha256"]:
        raise InputError(f"{folder} is damaged: its weights do not match their hash. Convert or copy it again.")
    return model


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
