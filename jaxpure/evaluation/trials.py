"""Trials of a defence: whether it is random, whether it is cheap, and which gradients JAX can take of it."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.probabilities import LogProbabilities, like_probabilities
from jaxpure.attacks.straight_through import hides_gradient
from jaxpure.contracts.outputs import Shape
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import image_keys
from jaxpure.models.adapters import logits_all
from jaxpure.models.random_classifier import is_random_classifier
from jaxpure.protocols import DeclaresRandomness, HasOneStep, HasSurrogate, Images, Keys, Purify
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.cost import all_calls
from jaxpure.purifiers.counting import CountedModule, operations
from jaxpure.purifiers.user_guide import user_guide_of

_CHEAP_OPERATIONS = 4000
"""The most operations per value of an image in a cheap purifier. ResNet-20 needs about 13,000."""
_TRIED_IMAGES = 16


def _one_image(shape: Shape) -> tuple[Keys, Images]:
    return image_keys(0, np.zeros(1, int)), jnp.full((1, *shape), 0.5, jnp.float32)


def _call(purify: Purify, keys: Keys, x: Images) -> Images:
    return purify(keys, x)


def is_random(purify: Purify, shape: Shape) -> bool:
    """Whether the purifier's output depends on its keys. A built-in one declares it, and a user's is tested."""
    if isinstance(purify, DeclaresRandomness):
        return bool(purify.random)
    x = jax.random.uniform(jax.random.key(0), (4, *shape))
    first, *others = (jax.jit(_call)(purify, image_keys(seed, np.arange(4)), x) for seed in range(4))
    return not all(np.array_equal(first, other, equal_nan=True) for other in others)


def _why_no_gradient(function: Callable[[Keys, Images], jax.Array], shape: Shape) -> str | None:
    keys, x = _one_image(shape)
    try:
        jax.eval_shape(jax.grad(lambda x: function(keys, x).sum()), x)
    except (ValueError, NotImplementedError) as error:
        return str(error).splitlines()[0]
    return None


def why_not_differentiable(purify: Purify, shape: Shape) -> str | None:
    """JAX's error message if it cannot differentiate a user's purifier, and otherwise None."""
    if isinstance(purify, DeclaresRandomness) and not user_guide_of(purify):
        return None
    return _why_no_gradient(purify, shape)


class TriedDefence:
    """The real `defence`, with its properties on the run's `data`. Each trial runs when its result is first needed.

    An ensemble of a deterministic defence equals that defence, so it is reduced to one member.
    """

    def __init__(self, defence: Defence, data: Dataset) -> None:
        self._data, self.image_shape = data, data.image_shape
        self.random_classifier = is_random_classifier(defence.classify)
        self.random = self.random_classifier or is_random(defence.purify, data.image_shape)
        self.defence = defence if self.random else dataclasses.replace(defence, members=1)

    def has_noise(self, *, sees_purifier: bool) -> bool:
        """Whether the whole defence draws noise, or else its classifier alone."""
        return self.random if sees_purifier else self.random_classifier

    @functools.cached_property
    def is_cheap(self) -> bool:
        """Whether the purifier has no network, and needs far less arithmetic than a small classifier."""
        purify, shape = self.defence.purify, self._data.image_shape
        has_network = all_calls(purify) > 0 and not isinstance(purify, CountedModule)
        return not has_network and operations(purify, shape) <= _CHEAP_OPERATIONS * math.prod(shape)

    @functools.cached_property
    def returns_probabilities(self) -> bool:
        """Whether the classifier's outputs look like probabilities on the first images."""
        first = self._data[:_TRIED_IMAGES]
        return bool(like_probabilities(logits_all(self.defence.classify, first.floats(), first.ids)).all())

    @functools.cached_property
    def with_logits(self) -> Defence:
        """The defence with logits as its outputs, even if the classifier returns probabilities."""
        if self.returns_probabilities:
            return dataclasses.replace(self.defence, classify=LogProbabilities(self.defence.classify))
        return self.defence

    @functools.cached_property
    def distinct_gradients(self) -> list[str]:
        """The gradient modes that work on this defence, except those specific to a chain and those equal to `exact`."""
        purify, classify, shape = self.defence.purify, self.defence.classify, self._data.image_shape
        keys, x = _one_image(shape)
        classifier_has_gradient = not _why_no_gradient(lambda keys, x: classify(x), shape)
        has_stand_ins = classifier_has_gradient and not isinstance(purify, Identity)
        has_exact = classifier_has_gradient and not why_not_differentiable(purify, shape)
        may_differ = not has_exact or hides_gradient(purify, keys, x) or hides_gradient(classify, x)
        exists = {
            "exact": has_exact,
            "straight-through": may_differ and not _why_no_gradient(Defence(purify, classify, unmasked=True), shape),
            "surrogate": has_stand_ins and isinstance(purify, HasSurrogate) and not isinstance(purify, HasOneStep),
            **dict.fromkeys(("bpda", "classifier", "spsa"), has_stand_ins),
        }
        return [name for name in exists if exists[name]]
