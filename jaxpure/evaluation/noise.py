"""The keys and the noise that an evaluation draws on the host, each in one compiled call."""

import numpy as np
from jaxtyping import ArrayLike, Int

from jaxpure.devices.stored_programs import StoredJit
from jaxpure.diffusion.noise import Stream, addressed, image_keys, normal
from jaxpure.protocols import Images, Keys


@StoredJit
def _addressed_keys(seed: int, ids: Int[ArrayLike, " batch"], stream: ArrayLike, step: ArrayLike) -> Keys:
    return addressed(image_keys(seed, ids), stream, step)


def keys_at(seed: int, ids: Int[np.ndarray, " batch"], stream: Stream, step: int | Int[np.ndarray, " batch"]) -> Keys:
    """The images' keys for one stream and step, as `addressed(image_keys(seed, ids), stream, step)` gives them."""
    return _addressed_keys(np.int32(seed), ids, np.int32(stream), np.full(len(ids), step, np.uint32))


def known_keys(seed: int, ids: Int[np.ndarray, " batch"]) -> Keys:
    """The keys of the noise that an attacker knows. They are those of an ordinary evaluation's first scoring sample."""
    return keys_at(seed, ids, Stream.SCORING, 0)


@StoredJit
def random_gradient(keys: Keys, like: Images) -> Images:
    """Standard normal noise in the shape of those images."""
    return normal(keys, Stream.DIRECTION, 0, like)
