"""A PyTorch module as a score, classifier or purifier. torch is imported only when such a model is created or built."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxpure.devices.start import open_devices
from jaxpure.errors import choose
from jaxpure.models.precisions import PRECISIONS
from jaxpure.protocols import Role
from jaxpure.pytorch.adapters import TorchClassifier, TorchPurifier, TorchScore


@dataclasses.dataclass(frozen=True)
class TorchModel:
    """A PyTorch module that is used like a `Model`. `module` is a private copy, with any given normalisation."""

    source: str
    module: Any
    in_torch: bool
    image_size: int | None = None
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    stated_normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and standard deviation that are applied before the module, or None if its library specified them."""
    _backers: dict[Role, Any] = dataclasses.field(default_factory=dict, repr=False)
    """The translator or callback host of each role. All callables that are built from this model share it."""

    @classmethod
    def of(
        cls,
        source: str,
        module: Any,
        in_torch: bool,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        reverses: bool = False,
        image_size: int | None = None,
        origin: dict[str, Any] | None = None,
        is_normalisation_told: bool = False,
    ) -> "TorchModel":
        """Copy the user's module, which is left unchanged.

        With `in_torch`, a timm or transformers classifier is moved to the GPU that JAX uses.
        """
        import torch

        from jaxpure.pytorch.callback import device_beside_jax
        from jaxpure.pytorch.modules import Normalised, private_copy

        own = private_copy(module, None if in_torch else torch.float32)
        normalisation = tuple(mean or (0.0,)), tuple(std or (1.0,))
        if mean is not None or std is not None:
            own = Normalised(own, *normalisation, reverses)
        if in_torch:
            open_devices(in_torch=True)
        if in_torch and "library" in (origin or {}):
            own = own.to(device_beside_jax(source))
        return cls(source, own, in_torch, image_size, origin or {}, None if is_normalisation_told else normalisation)

    @property
    def own_precision(self) -> str | None:
        """The lowest precision among the parameters of a module that runs in PyTorch. None for a translated module."""
        if not self.in_torch:
            return None
        formats = {str(parameter.dtype).removeprefix("torch.") for parameter in self.module.parameters()}
        return next((name for name in ("bfloat16", "float16") if name in formats), "float32")

    def identity(self) -> dict[str, Any]:
        """A hash of the module's weights."""
        from jaxpure.pytorch.modules import digest

        return {"sha256": digest(self.module), "architecture": "PyTorch module"}

    def network(self, role: Role, precision: str = "float32", kernels: Collection[str] | None = None) -> Any:
        """Build `network(keys, x, *times)`, translated to JAX or run in PyTorch through a callback."""
        from jaxpure.pytorch.callback import Host, TorchCallback
        from jaxpure.pytorch.translated import Translator

        precision = choose("precision", precision, PRECISIONS)
        if role not in self._backers:
            self._backers[role] = (Host if self.in_torch else Translator)(self.source, self.module, role)
        backer = self._backers[role]
        return TorchCallback(backer) if self.in_torch else backer.translated(precision, kernels)

    def build(self, role: Role, precision: str = "float32", kernels: Collection[str] | None = None) -> Any:
        """Build the callable pytree for that role."""
        network = self.network(role, precision, kernels)
        if role == "purifier":
            return TorchPurifier(network)
        return (TorchScore if role == "score" else TorchClassifier)(network, self.image_size)
