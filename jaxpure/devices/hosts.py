"""Several hosts on one job. They share its folder, and talk through the coordinator of `jax.distributed`."""

import contextlib
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxpure.activity import doing
from jaxpure.errors import HOST_LOST, InputError, RunError
from jaxpure.storage import files

_Item = TypeVar("_Item")
_log = logging.getLogger("jaxpure")
_meetings = itertools.count()
_WEEK_MS = 7 * 24 * 3600 * 1000
CACHED_SECONDS = 90.0
"""By default NFS trusts what it knows of a folder for up to 60 seconds."""


def leads() -> bool:
    """Whether this is the host that writes what only one may."""
    return jax.process_index() == 0


def shares(costs: Sequence[float], hosts: int) -> list[list[int]]:
    """Each host's items, in their order. The costliest are dealt first, each to the host that has least to do."""
    dealt: list[list[int]] = [[] for _ in range(hosts)]
    loads = [0.0] * hosts
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        host = loads.index(min(loads))
        dealt[host].append(item)
        loads[host] += costs[item]
    return [sorted(share) for share in dealt]


def own_share(items: Sequence[_Item], cost: Callable[[_Item], float]) -> list[_Item]:
    """This host's items, of a list that is the same on all."""
    return [items[index] for index in shares(list(map(cost, items)), jax.process_count())[jax.process_index()]]


def exchanged(value: Any) -> list[Any]:
    """Every host's JSON value, once all are here. They come hours apart, which no collective on devices survives."""
    if jax.process_count() == 1:
        return [value]
    import orbax.checkpoint as ocp

    coordinator, meeting = ocp.multihost.get_jax_distributed_client(), f"jaxpure/{next(_meetings)}"
    try:
        coordinator.key_value_set(f"{meeting}/{jax.process_index()}", json.dumps(value))
        coordinator.wait_at_barrier(meeting, _WEEK_MS)
        return [json.loads(text) for _, text in sorted(coordinator.key_value_dir_get(meeting))]
    except (jax.errors.JaxRuntimeError, TimeoutError) as error:
        raise RunError(HOST_LOST) from error


def _listing(folder: Path) -> str:
    """NFS keeps a deleted file that is still open under a name of its own."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.name.startswith(".nfs"))
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


@doing("Waiting for the other hosts")
def meet(folder: Path | None = None) -> None:
    """Wait until every host is here, and sees the same files in `folder`."""
    exchanged(None)
    if folder is None or jax.process_count() == 1:
        return
    deadline = time.monotonic() + CACHED_SECONDS
    for attempt in itertools.count():
        listings, late = zip(*exchanged([_listing(folder), time.monotonic() > deadline]), strict=True)
        if len(set(listings)) == 1:
            return
        if any(late):
            raise InputError(f"The hosts do not see the same files in {folder}. All must share that folder.")
        if attempt == 5 and leads():
            _log.warning("Waiting for every host to see the new files in %s.", folder)
        time.sleep(1)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` for this job: the leading host takes the lock, and the others check that they see its folder."""
    with files.exclusive(folder) if leads() else contextlib.nullcontext():
        with files.marked(folder) if leads() else contextlib.nullcontext():
            meet(folder)
        yield
        meet(folder)
