"""Locks between processes, on any machines that share a folder. None outlives a killed owner."""

import errno
from pathlib import Path
from typing import Any

import filelock

LEASE_SECONDS = 30.0


def acquired(path: Path, *, wait: bool) -> Any:
    """Take a lock, as a context manager that releases it. Without `wait`, a held lock raises TimeoutError.

    Where the file system has no locks, a file stands in that its owner keeps touching. Only its ceasing to change
    tells of a dead owner, so either answer takes `LEASE_SECONDS`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK):
            raise
    lease = filelock.SoftFileLease(path.with_name(f"{path.name}-lease"), lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)
