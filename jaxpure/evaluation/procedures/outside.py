"""The procedures whose attacked images come from a user's function, or from a file."""

import dataclasses
import time
from typing import cast

import jax
import numpy as np

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.procedures.base import Procedure
from jaxpure.threats.host import on_host


class UserFunction(Procedure):
    """Calls the user's attack on one batch of unbroken images at a time."""

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        if progress.stage:
            return
        attack, threat, started = cast(UserAttack, self.plan.attack.outside), self.plan.threat, time.perf_counter()
        unbroken, at_once = np.flatnonzero(progress.correct > 0), self.plan.batch * jax.local_device_count()
        progress.projected = np.zeros(len(progress.ids), bool)
        for rows in (unbroken[start : start + at_once] for start in range(0, len(unbroken), at_once)):
            view = dataclasses.replace(self.plan.view, known_keys=loop.known_keys(rows))
            found = attack(view, loop.keys("outside", rows), loop.data[rows], threat)
            progress.points[rows] = loop.allowed(found, rows)
            progress.projected[rows] = ~on_host(threat.allows, loop.clean[rows], found)
        progress.spent.seconds += time.perf_counter() - started
        progress.stage = 1


class FromFile(Procedure):
    """Uses the images of a file as they are, unless they are to be rounded to 8 bits."""

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        if progress.stage:
            return
        points = cast(AttackedFile, self.plan.attack.outside).of(progress.ids)
        progress.points = loop.allowed(points, loop.all_rows) if self.plan.threat.quantized else points
        progress.stage = 1
