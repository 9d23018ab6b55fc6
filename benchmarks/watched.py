"""Running a module in a process of its own, until it ends or must be stopped."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

_POLL_SECONDS = 0.1


def _signal(child: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def run_module(
    words: Sequence[str],
    environment: Mapping[str, str],
    show: Callable[[str], None],
    goes_on: Callable[[], bool],
    grace: float,
) -> int | None:
    """Return the exit status, or None if the module was stopped. `show` gets each line of its output at once.

    `goes_on` is asked several times a second. Once it says no, the module has `grace` seconds to save its work.
    """
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-um", *words]
    child = subprocess.Popen(command, env=environment, process_group=0, encoding="utf-8", errors="replace", **streams)

    def read() -> None:
        with child.stdout:
            for line in child.stdout:
                show(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        while (status := child.poll()) is None and goes_on():
            time.sleep(_POLL_SECONDS)
        return status
    finally:
        _signal(child, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        _signal(child, signal.SIGKILL)
        child.wait()
        reader.join(1)
