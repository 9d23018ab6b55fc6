"""Choosing how many channels a job works on, when its images are grey."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxpure.contracts.channels import COLOUR, GREY, channels_needed, declared_channels
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input
from jaxpure.protocols import Role, Sides


class Part(NamedTuple):
    """A function that a job calls. `size` is that of its images, if they are scaled for it."""

    name: str
    function: Callable[..., Any]
    role: Role
    size: int | None = None

    def sides_on(self, data: Dataset) -> Sides:
        """The height and the width of the images that the function gets."""
        return (self.size, self.size) if self.size else data.sides


def with_agreed_channels(data: Dataset, parts: Iterable[Part]) -> tuple[Dataset, list[str]]:
    """The images with the channels that the parts agree on, and the parts for which a grey channel must be repeated.

    Grey images get one channel if any part takes only grey, and otherwise three if any part is for colour.
    """
    name, own_channels = data.name, data.channels
    if not is_grey(data.images):
        for part in (part for part in parts if declared_channels(part.function) == GREY):
            raise InputError(f"{name} has colour images, but {part.name} takes one channel.")
        return data, []
    needs = {part.name: channels_needed(part.name, part.function, part.role, part.sides_on(data)) for part in parts}
    for_colour = [part for part, needed in needs.items() if needed == COLOUR]
    channels = GREY if GREY in needs.values() else COLOUR if for_colour else own_channels
    if for_colour and channels == GREY:
        warn_of_input(f"The images have one channel, which is repeated for {', '.join(for_colour)}.")
    elif channels != own_channels and channels == COLOUR:
        warn_of_input(f"{name} is grey and the models are for colour, so all work is on its images in three channels.")
    return data.with_channels(channels), for_colour if channels == GREY else []
