"""Hosts that share work and a folder, on file systems that are slow to tell or have no locks."""

import errno
import fcntl
import itertools
import json
import os
import time
from pathlib import Path

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpure.devices import hosts
from jaxpure.errors import InputError
from jaxpure.storage import files, locks
from tests.processes import Command, free_port, on_two_hosts
from tests.runs.jobs import assert_same, command


def test_cheap_and_costly_chunks_in_turn_are_shared_equally():
    costs = [1, 100] * 4
    assert [sum(costs[item] for item in share) for share in hosts.shares(costs, 2)] == [202, 202]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 3))
def test_no_host_has_over_a_third_more_than_in_the_best_dealing(costs, count):
    """Graham's bound for dealing the longest first."""
    dealt = hosts.shares(costs, count)
    assert sorted(itertools.chain(*dealt)) == list(range(len(costs)))
    best = min(
        max(sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == host) for host in range(count))
        for owners in itertools.product(range(count), repeat=len(costs))
    )
    assert 3 * max(sum(costs[item] for item in share) for share in dealt) <= 4 * best


def slow_to_show_files():
    """Host 0 is told of no file that it did not write until it has asked for it three times, as by NFS's cache."""
    own, asked, atomic, rglob, glob = set(), {}, files.atomic, Path.rglob, Path.glob

    def shown(path, counts):
        if path.parent.name != "records" or path.name.startswith(".") or path in own or jax.process_index():
            return True
        asked[path] = asked.get(path, 0) + counts
        return asked[path] > 2

    files.atomic = lambda path: own.add(path) or atomic(path)
    Path.rglob = lambda self, pattern: [path for path in rglob(self, pattern) if shown(path, 1)]
    Path.glob = lambda self, pattern, **options: [path for path in glob(self, pattern, **options) if shown(path, 0)]
    iterdir = Path.iterdir
    Path.iterdir = lambda self: [path for path in iterdir(self) if shown(path, 0)]


@pytest.mark.slow
def test_a_peers_files_are_waited_for(toy, reference, tmp_path):
    for host in on_two_hosts(
        *command("attack", toy, tmp_path), "--out", tmp_path / "out", prepare=[slow_to_show_files]
    ):
        host.succeed()
    assert_same(tmp_path / "out", reference("attack"))
    chunks = [json.loads(path.read_text()) for path in tmp_path.glob("out/records/*/chunk.json")]
    total = json.loads((tmp_path / "out/run.json").read_text())["evaluations"]
    assert total == sum(chunk["evaluations"] for chunk in chunks)


def impatient():
    hosts.CACHED_SECONDS = 0


def test_hosts_without_a_common_folder_are_refused(toy, tmp_path):
    cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--hosts", 2, "--host-timeout", 6]
    job = command("attack", toy, tmp_path)
    both = [Command(*cluster, "--host-index", i, *job, "--out", tmp_path / str(i), prepare=[impatient]) for i in (0, 1)]
    results = [host.end() for host in both]
    assert all(result.status for result in results)
    assert "Use a folder that all hosts share" in results[0].output + results[1].output
    assert not list(tmp_path.rglob("records"))


def no_flock(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


class HoldsWithoutFlock(str):
    def __call__(self):
        fcntl.flock, locks.LEASE_SECONDS = no_flock, 1.0
        with files.exclusive(Path(self)):
            print("holding", flush=True)
            time.sleep(300)


def test_without_locks_a_living_owner_keeps_the_folder_and_a_killed_one_does_not(tmp_path, monkeypatch):
    """Lustre without its flock option answers so. The owner is of another host, whose processes cannot be asked for."""
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    owner = Command("--help", prepare=[HoldsWithoutFlock(tmp_path)])
    owner.wait_for(lambda: "holding" in owner.log.read_text())
    with pytest.raises(InputError, match="Another process is writing"), files.exclusive(tmp_path):
        pass
    owner.send()
    with files.exclusive(tmp_path):
        assert files.visible(tmp_path) == []
