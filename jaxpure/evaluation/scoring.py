"""Running the real defence on noise samples that no attack saw, to choose candidates and to score them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpure.attacks.defence import Defence
from jaxpure.contracts.outputs import require_finite
from jaxpure.devices.sharding import Sharded, padded_count
from jaxpure.diffusion.lanes import NonFiniteError
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.noise import keys_at, known_keys
from jaxpure.protocols import Images, Keys, NamesFailedStep, Progress

_RANGE_SLACK = 1e-4
_NARROWING = 4


def width_for(count: int, widest: int) -> int:
    """Choose one of a few batch sizes for `count` images, so that few are compiled. A CPU avoids padding."""
    widths = [widest]
    while widths[-1] > jax.local_device_count():
        widths.append(padded_count(max(1, widths[-1] // _NARROWING)))
    if jax.default_backend() == "cpu":
        return next((width for width in widths if width <= count), widths[-1])
    return next((width for width in reversed(widths) if width >= count), widest)


@functools.partial(Sharded, in_axes=(None, 0, 0), out_axes=0)
def run_defence(
    defence: Defence, keys: Keys, x: Images
) -> tuple[Float[Array, "batch classes"], Float[Array, " batch"], Images]:
    """Return the logits, each purified image's distance outside [0, 1] (not finite if it is not), and the images."""

    def run_member(keys: Keys) -> tuple[Array, Array, Array, Images]:
        purified = defence.purify(keys, x)
        overshoot = abs(purified - 0.5).max((1, 2, 3)) - 0.5
        return defence.classified(keys, purified), overshoot, 0 * purified.sum((1, 2, 3)), purified

    logits, overshoot, zero_if_finite, purified = defence.each_member(run_member, keys)
    return defence.combined(logits), overshoot.max(0) + zero_if_finite.sum(0), purified[0]


class Predictions(NamedTuple):
    """Each noise sample's logits, which images the purifier moved outside [0, 1], and the cost with padding."""

    logits: Float[np.ndarray, "draws batch classes"]
    outside: Bool[np.ndarray, " batch"] | np.bool
    purifications: int
    seconds: float
    purified: Float[np.ndarray, "pictured h w c"]
    """The first few purified images, under the first noise sample."""


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Purifies each image `draws` times, `width` at a time. With `narrows`, the last few use a smaller batch."""

    defence: Defence
    seed: int
    draws: int
    width: int
    first_draw: int = 0
    narrows: bool = False
    known_noise: bool = False
    """Whether each image is always run with the noise that the attacker knows, regardless of the stream."""

    def __call__(
        self,
        ids: Int[np.ndarray, " batch"],
        images: Float[np.ndarray, "batch h w c"],
        stream: Stream,
        progress: Progress = lambda purifications: None,
        pictured: int = 0,
    ) -> Predictions:
        total, pictures = self.draws * len(ids), [images[:0]]
        logits_of_calls, outside_of_calls, seconds, start, purifications = [], [], 0.0, 0, 0
        while start < total:
            width = width_for(total - start, self.width) if self.narrows else self.width
            # The last call is padded with its last purification, so that few shapes are compiled.
            draws, rows = np.divmod(np.arange(start, start + width).clip(max=total - 1), len(ids))
            keys, x = keys_at(self.seed, ids[rows], stream, self.first_draw + draws), images[rows]
            keys = known_keys(self.seed, ids[rows]) if self.known_noise else keys
            (*results, purified), spent = run_defence.timed(self.defence, keys, x)
            logits, overshoot = jax.device_get(results)
            if start < pictured:
                pictures.append(np.asarray(purified)[: pictured - start])
            message = functools.partial(self._failure_message, ids[rows], keys, x)
            require_finite(np.column_stack([logits, overshoot]), range(width), message)
            logits_of_calls.append(logits)
            outside_of_calls.append(overshoot > _RANGE_SLACK)
            seconds += spent
            progress(min(width, total - start))
            start, purifications = start + width, purifications + padded_count(width)
        return Predictions(
            logits=np.concatenate(logits_of_calls)[:total].reshape(self.draws, len(ids), -1),
            outside=np.concatenate(outside_of_calls)[:total].reshape(self.draws, len(ids)).any(0),
            purifications=purifications,
            seconds=seconds,
            purified=np.concatenate(pictures),
        )

    def _failure_message(self, ids: Int[np.ndarray, " batch"], keys: Keys, x: Any, row: int) -> str:
        place = "after the purifier and the classifier"
        if isinstance(self.defence.purify, NamesFailedStep):
            try:
                self.defence.purify.check_finite(keys[row : row + 1], x[row : row + 1])
            except NonFiniteError as error:
                place = f"after the diffusion step from t = {error.t}"
        return f"Image {ids[row]} has values that are not finite {place}, so it was not scored."
