"""Which attacks and gradient modes apply to which purifiers."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.contracts import Shape, check_purifier
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import InputError, choose_each
from jaxpure.protocols import DeclaresRandomness, HasDeviation, Images, Keys, Purify
from jaxpure.purifiers.baselines import Identity

_log = logging.getLogger("jaxpure")


class Combination(NamedTuple):
    """The names that make one row of the result."""

    purifier: str
    attack: str
    gradient: str

    @property
    def measurement(self) -> str:
        """The name under which chunks record it."""
        return "/".join(map(str, self))


def _obstacle(combination: Combination, purify: Purify) -> str | None:
    name, attack, gradient = combination
    mode = GRADIENTS[gradient]
    if ATTACKS[attack].needs_deviation and not (isinstance(purify, HasDeviation) and mode.keeps_states):
        return f"{attack} needs a diffusion chain and the exact or surrogate gradient, not {name} with {gradient}."
    if mode.needs and not isinstance(purify, (mode.needs, Identity)):
        return f"The {gradient} gradient needs a diffusion chain, which {name} has not."
    return None


def applicable(purifiers: Mapping[str, Purify], attacks: Sequence[str], gradients: Sequence[str]) -> list[Combination]:
    """Every combination that makes sense. The others are left out with a message."""
    asked = itertools.product(
        purifiers, choose_each("attack", attacks, ATTACKS), choose_each("gradient", gradients, GRADIENTS)
    )
    obstacles = {}
    for name, attack, gradient in asked:
        combination = Combination(name, attack, ATTACKS[attack].gradient or gradient)
        obstacles[combination] = _obstacle(combination, purifiers[name])
    if all(obstacles.values()):
        raise InputError(next(iter(obstacles.values()), "Give at least one purifier, attack and gradient mode."))
    for obstacle in dict.fromkeys(filter(None, obstacles.values())):
        _log.warning("Left out: %s", obstacle)
    return [combination for combination, obstacle in obstacles.items() if obstacle is None]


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
    if isinstance(purify, DeclaresRandomness):
        return None
    keys, x = _one_image(shape)
    try:
        jax.eval_shape(jax.grad(lambda x: purify(keys, x).sum()), x)
    except (ValueError, NotImplementedError) as error:
        return str(error).splitlines()[0]
    return None


def check_derivative(combination: Combination, purify: Purify, shape: Shape) -> None:
    """Refuse a purifier that an attack would differentiate, and JAX cannot."""
    attack = ATTACKS[combination.attack]
    if combination.gradient == "exact" and not attack.black_box and (cause := why_not_differentiable(purify, shape)):
        advice = "Use the bpda gradient" + (
            f", with another attack than {combination.attack}" if attack.gradient else ""
        )
        raise InputError(f"JAX cannot differentiate {combination.purifier} ({cause}). {advice}.")
