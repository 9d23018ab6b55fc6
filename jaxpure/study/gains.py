"""How much the reverse process amplifies a small perturbation, by automatic differentiation.

J_t is the Jacobian of the output x₀, before clipping, with respect to the state x_t, at fixed noise.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpure.contracts.arguments import as_images, check_keys
from jaxpure.contracts.channels import for_score
from jaxpure.contracts.outputs import check_function, require_forward_mode
from jaxpure.devices.sharding import padded_to
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.noise import Stream, direction, norms, unit
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.sweeps import StoredChain, stored_chain, sweep_evaluations, sweep_program
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys, Logits, Progress, Score, as_pytree, true_float32
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import declared
from jaxpure.study.lanczos import Singular, largest_singular, largest_singular_within, warm_start
from jaxpure.study.settings import Sensitivity
from jaxpure.study.spectrum import band_energies, band_masks
from jaxpure.study.worst_gains import unconverged_warning

_log = logging.getLogger("jaxpure")


@dataclasses.dataclass(frozen=True)
class Gains:
    """The per-image gains that `gains` returns.

    `J_t` is the Jacobian of the chain's output with respect to its state at level t. The attributes whose names begin
    with `worst` describe the largest gain and the most amplified direction, and they are None unless `worst_at` was
    given.

    Attributes:
        t: The noise level at the start of each step, from the horizon down, of shape `(steps,)`.
        rms: The root mean square of `‖J_t v‖` over random unit vectors v, of shape `(steps, batch)`.
        bands: The root-mean-square gain for v within each of 8 rings of spatial frequency, of shape
            `(steps, batch, 8)`. The rings are 1/16 cycle per pixel wide, except that the last reaches the corners of
            the spectrum. A ring that holds no frequency of the image gives NaN.
        worst_t: The noise level of each position in `worst_at`, of shape `(positions,)`.
        worst: The largest gain that was found, of shape `(positions, batch)`. It is a lower bound on the largest
            singular value of `J_t`, and `worst_direction` attains it.
        worst_residual: The relative residual of the Lanczos iteration, of shape `(positions, batch)`. It approaches 0
            as `worst` converges.
        worst_direction: The most amplified direction that was found, as unit vectors of shape
            `(positions, batch, height, width, channels)`.
        worst_effect: The change in the output along that direction, which is `J_t` times `worst_direction`.
        adversarial: The gain of the attack's perturbation from level t to the output, of shape `(steps, batch)`. It is
            `‖v_0‖ / ‖v_t‖`, where `v_t` is the perturbation after the linearised chain has carried it from the horizon
            to level t. It is None unless `attacked` was given.
        adversarial_growth: The growth of the attack's perturbation from the horizon H to level t, `‖v_t‖ / ‖v_H‖`, of
            shape `(steps, batch)`. It is None unless `attacked` was given.
        margin: The norm of the gradient of the classifier's margin with respect to the state at level t, of shape
            `(steps, batch)`. The margin is the label's logit minus the largest other logit, on the purified image. It
            is None unless `logits` and `labels` were given.
        worst_iterations: The number of Lanczos iterations that each image used, of shape `(positions, batch)`. It is
            None unless `residual` was given.
        worst_converged: Whether `worst_residual` is below `residual`, of shape `(positions, batch)`. It is None unless
            `residual` was given.
    """

    t: Int[np.ndarray, " steps"]
    rms: Float[np.ndarray, "steps batch"]
    bands: Float[np.ndarray, "steps batch bands"]
    worst_t: Int[np.ndarray, " positions"] | None = None
    worst: Float[np.ndarray, "positions batch"] | None = None
    worst_residual: Float[np.ndarray, "positions batch"] | None = None
    worst_direction: Float[np.ndarray, "positions batch h w c"] | None = None
    worst_effect: Float[np.ndarray, "positions batch h w c"] | None = None
    adversarial: Float[np.ndarray, "steps batch"] | None = None
    adversarial_growth: Float[np.ndarray, "steps batch"] | None = None
    margin: Float[np.ndarray, "steps batch"] | None = None
    worst_iterations: Int[np.ndarray, "positions batch"] | None = None
    worst_converged: Bool[np.ndarray, "positions batch"] | None = None


def entries_at(sampler: Sampler, horizon: int, positions: Sequence[float]) -> np.ndarray:
    """The index of the step that leaves level H (1 - q), for each position q."""
    levels = sampler.levels(horizon)
    return np.array([levels.index(sampler.level_at(horizon, q)) for q in positions], int)


def gains_evaluations(
    sampler: Sampler,
    horizon: int,
    probes: int,
    worst_at: Sequence[float],
    iterations: int,
    *,
    attacked: bool,
    margin: bool,
    residual: float | None = None,
) -> int:
    """The network passes per image that `gains` makes, where a derivative pass counts as one.

    With `residual`, this is an upper bound.
    """
    steps, entries = len(sampler.steps(horizon)), entries_at(sampler, horizon, worst_at)
    together = [entries] if residual is None else np.unique(entries)[:, None]
    worst = sum(sweep_evaluations(steps, each) for each in together) if worst_at else 0
    return steps * (2 + probes + margin + 2 * attacked) + 2 * iterations * worst


@dataclasses.dataclass(frozen=True)
class _Sweeper:
    """Sweeps with a fixed number of lanes, so that one compiled program serves each direction."""

    chain: StoredChain
    lanes: int
    progress: Progress

    def __call__(self, vectors: ArrayLike, entries: np.ndarray, *, backward: bool) -> tuple[np.ndarray, np.ndarray]:
        steps, count, final = len(self.chain.states), len(entries), self.chain.final
        padded = jnp.zeros((self.lanes, *final.shape), final.dtype)
        padded = padded.at[:count].set(jnp.asarray(vectors, final.dtype).reshape(count, *final.shape))
        idle = np.pad(entries, (0, self.lanes - count), constant_values=steps)
        program = sweep_program(band_energies if backward else norms, backward=backward)
        carried, measured = jax.device_get(program(self.chain, padded, idle))
        self.progress(sweep_evaluations(steps, entries) * len(final))
        return carried[:count], measured[:, :count]


@jax.jit
def _margin_gradient(logits: Logits, final: Images, labels: Array) -> Images:
    def margin(state: Images) -> Array:
        scores = logits(to_images(state))
        own = jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
        return (scores.sum(-1, where=own) - scores.max(-1, where=~own, initial=-jnp.inf)).sum()

    return jax.grad(margin)(final)


def _worst_directions(sweep: _Sweeper, entries: np.ndarray, iterations: int) -> Singular:
    final = sweep.chain.final
    flat = (len(entries), len(final), -1)
    start = np.stack([direction(sweep.chain.keys, Stream.PROBE, 0, final)] * len(entries))
    return largest_singular(
        lambda v: sweep(v, entries, backward=False)[0].reshape(flat),
        lambda u: sweep(u, entries, backward=True)[0].reshape(flat),
        start.reshape(flat),
        iterations,
    )


def _product(sweep: _Sweeper, entry: int, vectors: np.ndarray, running: np.ndarray, *, backward: bool) -> np.ndarray:
    """J v, or Jᵀ u, for the images that are `running`.

    A smaller batch needs another compiled program, which pays only on a single CPU device. Rounding the batch up to a
    power of two keeps those programs few.
    """
    entries, count = np.array([entry]), 1 << (int(running.sum()) - 1).bit_length()
    if count >= len(running) or jax.default_backend() != "cpu" or jax.local_device_count() > 1:
        return sweep(vectors, entries, backward=backward)[0].reshape(vectors.shape)
    rows, products = np.argsort(~running, kind="stable")[:count], np.zeros_like(vectors)
    fewer = dataclasses.replace(sweep, chain=sweep.chain.of_images(rows))
    with padded_to(count):
        products[rows] = fewer(vectors[rows], entries, backward=backward)[0].reshape(count, -1)
    return products


def _worst_directions_within(
    sweep: _Sweeper, horizon: int, entries: np.ndarray, most: int, residual: float
) -> Singular:
    """Run Lanczos from the latest position to the earliest. J Jᵀ always acts on the output, so warm starts apply."""
    chain, found, neighbour = sweep.chain, {}, None
    for turn, entry in enumerate(sorted(set(entries), reverse=True)):
        # Each position gets new noise: a start nearly orthogonal to the most amplified direction would always miss it.
        start = np.asarray(direction(chain.keys, Stream.PROBE, turn, chain.final)).reshape(len(chain.final), -1)
        apply, transpose = (functools.partial(_product, sweep, entry, backward=each) for each in (False, True))
        start = start if neighbour is None else warm_start(start, neighbour.image)
        found[entry] = neighbour = largest_singular_within(apply, transpose, start, most, residual)
        if short := np.count_nonzero(~(neighbour.residual < residual)):
            _log.warning(
                "%s", unconverged_warning(horizon, int(chain.steps.t[entry]), int(short), len(start), residual, most)
            )
    return Singular(*map(np.stack, zip(*(found[entry] for entry in entries), strict=True)))


@true_float32()
def gains(
    score: Score,
    keys: Keys,
    images: Images,
    horizon: int = SharedOptions.horizon,
    *,
    probes: int = Sensitivity.probes,
    worst_at: Sequence[float] = (),
    iterations: int | None = None,
    residual: float | None = None,
    attacked: Images | None = None,
    logits: Logits | None = None,
    labels: Int[ArrayLike, " batch"] | None = None,
    sampler: str | Sampler = SharedOptions.sampler,
    stride: int = SharedOptions.stride,
    progress: Progress = lambda evaluations: None,
) -> Gains:
    """Measure how much the reverse process amplifies a small perturbation, from every step to the output.

    Let `J_t` be the Jacobian of the chain's output, before clipping, with respect to its state at noise level t, at
    fixed noise. The gain in a unit direction v is `‖J_t v‖`, and a gain above 1 is amplification. For random unit
    vectors u and v, `E‖J_t v‖² = E‖J_tᵀ u‖²`, so one backward pass estimates the root-mean-square gain of all steps at
    once. The largest gain, which is the largest singular value of `J_t`, is found by Lanczos iteration.

    Args:
        score: The score model `score(x, s)`.
        keys: One random key per image, such as the result of `image_keys`.
        images: Images in [0, 1], of shape `(batch, height, width, channels)`.
        horizon: The noise level at which purification starts, from 1 to 1,000.
        probes: The number of random backward passes that the root-mean-square gain is estimated from.
        worst_at: The positions at which to find the largest gain and the most amplified direction. A position q is a
            fraction of the chain in [0, 1), and means the step nearest to the noise level `horizon * (1 - q)`.
        iterations: The number of Lanczos iterations, or with `residual` their maximum. The default is 8, or 32 with
            `residual`.
        residual: If given, the Lanczos iteration stops for each image once its relative residual is below this value,
            such as 0.05. Each position then starts from the result of the next later position. If an image does not
            converge, a warning is logged, and its entry in `worst_converged` is False.
        attacked: Attacked versions of `images`. If given, the gain along `attacked - images` is measured too.
        logits: A classifier `logits(x)`. If given with `labels`, the gradient of its margin is measured too.
        labels: The label of each image, of shape `(batch,)`.
        sampler: The name of a sampler, or the `sampler` attribute of a diffusion purifier. If that sampler has a guide,
            the guide's target is held fixed in the derivatives.
        stride: The number of noise levels that one step crosses. It applies only if `sampler` is a name.
        progress: A function that is called with the number of network passes that have just finished.

    Returns:
        A `Gains` object, which holds the results for each step and image as NumPy arrays.

    Raises:
        InputError: If an argument is out of range, if only one of `logits` and `labels` is given, or if `residual` is
            given without `worst_at`. It is also raised if `worst_at` or `attacked` is given for a score model that runs
            in PyTorch through a callback, since they need forward-mode derivatives.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> result = jaxpure.gains(lambda x, s: -x, jaxpure.image_keys(0, [0]), jnp.zeros((1, 8, 8, 3)), 100)
        >>> print(f"{result.rms[0, 0]:.3f}")
        0.946
    """
    ranges = declared(Sensitivity)
    ranges["probes"].read(probes)
    ranges["worst_at"].read(worst_at)
    iterations = dataclasses.replace(ranges["lanczos"], name="iterations").read(iterations)
    search = Sensitivity(lanczos=iterations, residual=residual)
    if search.residual is not None and not worst_at:
        raise InputError(
            "residual applies to the search for the largest gain, but worst_at is empty. Give positions in worst_at, "
            "such as [0.1], or leave out residual."
        )
    if (logits is None) != (labels is None):
        raise InputError("The gradient of the margin needs both logits and labels. Give both, or neither.")
    if worst_at or attacked is not None:
        require_forward_mode(score, "Measuring the largest gain, or the gain of the attack's perturbation,")
    score = as_pytree(score)
    images = for_score(score, as_images(images))
    attacked = None if attacked is None else for_score(score, as_images(attacked))
    check_keys(keys, images)
    if logits is not None:
        check_function("The classifier", as_pytree(logits), "classifier", images.shape[1:], len(images))
    sampler = sampler if isinstance(sampler, Sampler) else Sampler(sampler, stride)
    chain = stored_chain(score, sampler, horizon, keys, images)
    progress(len(chain.states) * len(keys))
    cotangents = [direction(keys, Stream.PROBE, probe, chain.final) for probe in range(probes)]
    if logits is not None:
        cotangents.append(_margin_gradient(as_pytree(logits), chain.final, jnp.asarray(labels)))
    sweep = _Sweeper(chain, max(len(cotangents), len(worst_at)), progress)

    energies = sweep(jnp.stack(cotangents), np.zeros(len(cotangents), int), backward=True)[1]
    mean = energies[:, :probes].mean(1)
    shares = band_masks(*chain.final.shape[1:3]).mean((1, 2))
    optional: dict[str, np.ndarray] = {}
    if logits is not None:
        optional["margin"] = np.sqrt(energies[:, probes].sum(-1))
    if attacked is not None:
        start = unit(jnp.asarray(attacked - images))
        lengths = np.vstack([norms(start), sweep(start, np.zeros(1, int), backward=False)[1][:, 0]])
        with np.errstate(invalid="ignore"):  # An image that the attack left unchanged has no direction.
            optional |= {"adversarial": lengths[-1] / lengths[:-1], "adversarial_growth": lengths[:-1] / lengths[0]}
    if worst_at:
        entries = entries_at(sampler, horizon, worst_at)
        if search.residual is None:
            found = _worst_directions(sweep, entries, search.iterations)
        else:
            found = _worst_directions_within(sweep, horizon, entries, search.iterations, search.residual)
            optional |= {"worst_iterations": found.iterations, "worst_converged": found.residual < search.residual}
        optional |= {"worst_t": chain.steps.t[entries], "worst": found.value, "worst_residual": found.residual}
        for name, vectors in (("worst_direction", found.direction), ("worst_effect", found.image)):
            optional[name] = vectors.reshape(len(entries), *chain.final.shape).astype(chain.final.dtype)
    bands = np.sqrt(mean / np.where(shares > 0, shares, np.nan))
    return Gains(chain.steps.t, np.sqrt(mean.sum(-1)), bands, **optional)


def tangent_ratios(
    score: Score,
    sampler: Sampler,
    horizon: int,
    positions: Sequence[float],
    keys: Keys,
    images: Images,
    progress: Progress,
) -> Float[np.ndarray, "positions batch"]:
    """The injection's gain R in the limit ε → 0 under shared noise: ‖J_t v‖ for the finite differences' directions."""
    chain = stored_chain(score, sampler, horizon, keys, images)
    progress(len(chain.states) * len(keys))
    entries = entries_at(sampler, horizon, positions)
    tangents = jnp.stack([direction(keys, Stream.DIRECTION, t, chain.final) for t in chain.steps.t[entries]])
    return _Sweeper(chain, len(entries), progress)(tangents, entries, backward=False)[1][-1]
