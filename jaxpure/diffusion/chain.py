"""One reverse chain as a `lax.scan`."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Float

from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Anchor, Position, Sampler
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images, Keys, Score

_States = TypeVar("_States", Array, np.ndarray)


def noised(sampler: Sampler, horizon: int, keys: Keys, images: Images) -> Images:
    """The starting state α (2 x - 1) + σ z of images in [0, 1]."""
    alpha, sigma = sampler.forward_scales(horizon)
    return alpha * (2 * images - 1) + sigma * normal(keys, Stream.FORWARD, horizon, images)


def to_images(states: _States) -> _States:
    """Convert states to images in [0, 1]. This is the only place where values are clipped."""
    return ((states + 1) / 2).clip(0, 1)


def reverse_noise(keys: Keys, like: Images) -> Callable[[Step], Images]:
    """A function that gives the noise of each reverse step, from each image's key."""
    return lambda step: normal(keys, Stream.REVERSE, step.t, like)


def denoise(
    score: Score,
    sampler: Sampler,
    steps: Step,
    x: Images,
    noise: Callable[[Step], Images],
    anchor: Anchor | None = None,
) -> tuple[Images, Float[Array, "steps batch h w c"]]:
    """Run stacked `steps` from x. Returns the last state, and the state before each step.

    The gradient is exact. It keeps the activations if they fit, and otherwise stores one state per step and evaluates
    the network again in the backward pass. If neither the gradient nor the earlier states are used, nothing is stored.
    """

    def body(position: Position, step: Step) -> tuple[Position, Images]:
        return sampler.advance_from(score, position, step, noise(step), anchor), position.x

    last, states = scan_steps(body, sampler.first_position(x, anchor), steps)
    return last.x, states
