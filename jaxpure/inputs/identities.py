"""The identities of models, purifiers and attacks, which must not change when a run resumes.

A checkpoint is identified by its weights, and a user's code by what it computes.
"""

import enum
import functools
import hashlib
import inspect
import linecache
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.checkpoints.model import Model
from jaxpure.contracts.frozen_noise import has_user_code
from jaxpure.contracts.generators import as_generator, global_generators, live_generators, states_restored
from jaxpure.contracts.outputs import Shape
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import Stream, image_keys, normal
from jaxpure.inputs.probes import as_probe, gradient_probe, probe, probe_images, probes_agree
from jaxpure.inputs.user_functions import Opened
from jaxpure.protocols import Images, Keys, Role, Sides
from jaxpure.pytorch.adapters import ready_for_keys
from jaxpure.threats.norms import NORMS, threat_model

_HIDDEN_UNITS = 16
_BRIGHTNESS = np.array([0, 0.1, 0.3, 0.5], np.float32)
_ATTACK_ROUNDING = 1e-3


class Gradients(enum.Enum):
    """The kinds of gradient of a user's function on which a job's finished work may depend."""

    NONE = enum.auto()
    FINITE = enum.auto()
    """The job stops at a gradient that is not finite, and can resume once the user has fixed the function."""
    ANY = enum.auto()


def identity_of(model: Opened, role: Role, sides: Sides, gradients: Gradients) -> dict[str, Any]:
    """Return the model's own identity. For a user's code, add its probes on images of that size."""
    if isinstance(model, Model):
        return model.identity()
    function = ready_for_keys(model.build(role)) if role == "classifier" else model.build(role)
    identity = model.identity() | {"probe": probe(function, role, sides)}
    if gradients is not Gradients.NONE and has_user_code(function, in_modules=True):
        found = gradient_probe(function, role, sides)
        if gradients is Gradients.ANY or (found["outputs"] and found["finite"]):
            identity["gradient probe"] = found
    return identity


def _stand_in_purifier(keys: Keys, x: Images) -> Images:
    return x + 0.01 * normal(keys, Stream.FORWARD, 0, x)


def _stand_in_logits(queries: list[Any], weights: tuple[jax.Array, ...], x: Images) -> jax.Array:
    """A network with one hidden layer. One class gains from brightness, so only the darker images can be broken."""
    hidden, output, of_brightness = weights
    mean = x.mean((1, 2, 3))[:, None]
    logits = jnp.tanh((x.reshape(len(x), -1) - mean) @ hidden) @ output + (mean - 0.2) * of_brightness
    jax.debug.callback(queries.append, logits[:, :2])
    return logits


def _attack_probes(attack: UserAttack, shape: Shape, classes: int, norm: str) -> list[dict[str, Any]]:
    """Two probes of an attack on a stand-in defence: the logits of all its queries, and what its result changes."""
    random, threat, values = np.random.RandomState(0), threat_model(norm, NORMS[norm].budget), int(np.prod(shape))
    step_length = threat.pixel_change(values) * values**0.5
    weights = (
        random.normal(0, 1 / (step_length * values**0.5), (values, _HIDDEN_UNITS)),
        random.normal(0, _HIDDEN_UNITS**-0.5, (_HIDDEN_UNITS, classes)),
        8 * (np.arange(classes) == (attack.keywords.get("target") == 0)),
    )
    queries: list[Any] = []
    logits = jax.tree_util.Partial(lambda *given: _stand_in_logits(queries, *given), tuple(map(jnp.float32, weights)))
    x = probe_images(*shape) / 2 + _BRIGHTNESS[:, None, None, None]
    clean = logits(x)
    data = Dataset.from_arrays("The stand-in", x, np.asarray(clean.argmax(1)))

    def run() -> dict[str, Any]:
        for name, generator in global_generators():
            as_generator(name, generator).seed(0)  # type: ignore[union-attr]
        jax.effects_barrier()
        queries.clear()
        view = Defence(jax.tree_util.Partial(_stand_in_purifier), logits)
        change = (
            logits(threat.image(jnp.asarray(x), jnp.asarray(attack(view, image_keys(0, data.ids), data, threat))))
            - clean
        )
        jax.effects_barrier()
        return as_probe([np.sort(np.concatenate(queries), None), change], tolerance=_ATTACK_ROUNDING)

    with states_restored(live_generators()), jax.default_matmul_precision("highest"):
        return [run(), run()]


def _code_and_values(function: Any) -> tuple[types.CodeType, list[Any]]:
    """The code behind a callable, and the values that `functools.partial`, an object or a closure binds it to."""
    function = inspect.unwrap(function)
    if inspect.isfunction(function):
        return function.__code__, [*function.__code__.co_consts, *inspect.getclosurevars(function).nonlocals.values()]
    if isinstance(function, functools.partial):
        inner, bound = function.func, [*function.args, *function.keywords.values()]
    else:
        method = function if inspect.ismethod(function) else function.__call__
        inner, bound = method.__func__, list(getattr(method.__self__, "__dict__", {}).values())
    code, values = _code_and_values(inner)
    return code, [*values, *bound]


def attack_identity(attack: UserAttack, shape: Shape, classes: int, norm: str) -> dict[str, Any]:
    """Identify an attack by a probe on a toy defence.

    An attack that fails on the toy defence, or whose result is not repeatable, is identified by the hash of its source
    file instead.
    """
    code, before = _code_and_values(attack.function)
    try:
        first, second = _attack_probes(attack, shape, classes, norm)
        if probes_agree(first, second):
            return {"probe": first}
    except Exception:  # If the real defence meets the same failure, the run reports it there.
        pass
    pairs = zip(before, _code_and_values(attack.function)[1], strict=False)
    constants = [value for value, later in pairs if isinstance(value, int | float | str) and value is later]
    linecache.checkcache(code.co_filename)
    source = linecache.getlines(code.co_filename) or code.co_code  # Code that was typed at a prompt has no file.
    return {"source sha256": hashlib.sha256(repr((source, constants)).encode()).hexdigest()}
