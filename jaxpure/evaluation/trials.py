"""What a trial tells of a user's purifier: whether it is random, and whether JAX can differentiate it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.catalogue import Attack
from jaxpure.attacks.gradients import mode_named
from jaxpure.contracts import Shape, check_purifier
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import InputError
from jaxpure.evaluation.combinations import Combination
from jaxpure.protocols import DeclaresRandomness, Images, Keys, Purify
from jaxpure.purifiers.user_guide import user_guide_of


def _one_image(shape: Shape) -> tuple[Keys, Images]:
    return image_keys(0, np.zeros(1, int)), jnp.full((1, *shape), 0.5, jnp.float32)


def _call(purify: Purify, keys: Keys, x: Images) -> Images:
    return purify(keys, x)


def is_random(name: str, purify: Purify, shape: Shape) -> bool:
    """Our purifiers say so. A user's own is checked for its shape, and tried with several keys."""
    if isinstance(purify, DeclaresRandomness):
        return bool(purify.random)
    check_purifier(name, purify, shape)
    x = jax.random.uniform(jax.random.key(0), (4, *shape))
    first, *others = (jax.jit(_call)(purify, image_keys(seed, np.arange(4)), x) for seed in range(4))
    return not all(np.array_equal(first, other, equal_nan=True) for other in others)


def why_not_differentiable(purify: Purify, shape: Shape) -> str | None:
    """What JAX says, if it cannot differentiate a user's purifier."""
    if isinstance(purify, DeclaresRandomness) and not user_guide_of(purify):
        return None
    keys, x = _one_image(shape)
    try:
        jax.eval_shape(jax.grad(lambda x: purify(keys, x).sum()), x)
    except (ValueError, NotImplementedError) as error:
        return str(error).splitlines()[0]
    return None


def check_derivative(combination: Combination, attack: Attack, purify: Purify, shape: Shape) -> None:
    """Refuse a purifier that an attack would differentiate, and JAX cannot."""
    differentiates = mode_named(combination.gradient).differentiates_purifier
    if differentiates and not (attack.black_box or attack.outside) and (cause := why_not_differentiable(purify, shape)):
        advice = "Use the bpda gradient" + (
            f", with another attack than {combination.attack}" if attack.gradient else ""
        )
        raise InputError(f"JAX cannot differentiate {combination.purifier} ({cause}). {advice}.")
