"""Choosing the kernels of a run. They affect its rounding, so a resumed run keeps the same kernels."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxpure.kernels.choice import Kernels, usable
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.settings import as_text

_log = logging.getLogger("jaxpure")


def kernels_by_precision(precisions: Iterable[str], stored: Mapping[str, Any]) -> dict[str, Kernels]:
    """Choose the kernels for each precision.

    A run that was started on this kind of device keeps the kernels that its `stored` run.json records. Otherwise the
    device's own kernels are used. float32 is always included, for the classifier and for the purifiers' own networks.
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
            _log.warning(
                "This run was started with the %s kernels %s and now uses %s, so its rounding may differ.",
                precision,
                as_text(before),
                as_text(now),
            )
    return chosen
