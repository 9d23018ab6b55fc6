"""The purifiers that a command names, loaded and checked against its images."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxpure.checkpoints.purifiers import ready, trained_model
from jaxpure.errors import InputError
from jaxpure.protocols import Purify, Score, as_pytree
from jaxpure.purifiers.catalogue import PURIFIERS, Method, method, split_name
from jaxpure.runs.inputs import Loaded, import_object, is_object, own_identity


def settings_of(name: str, defaults: Mapping[str, Any]) -> Method | None:
    """A named purifier's settings, or None for a user's "package.module:name"."""
    return None if is_object(name) and name.split(":")[0].lower() not in PURIFIERS else method(name, defaults)


class Chosen:
    """One purifier. The score model is shared, and loaded when the first purifier asks for it."""

    def __init__(self, name: str, defaults: Mapping[str, Any], score: Callable[[], Loaded]) -> None:
        self.name, self.settings, self._score = name, settings_of(name, defaults), score
        self.model = trained_model(name, self.settings) if self.settings else None

    @property
    def diffuses(self) -> bool:
        """Whether it runs the score model."""
        return bool(self.settings and self.settings.diffuses)

    @property
    def image_size(self) -> int | None:
        """The size that it takes, if only one will do."""
        return self._score().image_size if self.diffuses and not getattr(self.settings, "size", None) else None

    def at(self, precision: str) -> Purify:
        """The callable pytree, with the score model at that precision."""
        return self.with_score(lambda: self._score().at(precision))

    def with_score(self, score: Callable[[], Score]) -> Purify:
        """The same on any score model."""
        return self.settings.make(score, ready(self.model)) if self.settings else as_pytree(import_object(self.name))

    def check(self, size: int, images: str) -> None:
        """Refuse images of a size that its networks do not take."""
        if self.diffuses:
            self._score().check_score(getattr(self.settings, "size", None) or size, images)
        if self.model and self.model.role == "ebm" and size != (trained := self.model.network.config.image_size):
            raise InputError(f"{images} has {size}x{size} images, but the energy was trained on {trained}x{trained}.")

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to go on. The hash stands for the path of the weights."""
        if self.settings is None:
            return own_identity(self.name, self.at("float32"))
        options = {key: value for key, value in dataclasses.asdict(self.settings).items() if key != "weights"}
        return {"method": split_name(self.name)[0].lower(), **options} | (
            {"sha256": self.model.digest()} if self.model else {}
        )


def lazy_score(source: str, image_size: int | None) -> Callable[[], Loaded]:
    """A function that loads the score model once."""
    return functools.cache(lambda: Loaded(source, "score", image_size=image_size))
