"""Ending a command on Ctrl-C or SIGTERM.

The handler only sets a flag. An exception from it could surface anywhere: in a callback of XLA's, which does not
survive that, or in a finaliser, which swallows it. A thread ends the process if no loop reads the flag in time. That is
as safe as a kill, since files are written atomically.
"""

import contextlib
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn, cast

from jaxpure.devices.cluster import cluster, sign_off
from jaxpure.devices.stopping import stop_request
from jaxpure.storage import files

STOPPED = "Stopped. The work that was finished is saved; run the same command again to resume."
GRACE_SECONDS = 1.0
SAVING_SECONDS = 20.0
"""The time allowed to a loop that has work to save. By default Slurm kills a job 30 seconds after its SIGTERM."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05
_LEAVING_SECONDS = 0.5
_STOPPED_HOSTS = "jaxpure/stopped"
_SHOW_CURSOR = "\x1b[?25h"
"""A progress bar hides the terminal's cursor."""
_earlier: dict[Any, Any] = {}
"""The handlers and the wakeup file that the command has replaced."""


class _Watcher(threading.Thread):
    """Waits for the first signal, and then ends the process.

    Python runs a handler only once the main thread is back from compiling or from the device. It writes the signal's
    number to the wakeup socket at once.
    """

    def __init__(self) -> None:
        super().__init__(name="jaxpure-signals", daemon=True)
        self._reader, self.wakeup = socket.socketpair()
        self.wakeup.setblocking(False)
        self._signals = 0
        self._command_ended = False

    def _listen(self) -> None:
        if select.select([self._reader], [], [], _POLL_SECONDS)[0]:
            self._signals += sum(number in _SIGNALS for number in self._reader.recv(256))

    def _waits_until(self, deadline: float) -> bool:
        """Listen for a moment. Return whether there is still time, and no second signal has come."""
        self._listen()
        return self._signals < 2 and time.monotonic() < deadline

    def run(self) -> None:
        while not (self._signals or stop_request.made):
            is_last = self._command_ended
            self._listen()
            if is_last and not (self._signals or stop_request.made):
                return
        stop_request.made = True
        begun = time.monotonic()
        deadline, latest = begun + GRACE_SECONDS, begun + SAVING_SECONDS
        should_explain = os.isatty(2)
        while not self._command_ended and self._waits_until(deadline):
            if stop_request.has_work_to_save:
                deadline = min(time.monotonic() + GRACE_SECONDS, latest)
                if should_explain and time.monotonic() > begun + GRACE_SECONDS:
                    should_explain = False
                    print("Saving the work after this step. Press Ctrl-C again to stop immediately.", file=sys.stderr)
        self._end(latest)

    def _outlast_other_hosts(self, deadline: float) -> None:
        """JAX aborts a host whose coordinator is gone, so host 0 leaves last."""
        import jax
        import orbax.checkpoint as ocp

        coordinator = ocp.multihost.get_jax_distributed_client()
        coordinator.key_value_set(f"{_STOPPED_HOSTS}/{jax.process_index()}", "")
        if jax.process_index() == 0:
            while len(coordinator.key_value_dir_get(_STOPPED_HOSTS)) < jax.process_count() and self._waits_until(
                deadline
            ):
                continue
            time.sleep(_LEAVING_SECONDS)

    def _end(self, deadline: float) -> NoReturn:
        """End without the interpreter's shutdown, which can crash while a device still calls back into Python."""
        try:
            for child in multiprocessing.active_children():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(cast(int, child.pid), signal.SIGKILL)  # It may lead a group of its own.
                child.kill()
                child.join(GRACE_SECONDS)
            files.remove_unfinished_files()
            os.write(2, (f"{_SHOW_CURSOR}\n{STOPPED}\n" if os.isatty(2) else f"{STOPPED}\n").encode())
            sign_off()
            if cluster.joined:
                self._outlast_other_hosts(deadline)
        finally:
            os._exit(1)

    def finish(self) -> None:
        """Tell the thread that the command is over. If a signal has come, this does not return."""
        self._command_ended = True
        self.wakeup.send(b"\0")
        self.join()

    def close(self) -> None:
        """Close both ends of the wakeup socket."""
        self._reader.close()
        self.wakeup.close()


def _request_stop(*_: object) -> None:
    stop_request.made = True


def _restore() -> None:
    """Put the earlier handlers back. A forked worker needs that too, or a signal to it would stop the command."""
    if _earlier:
        signal.set_wakeup_fd(_earlier.pop("wakeup"))
        while _earlier:
            signal.signal(*_earlier.popitem())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restore)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """If a signal comes within this block, the process ends with status 1 and one line, however the block ends."""
    watcher = _Watcher()
    _earlier["wakeup"] = signal.set_wakeup_fd(watcher.wakeup.fileno(), warn_on_full_buffer=False)
    _earlier.update({number: signal.signal(number, _request_stop) for number in _SIGNALS})
    watcher.start()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        watcher.finish()
        _restore()
        if stop_request.made:  # The signal came as the thread was leaving.
            watcher.run()
        watcher.close()
