"""On how many channels a job works, when its images are grey."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from jaxpure.contracts.channels import COLOUR, GREY, channels_needed, declared_channels
from jaxpure.data.dataset import is_grey
from jaxpure.errors import InputError
from jaxpure.protocols import Purify, Role, as_pytree

_log = logging.getLogger("jaxpure")


class Part(NamedTuple):
    """A function that a job calls. `size` is that of its images, if they are scaled for it."""

    name: str
    function: Callable[..., Any]
    role: Role
    size: int | None = None


def purifier_parts(purifiers: Mapping[str, Purify]) -> list[Part]:
    """One for each."""
    return [Part(name, purify, "purifier") for name, purify in purifiers.items()]


def agreed_channels(name: str, images: Shaped[np.ndarray, "n size size channels"], parts: Iterable[Part]) -> int:
    """1 if any part takes only grey, else 3 if any is for colour, else the images' own. `name` is theirs."""
    own_size, own_channels = images.shape[2:]
    if not is_grey(images):
        for part in (part for part in parts if declared_channels(part.function) == GREY):
            raise InputError(f"{name} has colour images, but {part.name} takes one channel.")
        return own_channels
    needs = {
        part.name: channels_needed(part.name, as_pytree(part.function), part.role, (part.size or own_size,) * 2)
        for part in parts
    }
    for_colour = [part for part, needed in needs.items() if needed == COLOUR]
    channels = GREY if GREY in needs.values() else COLOUR if for_colour else own_channels
    if for_colour and channels == GREY:
        _log.warning("The images have one channel, which is repeated for %s.", ", ".join(for_colour))
    elif channels != own_channels and channels == COLOUR:
        _log.warning("%s is grey and the models are for colour, so all work is on its images in three channels.", name)
    return channels
