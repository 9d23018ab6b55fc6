"""Counting a user's purifier's passes through the score network, in its trace on a stand-in for that network."""

import dataclasses
import logging
import math
from typing import Any

import jax

from jaxpure.channels import taking, usual_channels
from jaxpure.contracts import Shape, check_purifier
from jaxpure.frozen_noise import has_user_code
from jaxpure.protocols import DeclaresCost, Images, Keys, NetworkCalls, Purify, as_pytree, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.user_guide import user_guide_of

_log = logging.getLogger("jaxpure")
_MARK = "jaxpure_stand_in"


@jax.tree_util.Partial
def stand_in_score(x: Images, s: jax.Array) -> Images:
    """That of standard normal data. It is one negation, and so is each derivative pass through it.

    Run folders store a probe of what factories make of it, so its values are part of their format.
    """
    with jax.named_scope(_MARK):
        return jax.lax.neg(x)


def _passes(jaxpr: Any) -> float:
    """Summed over the images of each call; infinite if a loop's length is not known before it runs."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, equation.params.values()
        parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
        inside = [_passes(part) for part in parts if hasattr(part, "eqns")]
        if name == "neg" and _MARK in str(equation.source_info.name_stack):
            total += math.prod(equation.outvars[0].aval.shape[:-3])
        elif any(inside):
            repeats = math.inf if name == "while" else equation.params["length"] if name == "scan" else 1
            total += repeats * max(inside)
    return total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Counted:
    purify: Purify
    calls: NetworkCalls = static()

    def __call__(self, keys: Keys, x: Images) -> Images:
        return self.purify(keys, x)

    @property
    def network_calls(self) -> list[NetworkCalls]:
        return [self.calls]


def counted(name: str, purify: Purify, shape: Shape, on_stand_in: Purify | None = None, score: Any = None) -> Purify:
    """The purifier with its true cost, where that can be told. `shape` is that of one image.

    `on_stand_in` is the same purifier with `stand_in_score` in place of `score`. A chain needs neither, unless its
    guide holds the score.
    """
    guide = user_guide_of(purify)
    # A guide is checked below, on the stand-in. That leaves out the score, which may be the user's too.
    if on_stand_in is None and has_user_code(purify.score if guide else purify):  # type: ignore[attr-defined]
        check_purifier(name, taking(name, as_pytree(purify), "purifier", shape), shape)
    if not guide and (on_stand_in is None or isinstance(purify, DeclaresCost)):
        return purify
    on_stand_in = on_stand_in or dataclasses.replace(purify, score=stand_in_score)  # type: ignore[type-var]
    traced = (*shape[:2], usual_channels(on_stand_in, "purifier", shape[0]))
    check_purifier(name, on_stand_in, traced)
    keys, x = jax.ShapeDtypeStruct((1,), jax.random.key(0).dtype), jax.ShapeDtypeStruct((1, *traced), "float32")
    passes = _passes(jax.make_jaxpr(lambda keys, x: on_stand_in(keys, x))(keys, x))
    if math.isinf(passes):
        _log.warning("%s calls the score in a while loop, so the counts of network evaluations fall short.", name)
        return purify
    if guide and isinstance(purify, DiffusionPurifier):
        guide = dataclasses.replace(guide, passes=int(passes) // len(purify.sampler.steps(purify.horizon)))
        return dataclasses.replace(purify, sampler=dataclasses.replace(purify.sampler, guide=guide))
    calls = NetworkCalls(int(passes), parameters(score), int(passes))
    return _Counted(taking(name, purify, "purifier", shape), calls)
