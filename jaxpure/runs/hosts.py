"""Several hosts on one job. They share its folder, and meet at barriers of `jax.distributed`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxpure import files
from jaxpure.errors import HOST_LOST, InputError, RunError

_Item = TypeVar("_Item")
_meetings = itertools.count()
_WEEK_MS = 7 * 24 * 3600 * 1000


def leads() -> bool:
    """Whether this is the host that writes what only one may."""
    return jax.process_index() == 0


def own_share(items: Sequence[_Item]) -> list[_Item]:
    """This host's items, of a list that is the same on all."""
    return list(items[jax.process_index() :: jax.process_count()])


def meet() -> None:
    """Wait until every host is here. Hosts finish hours apart, which a collective on the devices would not survive."""
    if jax.process_count() > 1:
        import orbax.checkpoint as ocp

        try:
            ocp.multihost.get_barrier_sync_fn()(key=f"jaxpure{next(_meetings)}", timeout_ms=_WEEK_MS)
        except (jax.errors.JaxRuntimeError, TimeoutError) as error:
            raise RunError(HOST_LOST) from error


def agreed(number: int) -> int:
    """Meet, and take the leading host's number."""
    meet()
    return int(multihost_utils.broadcast_one_to_all(np.int32(number))) if jax.process_count() > 1 else number


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` for this job: the leading host takes the lock, and the others check that they see its folder."""
    with files.exclusive(folder) if leads() else contextlib.nullcontext():
        meet()
        if not files.is_held(folder):
            raise InputError(f"Host {jax.process_index()} does not see {folder}. All hosts must share that folder.")
        yield
        meet()
