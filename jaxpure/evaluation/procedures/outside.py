"""The procedures whose attacked images come from a user's function, or from a file."""

import time
from typing import cast

import jax
import numpy as np

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.stored import exceeds_budget
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.procedures.base import Procedure


class UserFunction(Procedure):
    """Calls the user's attack on one batch of unbroken images at a time."""

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        if progress.stage:
            return
        attack, ball, started = cast(UserAttack, self.plan.attack.outside), self.plan.ball, time.perf_counter()
        unbroken, at_once = np.flatnonzero(progress.correct > 0), self.plan.batch * jax.local_device_count()
        progress.projected = np.zeros(len(progress.ids), bool)
        for rows in (unbroken[start : start + at_once] for start in range(0, len(unbroken), at_once)):
            found = attack(self.plan.view, loop.keys("outside", rows), loop.data[rows], ball)
            progress.images[rows] = loop.allowed(found, rows)
            progress.projected[rows] = exceeds_budget(np.asarray(ball.length(found - loop.clean[rows])), ball.budget)
            progress.projected[rows] |= exceeds_budget(np.abs(found - 0.5).max((1, 2, 3)), 0.5)
        progress.spent.seconds += time.perf_counter() - started
        progress.stage = 1


class FromFile(Procedure):
    """Takes the images of a file as they are, unless they are to be rounded to 8 bits."""

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        if progress.stage:
            return
        images = cast(AttackedFile, self.plan.attack.outside).of(progress.ids)
        progress.images = loop.allowed(images, loop.all_rows) if self.plan.ball.quantized else images
        progress.stage = 1
