"""Running the real defence on draws of its own, to choose candidates and to score them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpure.attacks.defence import Defence
from jaxpure.devices import Spread, padded_count
from jaxpure.diffusion.lanes import NonFiniteError
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.errors import RunError
from jaxpure.protocols import Images, Keys

_RANGE_SLACK = 1e-4


@functools.partial(Spread, in_axes=(None, 0, 0), out_axes=0)
def run_defence(
    defence: Defence, keys: Keys, x: Images
) -> tuple[Float[Array, "batch classes"], Float[Array, " batch"]]:
    """The logits, and how far each purified image lies outside [0, 1]; not finite if the image is not."""
    purified = defence.purify(keys, x)
    return defence.classify(purified), abs(purified - 0.5).max((1, 2, 3)) - 0.5 + 0 * purified.sum((1, 2, 3))


class Verdicts(NamedTuple):
    """Each draw's logits, the images that the purifier took out of range, and the cost with padding."""

    logits: Float[np.ndarray, "draws batch classes"]
    outside: Bool[np.ndarray, " batch"] | np.bool
    purifications: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Judge:
    """`draws` purifications of each image, `width` at a time; `progress` is told of those that are done."""

    defence: Defence
    seed: int
    draws: int
    width: int
    progress: Callable[[int], None]

    def __call__(self, ids: Int[np.ndarray, " batch"], images: np.ndarray, stream: Stream) -> Verdicts:
        draws, rows = np.divmod(np.arange(self.draws * len(ids)), len(ids))
        pieces, seconds = [], 0.0
        for start in range(0, len(rows), self.width):
            pairs = np.arange(start, start + self.width).clip(max=len(rows) - 1)
            keys, x = addressed(image_keys(self.seed, ids[rows[pairs]]), stream, draws[pairs]), images[rows[pairs]]
            (logits, beyond), spent = run_defence.timed(self.defence, keys, x)
            for index in np.flatnonzero(~(np.isfinite(logits).all(1) & np.isfinite(beyond)))[:1]:
                raise RunError(
                    f"Image {ids[rows[pairs[index]]]} is not finite {self._place(keys, x, index)}. It was not scored."
                )
            pieces.append((logits, beyond > _RANGE_SLACK))
            seconds += spent
            self.progress(min(self.width, len(rows) - start))
        logits, outside = (np.concatenate(part)[: len(rows)] for part in zip(*pieces, strict=True))
        shape = (self.draws, len(ids))
        return Verdicts(
            logits.reshape(*shape, -1),
            np.any(outside.reshape(shape), axis=0),
            len(pieces) * padded_count(self.width),
            seconds,
        )

    def _place(self, keys: Keys, x: np.ndarray, index: int) -> str:
        try:
            with contextlib.suppress(AttributeError):
                self.defence.purify.check_finite(keys[index : index + 1], x[index : index + 1])  # type: ignore[attr-defined]
        except NonFiniteError as error:
            return f"after the step from t = {error.t}"
        return "after the purifier and the classifier"
