"""Choosing how many channels a job works on, when its images are grey."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxpure.contracts.channels import COLOUR, GREY, channels_needed, declared_channels
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input
from jaxpure.protocols import Role, Sides


class Part(NamedTuple):
    """A function that a job calls. `size` is the size to which the images are scaled for it, if they are scaled."""

    name: str
    function: Callable[..., Any]
    role: Role
    size: int | None = None

    def sides_on(self, data: Dataset) -> Sides:
        """The height and the width of the images that the function gets."""
        return (self.size, self.size) if self.size else data.sides


def with_agreed_channels(data: Dataset, parts: Iterable[Part]) -> tuple[Dataset, list[str]]:
    """Return the images with the channels that the parts need, and the names of the parts that need grey repeated.

    Grey images get one channel if any part accepts only grey images, and otherwise three if any part needs colour.
    """
    name, own_channels = data.name, data.channels
    if not is_grey(data.images):
        for part in (part for part in parts if declared_channels(part.function) == GREY):
            raise InputError(f"{name} has colour images, but {part.name} accepts only images with one channel.")
        return data, []
    needs = {part.name: channels_needed(part.name, part.function, part.role, part.sides_on(data)) for part in parts}
    for_colour = [part for part, needed in needs.items() if needed == COLOUR]
    channels = GREY if GREY in needs.values() else COLOUR if for_colour else own_channels
    if for_colour and channels == GREY:
        warn_of_input(f"The images have one channel, which is repeated to make three for {', '.join(for_colour)}.")
    elif channels != own_channels and channels == COLOUR:
        warn_of_input(
            f"{name} has grey images and the models expect colour, so the whole run uses the images with their "
            "channel repeated three times."
        )
    return data.with_channels(channels), for_colour if channels == GREY else []
