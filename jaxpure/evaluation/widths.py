"""The few batch sizes that an attack compiles, as ever fewer images are left."""

import jax

from jaxpure.devices.sharding import padded_count

_NARROWING = 4


def width_for(count: int, widest: int) -> int:
    """The batch size for so many images. Only where the device is not full is padding free."""
    widths = [widest]
    while widths[-1] > jax.local_device_count():
        widths.append(padded_count(max(1, widths[-1] // _NARROWING)))
    if jax.default_backend() == "cpu":
        return next((width for width in widths if width <= count), widths[-1])
    return next((width for width in reversed(widths) if width >= count), widest)
