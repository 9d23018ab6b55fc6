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
    """The options of a purifier. A subclass's fields are the options, and `jaxpure list` shows its docstring."""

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
        """Build the purifier from the score model, if it needs one, and from its own trained network, if it has one."""


@dataclasses.dataclass(kw_only=True)
class ScoreOptions(PurifierOptions):
    """The options of every purifier that uses the score model."""

    size: int | None = setting(
        None,
        "Resize images to this many pixels a side for the score model, and resize the result back.",
        within=Range(1, MAX_SIZE),
    )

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
    """The folder, among the package's assets, of the weights that the purifier uses if none are given."""


@dataclasses.dataclass(frozen=True)
class TrainedPurifier:
    """The base class of a purifier that runs a network of its own."""

    network: Callable[[Images], Array]

    @property
    def channels(self) -> int | None:
        """The channels that the network was trained on."""
        return declared_channels(self.network)
