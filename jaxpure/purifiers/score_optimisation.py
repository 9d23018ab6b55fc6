"""Likelihood maximisation (Chen et al. 2024) and ScoreOpt (Zhang et al. 2023): Adam on a denoiser's error."""

import dataclasses
import functools
from typing import Any

import jax
import optax
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import checks_arguments
from jaxpure.contracts.channels import declared_channels
from jaxpure.diffusion.activations import sharing
from jaxpure.diffusion.noise import Stream, addressed, normal
from jaxpure.protocols import Images, Keys, NetworkCalls, Purify, Score, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.iteration import Iteration, first_iteration, iterated
from jaxpure.purifiers.options import MAX_STEPS, ScoreOptions
from jaxpure.purifiers.scaling import as_given
from jaxpure.settings import Range, require, same_as, setting

_UNDER_THE_ROOT = 1e-32
"""Far too small to change a step of Adam, but it keeps the square root's derivative finite where a gradient is 0."""
_DECAYS = (0.9, 0.999)


def _with_smoothed_derivative(change: Images, moments: optax.ScaleByAdamState, rate: float) -> Images:
    """Adam's `change`, with the derivative of a step that divides the mean gradient by one constant for each image.

    Adam divides each pixel's gradient by its own size, so its first step is a sign, whose derivative is 0, and the
    derivatives of later steps are dominated by the few pixels whose gradients are near 0. Averaged over the noise, the
    step is nearly proportional to the gradient, and this derivative approximates that average.
    """
    mean = optax.tree.bias_correction(moments.mu, _DECAYS[0], moments.count)
    square = optax.tree.bias_correction(moments.nu, _DECAYS[1], moments.count).mean((1, 2, 3), keepdims=True)
    descent = -rate * mean * jax.lax.stop_gradient(jax.lax.rsqrt(square + _UNDER_THE_ROOT))
    return jax.lax.stop_gradient(change) + (descent - jax.lax.stop_gradient(descent))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreOptimisation:
    """Takes `steps` steps of Adam on each image's own loss. The exact gradient differentiates through all of them.

    By default, Adam starts at the input and lowers the error of denoising it from fresh noise, whose standard deviation
    is within `spread` of `sigma`. With `bound`, no pixel moves further than that from the input. If `is_noised` is
    true, Adam starts at the input plus one noise sample and lowers the error in the estimate of that sample, and the
    result is denoised.
    """

    score: Score
    sigma: float
    rate: float
    steps: int = static()
    is_noised: bool = static(False)
    spread: float = 0.0
    bound: float | None = None
    size: int | None = static(None)
    is_smoothed: bool = static(False)

    random = True
    room_to_keep = 4
    """Its gradient may keep this many times as much memory as a chain's, since recomputing a step costs two passes."""

    def _error(self, v: Images, iteration: Iteration) -> Float[Array, " batch"]:
        if self.is_noised:
            gap = (v - iteration.denoise(v, self.sigma)) / self.sigma - normal(iteration.keys, Stream.FORWARD, 0, v)
        else:
            uniform = jax.vmap(jax.random.uniform)(addressed(iteration.keys, Stream.LEVEL, iteration.t))
            sigma = (self.sigma + self.spread * (2 * uniform - 1)).astype(v.dtype)
            noised = v + sigma[:, None, None, None] * normal(iteration.keys, Stream.FORWARD, iteration.t, v)
            gap = iteration.denoise(noised, sigma) - v
        return (gap**2).mean((1, 2, 3))

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        adam = optax.adam(self.rate, *_DECAYS, eps_root=_UNDER_THE_ROOT)

        def update(v: Images, iteration: Iteration, moments: Any) -> tuple[Images, Any]:
            change, moments = adam.update(jax.grad(lambda v: self._error(v, iteration).sum())(v), moments)
            v = v + (_with_smoothed_derivative(change, moments[0], self.rate) if self.is_smoothed else change)
            if self.bound is not None:  # States span twice the range of images.
                v = v.clip(iteration.image - 2 * self.bound, iteration.image + 2 * self.bound)
            return v, moments

        first = first_iteration(self.score, keys, x, self.size)
        v = first.image + self.sigma * normal(keys, Stream.FORWARD, 0, first.image) if self.is_noised else first.image
        with sharing(1 / self.room_to_keep):
            v = iterated(update, first, v, adam.init(v), self.steps) if self.steps else v
        return as_given(first.denoise(v, self.sigma) if self.is_noised else v, x)

    def smoothed(self) -> "ScoreOptimisation":
        """The purifier with the same outputs, and with the smoothed derivative of each step of Adam."""
        return dataclasses.replace(self, is_smoothed=True)

    def in_one_step(self) -> "ScoreOptimisation":
        """The purifier that adds noise of standard deviation `sigma`, and denoises it in one step."""
        return dataclasses.replace(self, steps=0, is_noised=True)

    def surrogate(self, factor: int) -> "ScoreOptimisation":
        """The one-step denoiser, which ScoreOpt's authors differentiate. `factor` is ignored."""
        return self.in_one_step()

    @property
    def channels(self) -> int | None:
        """The channels that the score declares."""
        return declared_channels(self.score)

    @property
    def steps_to_keep(self) -> int:
        """The gradient backpropagates through every step."""
        return self.steps

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """Each step goes through the network forward and backward."""
        return [NetworkCalls(2 * self.steps + self.is_noised, parameters(self.score), self.steps + self.is_noised)]


def _check_spread(spread: float, sigma: float) -> None:
    require(spread < sigma, "spread", spread, f"less than sigma, which is {sigma:g}")


@dataclasses.dataclass(kw_only=True)
class LMOptions(ScoreOptions):
    """Likelihood maximisation optimises the image with Adam, to lower the score model's error in denoising it"""

    sigma: float = setting(
        0.5, "The standard deviation of the added noise, for states in [-1, 1].", within=Range(0, 80, open_low=True)
    )
    spread: float = setting(
        0.1,
        "Each step draws the noise's standard deviation uniformly from sigma - spread to sigma + spread.",
        within=Range(0),
    )
    steps: int = setting(5, "The number of Adam steps.", within=Range(0, MAX_STEPS))
    rate: float = setting(0.1, "Adam's learning rate, for states in [-1, 1].", within=Range(0))
    bound: float | None = setting(
        None,
        "The largest change that the purifier may make to a pixel in [0, 1], such as 8/255. Default: no bound.",
        within=Range(0, 1),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_spread(self.spread, self.sigma)

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        return ScoreOptimisation(score, self.sigma, self.rate, self.steps, False, self.spread, self.bound, self.size)


@dataclasses.dataclass(kw_only=True)
class ScoreOptOptions(ScoreOptions):
    """ScoreOpt uses Adam to lower a denoising error, by optimising the image (form o) or a noised copy (form n)"""

    form: str = setting(
        "o",
        "What Adam optimises: the image itself (o), or a noised copy that is denoised at the end (n).",
        choices=("o", "n"),
    )
    sigma: float = same_as(LMOptions, "sigma", default=0.25)
    spread: float = same_as(LMOptions, "spread", default=None)
    steps: int = same_as(LMOptions, "steps", default=None)
    rate: float = same_as(LMOptions, "rate", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        spread, steps, rate = (0.1, 20, 0.01) if self.form == "o" else (0.0, 5, 0.1)
        self.spread = spread if self.spread is None else self.spread
        self.steps = steps if self.steps is None else self.steps
        self.rate = rate if self.rate is None else self.rate
        require(self.form == "o" or not self.spread, "spread", self.spread, "0 in form n, which has one noise level")
        _check_spread(self.spread, self.sigma)

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        is_noised = self.form == "n"
        return ScoreOptimisation(score, self.sigma, self.rate, self.steps, is_noised, self.spread, size=self.size)
