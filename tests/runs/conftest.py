import functools
import shutil

import pytest

from tests import processes
from tests.runs.jobs import command


@pytest.fixture(scope="session", autouse=True)
def _workspace(tmp_path_factory):
    processes.Command.folder = tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="session")
def reference(toy, tmp_path_factory):
    """What a job leaves on one device, with nothing in its way."""

    @functools.cache
    def made(kind):
        folder = tmp_path_factory.mktemp(kind)
        processes.Command(*command(kind, toy, folder), "--out", folder / "out").succeed()
        return folder / "out"

    return lambda kind, copy_to=None: shutil.copytree(made(kind), copy_to) if copy_to else made(kind)
