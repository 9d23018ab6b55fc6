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
    """Per-image results. `t` lists the levels from the horizon down; the optional fields are None if not asked for."""

    t: Int[np.ndarray, " steps"]
    rms: Float[np.ndarray, "steps batch"]
    """The root mean square of ‖J_t v‖ over random unit vectors v."""
    bands: Float[np.ndarray, "steps batch bands"]
    """`rms` for v within each of 8 rings of spatial frequency, 1/16 cycle per pixel wide; NaN for an empty ring."""
    worst_t: Int[np.ndarray, " positions"] | None = None
    worst: Float[np.ndarray, "positions batch"] | None = None
    """A lower bound on the largest singular value of J_t, attained by `worst_direction`."""
    worst_residual: Float[np.ndarray, "positions batch"] | None = None
    """Lanczos's relative residual; it falls to 0 as `worst` converges."""
    worst_direction: Float[np.ndarray, "positions batch h w c"] | None = None
    worst_effect: Float[np.ndarray, "positions batch h w c"] | None = None
    """J_t times `worst_direction`."""
    adversarial: Float[np.ndarray, "steps batch"] | None = None
    """‖v₀‖ / ‖v_t‖, where v_t is the attack's perturbation as the chain has carried it from the horizon to t."""
    adversarial_growth: Float[np.ndarray, "steps batch"] | None = None
    """‖v_t‖ / ‖v_H‖: how much the attack's perturbation has grown from the horizon to t."""
    margin: Float[np.ndarray, "steps batch"] | None = None
    """‖∂m/∂x_t‖, where m is the label's logit minus the largest other one, on the purified image."""
    worst_iterations: Int[np.ndarray, "positions batch"] | None = None
    """With `residual`, the iterations that each image took."""
    worst_converged: Bool[np.ndarray, "positions batch"] | None = None
    """With `residual`, whether `worst_residual` is under it."""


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
    """The network passes per image that `gains` makes, a derivative pass counting as one; with `residual`, the most."""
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
    """Run Lanczos from the latest position to the earliest. J Jᵀ acts on the output at all, so warm starts apply."""
    chain, found, neighbour = sweep.chain, {}, None
    for turn, entry in enumerate(sorted(set(entries), reverse=True)):
        # Each position gets new noise: one start nearly orthogonal to the worst direction would always miss it.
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
    """Measure the gain from every step of a purification to its output, for NHWC images in [0, 1].

    For random unit u and v, E‖J v‖² = E‖Jᵀ u‖², so each of the `probes` backward passes gives the
    root-mean-square gain of all steps at once. `worst_at` adds the worst direction at levels H (1 - q), by
    `iterations` (8) Lanczos steps; `attacked` adds the gain along `attacked - images`; `logits` with `labels` adds
    the gradient of the classifier's margin. `sampler` is a name, or the `sampler` of a diffusion purifier, whose guide
    then keeps its target fixed. `progress` is told of network passes as they finish.

    With `residual`, each image stops once its own Lanczos residual is under that, after at most `iterations` (32), and
    each position starts from the next later one's result. Images that do not get there are warned of, and are False
    in `worst_converged`.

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
        raise InputError("residual is that of the worst direction, so it needs positions in worst_at.")
    if (logits is None) != (labels is None):
        raise InputError("The margin needs both logits and labels.")
    if worst_at or attacked is not None:
        require_forward_mode(score, "The gain along the worst or the attack's direction")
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
        with np.errstate(invalid="ignore"):  # An image that the attack left alone has no direction.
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
    """Injection's R in the limit ε → 0 under shared noise: ‖J_t v‖ for the directions that differences use."""
    chain = stored_chain(score, sampler, horizon, keys, images)
    progress(len(chain.states) * len(keys))
    entries = entries_at(sampler, horizon, positions)
    tangents = jnp.stack([direction(keys, Stream.DIRECTION, t, chain.final) for t in chain.steps.t[entries]])
    return _Sweeper(chain, len(entries), progress)(tangents, entries, backward=False)[1][-1]
