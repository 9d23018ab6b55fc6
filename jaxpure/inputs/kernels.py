"""Which kernels a run takes. They decide its rounding, so a resumed run keeps them."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxpure.kernels.choice import Kernels, usable
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.settings import as_text

_log = logging.getLogger("jaxpure")


def kernels_by_precision(precisions: Iterable[str], stored: Mapping[str, Any]) -> dict[str, Kernels]:
    """The kernels that the `stored` run.json records, if it began on this kind of device, or else the device's own.

    float32 is always among the precisions, for classifiers and purifiers' own networks.
    """
    recorded = stored.get("chosen_kernels", {})
    same_device = stored.get("device", {}).get("kind") == jax.local_devices()[0].device_kind
    chosen = {}
    for precision in dict.fromkeys([*precisions, "float32"]):
        before = recorded.get(precision)
        if before is not None and same_device and usable(before, jax.default_backend(), precision):
            chosen[precision] = tuple(before)
            continue
        chosen[precision] = now = chosen_kernels(precision)
        if before is not None and set(before) != set(now):
            _log.warning("The run's %s kernels were %s, and are %s here.", precision, as_text(before), as_text(now))
    return chosen
