"""Interrupts an attack just after it has saved its progress."""

import contextlib

import pytest

from jaxpure.evaluation import job
from jaxpure.evaluation.attack_store import AttackFiles


@contextlib.contextmanager
def interrupted_when(is_due):
    """Save after every iteration, and interrupt the block at the first saved progress that `is_due`."""
    save = AttackFiles.save

    def saving(self, plan, rows, data, progress):
        save(self, plan, rows, data, progress)
        if is_due(progress):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(AttackFiles, "save", saving)
        yield


def at_iteration(iteration):
    return lambda progress: progress.search and progress.search.iteration.max() == iteration
