"""What a row of the table of purifiers is: a purifier's options, which can make it."""

import abc
import dataclasses
from typing import Any, ClassVar

from jaxpure.protocols import Purify, Score
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Settings, same_as

MAX_ROUNDS, MAX_STEPS, MAX_SIZE = 100, 100_000, 1024


@dataclasses.dataclass(kw_only=True)
class PurifierOptions(Settings, abc.ABC):
    """A subclass's fields are the options, and its docstring is what `jaxpure list` says of it."""

    @property
    def diffuses(self) -> bool:
        """Whether it needs the score model."""
        return False

    @property
    def scaled_size(self) -> int | None:
        """The size that it scales images to for the score model, if it does."""
        return None

    @property
    def values(self) -> dict[str, Any]:
        """The options by name."""
        return vars(self)

    @abc.abstractmethod
    def make(self, score: Score | None, network: Any) -> Purify:
        """The purifier, given the score model if it `diffuses`, and its own network if it is trained."""


@dataclasses.dataclass(kw_only=True)
class TrainedOptions(PurifierOptions):
    """Those of a purifier with a network of its own."""

    weights: str | None = same_as(SharedOptions, "weights")

    trained_by: ClassVar[tuple[str, ...]]
    """The `jaxpure train` commands whose models it takes."""
