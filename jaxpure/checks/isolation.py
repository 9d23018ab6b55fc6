"""Calling a function in a process of its own, which has the device to itself and whose crash harms no other."""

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
    """The function raised an error of some library's, or its process died."""


def _child(parent: Connection, log: Path | None, call: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, which says what it means.
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    try:
        function, arguments = pickle.loads(call)  # This imports JAX, which may itself fail or write to the log.
        parent.send((function(*arguments), None))
    except (InputError, RunError) as error:
        parent.send((None, error))
    except Exception as error:  # Not all of them can be pickled.
        parent.send((None, ProcessFailed(raised_by_user(error) or f"{type(error).__name__}: {str(error).strip()}")))


def isolated(
    function: Callable[..., Any], *arguments: Any, seconds: float | None = None, log: Path | None = None
) -> Any:
    """The result, or TimeoutError after `seconds`. `log` takes the process's standard error."""
    context = multiprocessing.get_context("spawn")
    reading, writing = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(writing, log, pickle.dumps((function, arguments))))
    process.start()
    writing.close()
    try:
        if not reading.poll(seconds):
            raise TimeoutError(f"it did not finish within {seconds:.0f} s")
        result, error = reading.recv()
        process.join(5)
    except EOFError:
        process.join()
        status = process.exitcode or 0
        cause = signal.Signals(-status).name if status < 0 else f"status {status}"
        hint = ", most likely for lack of memory" if status == -signal.SIGKILL else ""
        raise ProcessFailed(f"its process ended with {cause}{hint}") from None
    finally:
        process.kill()
        process.join()
        reading.close()
    if error:
        raise error
    return result
