"""Locks between processes, on any machines that share a folder. A lock is released if its owner is killed."""

import errno
from pathlib import Path
from typing import Any

import filelock

LEASE_SECONDS = 30.0


def acquired(path: Path, *, wait: bool) -> Any:
    """Acquire a lock, and return a context manager that releases it. Without `wait`, a held lock raises TimeoutError.

    On a file system without locks, the lock is a file that its owner touches regularly. A dead owner is detected only
    when that file stops changing, so it takes `LEASE_SECONDS` to learn whether an existing lock is still held.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK):
            raise
    lease = filelock.SoftFileLease(path.with_name(f"{path.name}-lease"), lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)
