"""Projected gradient descent on the cross-entropy (Madry et al. 2018), as a search and as one call."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, first_state, take_step, where
from jaxpure.attacks.settings import PGDSettings
from jaxpure.contracts.arguments import as_images, check_keys
from jaxpure.contracts.outputs import check_function
from jaxpure.diffusion.noise import Stream, addressed, direction, image_keys
from jaxpure.protocols import Images, Keys, Logits, as_pytree, static, true_float32
from jaxpure.purifiers.baselines import Identity
from jaxpure.settings import with_keywords
from jaxpure.threats.base import Points
from jaxpure.threats.l1 import L1Ball, sparse_signs
from jaxpure.threats.norms import threat_model

_SPARSE_SHARE = 0.05
"""The share of an image's values that a sign step changes under L1, as in Li et al. 2024."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PGD(Search):
    """PGD from the clean image, with EOT over the defence's noise. The result is the last iterate (Lee and Kim 2023).

    With `by_sign`, an L2 attack also steps along the gradient's sign, and an L1 attack along the signs of the
    gradient's largest values.
    """

    by_sign: bool = static(False)

    evaluates_last = False

    class Memory(NamedTuple):
        z: Points

    def start(self, keys: Keys, x: Images) -> Memory:
        return self.Memory(self.threat.origin(x))

    def _signs(self, gradient: Images) -> Images:
        if not isinstance(self.threat, L1Ball):
            return jnp.sign(gradient)
        return sparse_signs(gradient, jnp.full(len(gradient), round(_SPARSE_SHARE * gradient[0].size)))

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        z = state.memory.z
        found = defence.gradient(keys, z, self.draws, lambda logits: self.signed(cross_entropy(logits, state.label)))
        if self.by_sign:
            moved = self.threat.project(state.clean, z + self.step_size * self._signs(finite(found.mean)))
        else:
            moved = self.threat.step(state.clean, z, finite(found.mean), self.step_size)
        correct = self.surviving_share(found.logits, state.label)
        finished = state.iteration >= self.iterations - 1
        return StepResult(self.Memory(moved), state.iteration, correct, finished, found.mean)


def _random_start(keys: Keys, images: Images, norm: str) -> Images:
    """Sample a point uniformly from the unit ball, for each image."""
    shape = images.shape[1:] if norm == "linf" else (1, 1, 1)
    uniform = jax.vmap(lambda key: jax.random.uniform(key, shape, images.dtype))(addressed(keys, Stream.ATTACK, 0))
    if norm == "linf":
        return 2 * uniform - 1
    return direction(keys, Stream.ATTACK, 1, images) * uniform ** (1 / images[0].size)


@jax.jit
def _last_iterate(search: PGD, logits: Logits, images: Images, labels: Array, keys: Keys | None) -> Images:
    check_function("The classifier", logits, "classifier", images.shape[1:], len(images))
    ball, defence = search.threat, Defence(Identity(), logits)
    unused_keys = image_keys(0, jnp.arange(len(images)))
    state = first_state(search, unused_keys, images, labels, labels)
    if keys is not None:
        start = ball.project(images, images + ball.budget * _random_start(keys, images, ball.norm))
        state = state._replace(memory=PGD.Memory(start))
    state = jax.lax.fori_loop(0, search.iterations, lambda _, state: take_step(defence, search, state), state)
    # Nothing warns here that a non-finite gradient was replaced by 0, so NaN marks the image as not attacked.
    return where(state.not_finite_gradients == 0, state.memory.z, jnp.full_like(images, jnp.nan))


def attack_classifier(
    logits: Logits,
    images: Images,
    labels: Int[ArrayLike, " batch"],
    keys: Keys | None,
    settings: PGDSettings,
    *,
    descend: bool = False,
) -> Images:
    """Run `pgd` with settings that are already checked. With `descend`, the steps lower the loss."""
    logits, images = as_pytree(logits), jnp.asarray(images)
    search = PGD(
        threat=threat_model(settings.norm, settings.budget),
        step_size=-settings.step_size if descend else settings.step_size,
        iterations=settings.iterations,
    )
    return _last_iterate(search, logits, images, jnp.asarray(labels), keys)


@with_keywords(PGDSettings)
@true_float32()
def pgd(
    logits: Logits, images: Images, labels: Int[ArrayLike, " batch"], keys: Keys | None = None, **settings: Any
) -> Images:
    """Attack a classifier with projected gradient descent on the cross-entropy (Madry et al. 2018).

    Each iteration computes `z ← P(z + step · d)`. Under `norm="linf"`, `d` is the sign of the cross-entropy's gradient
    at `z`, and under `norm="l2"` it is that gradient scaled to unit length. `P` projects onto the ball of radius
    `budget` around the clean image, and then clips to [0, 1]. The step defaults to a quarter of the budget.

    This function attacks a deterministic classifier, without EOT. To attack a random defence, use `evaluate`.

    Args:
        logits: The classifier, as a function `logits(x)` from NHWC images in [0, 1] to logits of shape
            `(batch, classes)`.
        images: The clean images, of shape `(batch, h, w, c)`, as floats in [0, 1] or as uint8.
        labels: The true class of each image, as integers of shape `(batch,)`.
        keys: One random key per image, as `image_keys` returns them. With keys, the attack starts from a uniformly
            random point in the ball. Without keys, it starts from the clean image.
        **settings: The threat model, the number of iterations and the step size.

    Returns:
        The last iterate, as floats in [0, 1] with the shape of `images`. An image whose gradient was not finite in
            some iteration is returned as NaN.

    Raises:
        InputError: If the images, the keys, the classifier's output or a setting is not valid.

    Examples:
        This toy classifier's logits are the means of the colour channels. The attack darkens the channel of the true
        class and brightens the others.

        >>> import jaxpure, jax.numpy as jnp
        >>> x = jnp.full((1, 2, 2, 3), 0.5)
        >>> attacked = jaxpure.pgd(lambda x: x.mean((1, 2)), x, [0], budget=0.25)
        >>> attacked[0, 0, 0].tolist()
        [0.25, 0.75, 0.75]
    """
    images = as_images(images)
    if keys is not None:
        check_keys(keys, images)
    return attack_classifier(logits, images, labels, keys, PGDSettings(**settings))
