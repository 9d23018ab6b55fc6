"""The base classes of purifiers' options, which are the rows of the catalogue, and of trained purifiers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from jaxtyping import Array

from jaxpure.contracts.channels import declared_channels
from jaxpure.protocols import Images, Purify, Score
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, Settings, same_as, setting

MAX_ROUNDS, MAX_STEPS, MAX_SIZE = 100, 100_000, 1024


@dataclasses.dataclass(kw_only=True)
class PurifierOptions(Settings, abc.ABC):
    """A subclass's fields are the options, and its docstring is what `jaxpure list` says of it."""

    @property
    def diffuses(self) -> bool:
        """Whether the purifier needs the score model."""
        return False

    @property
    def scaled_size(self) -> int | None:
        """The size that the purifier scales images to for the score model, or None."""
        return None

    @property
    def values(self) -> dict[str, Any]:
        """The options by name."""
        return vars(self)

    @abc.abstractmethod
    def make(self, score: Score | None, network: Any) -> Purify:
        """The purifier, given the score model if it `diffuses`, and its own network if it is trained."""


@dataclasses.dataclass(kw_only=True)
class ScoreOptions(PurifierOptions):
    """The options that every purifier on the score model has."""

    size: int | None = setting(None, "Scale images to the model's size and back.", within=Range(1, MAX_SIZE))

    @property
    def diffuses(self) -> bool:
        return True

    @property
    def scaled_size(self) -> int | None:
        return self.size


@dataclasses.dataclass(kw_only=True)
class TrainedOptions(PurifierOptions):
    """The options of a purifier that has a trained network of its own."""

    weights: str | None = same_as(SharedOptions, "weights")

    trained_by: ClassVar[tuple[str, ...]]
    """The `jaxpure train` commands whose models the purifier accepts."""
    shipped: ClassVar[str | None] = None
    """The folder of the package's own weights, among its assets, that the purifier takes if it is given none."""


@dataclasses.dataclass(frozen=True)
class TrainedPurifier:
    """The base class of a purifier that runs a network of its own."""

    network: Callable[[Images], Array]

    @property
    def channels(self) -> int | None:
        """The channels that the network was trained on."""
        return declared_channels(self.network)
