"""A network as it is read or trained, before it is prepared for a precision and a device."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxpure.models.schedules import CONTINUOUS, Schedule
from jaxpure.models.unet import UNet


def variables(network: nnx.Module) -> dict[str, nnx.Variable]:
    """The network's own variables by dotted path."""
    nodes = nnx.iter_graph(network)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}


def config_fields(config: Any) -> dict[str, Any]:
    """A network's configuration as folders store it.

    Fields that were added after a release are listed in `omitted_at_default`. They are left out while they have their
    default values, so that the identities of existing models do not change.
    """
    omitted = getattr(config, "omitted_at_default", ())
    fields = dataclasses.asdict(config)
    return {key: value for key, value in fields.items() if key not in omitted or value != getattr(type(config), key)}


@dataclasses.dataclass(frozen=True)
class Model:
    """A float32 network and the facts that its weights do not hold. Only classifiers have `mean` and `std`."""

    network: Any
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    assumed: tuple[str, ...] = ()
    """The settings that were guessed. "heads" means either the number of attention heads or their width."""
    stated: tuple[str, ...] = ()
    """The settings that the user gave when the model was opened, under the same names."""
    source: str = "The model"
    """The model's name in messages: the name or path that the user gave."""
    schedule: Schedule | None = None
    """A score model always has a schedule, which defaults to its family's."""

    def __post_init__(self) -> None:
        if self.schedule is None and isinstance(self.network, UNet):
            object.__setattr__(self, "schedule", self.network.usual_schedule())
        if self.schedule and self.schedule.name in CONTINUOUS:  # Such a schedule fixes what the network predicts.
            object.__setattr__(self, "assumed", tuple(key for key in self.assumed if key != "prediction"))

    def with_known(self, *settings: str, **changes: Any) -> "Model":
        """A copy with those `changes` to its fields, in which the `settings` are no longer assumed."""
        return dataclasses.replace(self, assumed=tuple(key for key in self.assumed if key not in settings), **changes)

    @property
    def architecture(self) -> str:
        """The name of the network's family."""
        return self.network.architecture

    @property
    def role(self) -> str:
        """The model's role: "classifier", "score model", or the purifier that the network was trained for."""
        return getattr(self.network.config, "purpose", "score model" if self.mean is None else "classifier")

    @property
    def parameters(self) -> int:
        """The number of trained values, not counting batch statistics."""
        return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(self.network, nnx.Param)))

    def digest(self) -> str:
        """A SHA-256 of the weights, the same for a checkpoint and the folder converted from it."""
        digest = hashlib.sha256()
        for _, variable in sorted(variables(self.network).items()):
            digest.update(np.ascontiguousarray(variable.get_value()).data)
        return digest.hexdigest()

    def identity(self) -> dict[str, Any]:
        """Everything that determines the model's outputs, as run folders store it. The default schedule is omitted."""
        config = config_fields(self.network.config)
        if not self.schedule and config.get("channels") == 3:
            del config["channels"]  # Only a score model's identity lists three channels.
        if self.schedule and self.schedule != Schedule():
            config |= {"schedule": str(self.schedule), "prediction": self.schedule.prediction}
        return {
            "sha256": self.digest(),
            "architecture": self.architecture,
            **config,
            "mean": self.mean,
            "std": self.std,
        }
