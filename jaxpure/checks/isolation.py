"""Calling a function in a process of its own, which has the device to itself and can crash without harm."""

import contextlib
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError, RunError, raised_by_user


class ProcessFailed(RunError):
    """The function raised an error that is not jaxpure's own, or its process died."""


def _child(parent: Connection, log: Path | None, pauses: bool, call: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, which reports it.
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

    def pause() -> None:
        parent.send((None, None))
        parent.recv()

    try:
        function, arguments = pickle.loads(call)  # This imports JAX, which may itself fail or write to the log.
        result = function(pause, *arguments) if pauses else function(*arguments)
        # `send` would leave a tensor's memory to be fetched from this process, which may have ended by then.
        parent.send_bytes(pickle.dumps((result, None)))
    except (InputError, RunError) as error:
        parent.send((None, error))
    except Exception as error:  # Not every exception can be pickled.
        parent.send((None, ProcessFailed(raised_by_user(error) or f"{type(error).__name__}: {str(error).strip()}")))


class IsolatedCall:
    """A running call. A function that `pauses` gets a first argument `pause()`, which blocks until `resume`."""

    def __init__(
        self, function: Callable[..., Any], *arguments: Any, log: Path | None = None, pauses: bool = False
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, childs_end = context.Pipe()
        call = pickle.dumps((function, arguments))
        self._process = context.Process(target=_child, args=(childs_end, log, pauses, call))
        self._pauses = pauses
        self._process.start()
        childs_end.close()

    def wait(self, seconds: float | None) -> Any:
        """Return the function's result, or None if it has paused. Raise its error, or TimeoutError after `seconds`."""
        try:
            if not self._pipe.poll(seconds):
                raise TimeoutError(f"the subprocess did not finish within {seconds:.0f} s")
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            hint = ", most likely for lack of memory" if status == -signal.SIGKILL else ""
            raise ProcessFailed(f"the subprocess ended with {cause}{hint}") from None
        if not self._pauses:
            self._process.join(5)
        if error:
            raise error
        return result

    def resume(self) -> None:
        """Let a paused function continue. If its process has died, the next `wait` reports that."""
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)

    def close(self) -> None:
        """Kill the process, and its process group if the function has started one."""
        if self._process.pid and not self._pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._pipe.close()


def isolated(
    function: Callable[..., Any], *arguments: Any, seconds: float | None = None, log: Path | None = None
) -> Any:
    """Return the function's result, or raise TimeoutError after `seconds`. Its standard error goes to `log`."""
    with contextlib.closing(IsolatedCall(function, *arguments, log=log)) as call:
        return call.wait(seconds)
