"""Running one job on several hosts, which share its folder and communicate through `jax.distributed`'s coordinator."""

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
"""How long to wait for a file to become visible. By default NFS caches a folder's listing for up to 60 seconds."""


def leads() -> bool:
    """Whether this is host 0, which writes the files that only one host may write."""
    return jax.process_index() == 0


def shares(costs: Sequence[float], hosts: int) -> list[list[int]]:
    """The indices of each host's items. The costliest items are assigned first, each to the least loaded host."""
    dealt: list[list[int]] = [[] for _ in range(hosts)]
    loads = [0.0] * hosts
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        host = loads.index(min(loads))
        dealt[host].append(item)
        loads[host] += costs[item]
    return [sorted(share) for share in dealt]


def own_share(items: Sequence[_Item], cost: Callable[[_Item], float]) -> list[_Item]:
    """This host's share of `items`, which must be the same list on every host."""
    return [items[index] for index in shares(list(map(cost, items)), jax.process_count())[jax.process_index()]]


def exchanged(value: Any) -> list[Any]:
    """Wait for every host, and return each host's JSON value.

    Hosts can arrive hours apart, and a collective operation on the devices would time out in that time.
    """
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
    """Wait until every host has reached this call and sees the same files in `folder`."""
    exchanged(None)
    if folder is None or jax.process_count() == 1:
        return
    deadline = time.monotonic() + CACHED_SECONDS
    for attempt in itertools.count():
        listings, late = zip(*exchanged([_listing(folder), time.monotonic() > deadline]), strict=True)
        if len(set(listings)) == 1:
            return
        if any(late):
            raise InputError(f"The hosts do not see the same files in {folder}. Use a folder that all hosts share.")
        if attempt == 5 and leads():
            _log.warning("Waiting for every host to see the new files in %s.", folder)
        time.sleep(1)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lock `folder` for this job. Host 0 holds the lock, and the other hosts check that they see the same folder."""
    with files.exclusive(folder) if leads() else contextlib.nullcontext():
        with files.marked(folder) if leads() else contextlib.nullcontext():
            meet(folder)
        yield
        meet(folder)
