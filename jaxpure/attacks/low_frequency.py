"""The low-frequency attack of Kassis, Hengartner and Yu 2024: a perturbation and local filters, within LPIPS."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.adam import adam_direction
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.local_filters import Window, filtered, first_logits
from jaxpure.attacks.losses import margin_loss
from jaxpure.attacks.search import CERTAIN_DRAWS, Search, SearchState, StepResult, finite, where
from jaxpure.attacks.settings import IMAGENET_SIDE
from jaxpure.diffusion.noise import norms
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import per_image

Logits = Float[Array, "batch h w taps"]
"""One quadrant of each filter's kernel at each pixel, flattened and joined."""

_PIXEL_RATE, _LOGIT_RATE = 0.008, 0.05
_INSIDE = 0.999999


class _Sizes(NamedTuple):
    """The filters' windows, in order, and the weight of LPIPS in the loss of an iterate that exceeds the budget."""

    windows: tuple[Window, ...]
    penalty: float


_SMALL = _Sizes(((5, 5), (7, 7), (5, 5), (3, 3)), 1e8)
_LARGE = _Sizes(((21, 5), (5, 5), (17, 33), (7, 7), (47, 5), (33, 17), (17, 17), (5, 5), (3, 3)), 1e4)


def _sizes(x: Images) -> _Sizes:
    return _LARGE if min(x.shape[1:3]) >= IMAGENET_SIDE else _SMALL


def _by_filter(x: Images, logits: Logits) -> list[Logits]:
    ends = np.cumsum([first_logits(window).size for window in _sizes(x).windows])
    return jnp.split(logits, ends[:-1], axis=-1)


def rendered(x: Images, pixels: Images, logits: Logits) -> Images:
    """The attacked image: `pixels` through a tanh, and then through each filter, which the clean image guides."""
    image = (1 + jnp.tanh(pixels)) / 2
    for window, own in zip(_sizes(x).windows, _by_filter(x, logits), strict=True):
        image = filtered(image, own.reshape(*own.shape[:3], *first_logits(window).shape), x)
    return image


def _at_most_unit(gradient: Array) -> Array:
    return gradient / per_image(jnp.maximum(norms(gradient), 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LowFrequency(Search):
    """Minimises the margin with Adam, plus a heavy penalty on LPIPS whenever LPIPS exceeds the budget.

    The result is the iterate with the lowest margin among those within the budget.
    """

    reads = ()

    class Memory(NamedTuple):
        z: Images
        """The result so far. Before the first iteration it is the image to start from."""
        lead: Float[Array, " batch"]
        """The margin loss at `z`."""
        right: Float[Array, " batch"]
        """The accuracy at `z`."""
        pixels: Images
        pixel_mean: Images
        pixel_square: Images
        logits: Logits
        logit_mean: Logits
        logit_square: Logits

    def start(self, keys: Keys, x: Images) -> Memory:
        taps = np.concatenate([first_logits(window).ravel() for window in _sizes(x).windows])
        logits, ones = jnp.broadcast_to(taps, (*x.shape[:3], len(taps))), jnp.ones(len(x), x.dtype)
        no_pixels, no_logits = jnp.zeros_like(x), jnp.zeros_like(logits)
        return self.Memory(x, -jnp.inf * ones, ones, no_pixels, no_pixels, no_pixels, logits, no_logits, no_logits)

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: LowFrequency.Memory = state.memory
        x, iteration = state.clean, state.iteration
        pixels = where(iteration == 0, jnp.arctanh(_INSIDE * (2 * old.z - 1)), old.pixels)
        image, pull_back = jax.vjp(lambda *variables: rendered(x, *variables), pixels, old.logits)
        image = image.clip(0, 1)

        found = defence.gradient(keys, image, self.draws, lambda logits: self.signed(margin_loss(logits, state.label)))
        distance, back_from_distance = jax.vjp(lambda image: self.threat.distance(x, image), image)
        is_allowed = distance <= self.threat.budget
        (penalty,) = back_from_distance(jnp.where(is_allowed, 0, _sizes(x).penalty).astype(distance.dtype))
        of_pixels, of_logits = pull_back(finite(found.mean) - penalty)
        of_logits = jnp.concatenate([_at_most_unit(own) for own in _by_filter(x, of_logits)], -1)
        pixel_step, pixel_mean, pixel_square = adam_direction(
            _at_most_unit(of_pixels), old.pixel_mean, old.pixel_square, iteration
        )
        logit_step, logit_mean, logit_square = adam_direction(of_logits, old.logit_mean, old.logit_square, iteration)

        lead, correct = found.losses.mean(0), self.surviving_share(found.logits, state.label)
        broken = is_allowed & (correct == 0) & (self.stop_early or self.draws.count >= CERTAIN_DRAWS)
        is_best = broken | (is_allowed & (lead > old.lead))
        memory = self.Memory(
            z=where(is_best, image, old.z),
            lead=where(is_best, lead, old.lead),
            right=where(is_best, correct, old.right),
            pixels=pixels + _PIXEL_RATE * pixel_step,
            pixel_mean=pixel_mean,
            pixel_square=pixel_square,
            logits=old.logits + _LOGIT_RATE * logit_step,
            logit_mean=logit_mean,
            logit_square=logit_square,
        )
        return StepResult(memory, iteration, memory.right, broken | (iteration >= self.iterations), found.mean)
