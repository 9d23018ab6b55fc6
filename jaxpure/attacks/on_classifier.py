"""PGD on the classifier alone, for a study's experiments and for the training of purifiers."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxpure.attacks.pgd import attack_classifier
from jaxpure.attacks.settings import PGDSettings
from jaxpure.contracts.outputs import require_finite
from jaxpure.data.dataset import Dataset
from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits


class ClassifierAttack:
    """Attacks images on all devices, and stops the run if the logits or the gradient are not finite.

    With `descend`, the steps start from the clean image and lower the loss instead of raising it.
    """

    def __init__(self, logits: Logits, settings: PGDSettings, seed: int, *, descend: bool = False) -> None:
        self._logits, self._seed, self._descend = logits, seed, descend
        attack = functools.partial(attack_classifier, settings=settings, descend=descend)
        self._attack = Sharded(attack, (None, 0, 0, None if descend else 0), 0)

    def _arguments(self, data: Dataset) -> tuple[Any, ...]:
        keys = None if self._descend else image_keys(self._seed, data.ids)
        return replicated(self._logits), data.floats(), data.require_labels(), keys

    def memory(self, data: Dataset) -> int:
        """The bytes that an attack on those images needs on a device."""
        return self._attack.memory(*self._arguments(data))

    def __call__(self, data: Dataset) -> Float[np.ndarray, "batch h w c"]:
        predict_all(self._logits, data.floats(), data.ids)
        images = np.asarray(self._attack(*self._arguments(data)))
        message = (
            "The classifier's gradient is not finite in the attack on image {}. Fix the classifier's gradient and "
            "repeat the command, which resumes from the work that is already finished."
        )
        require_finite(images, data.ids, message.format)
        predict_all(self._logits, images, (f"{image}, attacked," for image in data.ids))
        return images
