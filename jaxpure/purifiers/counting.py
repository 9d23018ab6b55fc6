"""Counting a user's purifier's passes through the score network, by tracing it with a placeholder score."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxpure.contracts.channels import usual_channels
from jaxpure.contracts.frozen_noise import has_user_code
from jaxpure.contracts.outputs import Shape, check_function
from jaxpure.protocols import DeclaresCost, Images, Keys, NetworkCalls, Purify, parts_in_torch, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.user_guide import user_guide_of

_log = logging.getLogger("jaxpure")
_MARK = "jaxpure_stand_in"


@jax.tree_util.Partial
def stand_in_score(x: Images, s: jax.Array) -> Images:
    """The score of standard normal data. It is one negation, and so is each derivative pass through it.

    Run folders store the outputs of purifiers that factories build from it, so its values are part of their format.
    """
    with jax.named_scope(_MARK):
        return jax.lax.neg(x)


def _total_cost(jaxpr: Any, cost_of: Callable[[Any], float]) -> float:
    """Sum a cost over the equations that run. It is infinite if a loop's length is not known before it runs."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, equation.params.values()
        parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
        inside = [_total_cost(part, cost_of) for part in parts if hasattr(part, "eqns")]
        if not inside:
            total += cost_of(equation)
        elif any(inside):
            repeats = math.inf if name == "while" else equation.params["length"] if name == "scan" else 1
            total += repeats * max(inside)
    return total


def _traced(purify: Purify, shape: Shape) -> Any:
    """The purifier's program on one image."""
    keys, x = jax.ShapeDtypeStruct((1,), jax.random.key(0).dtype), jax.ShapeDtypeStruct((1, *shape), "float32")
    return jax.make_jaxpr(lambda keys, x: purify(keys, x))(keys, x)


def _score_passes(equation: Any) -> float:
    """The number of images on which an equation calls the placeholder score."""
    is_call = equation.primitive.name == "neg" and _MARK in str(equation.source_info.name_stack)
    return math.prod(equation.outvars[0].aval.shape[:-3]) if is_call else 0


def _operations(equation: Any) -> float:
    name, operands = equation.primitive.name, [each.aval for each in equation.invars]
    outputs = sum(math.prod(getattr(each.aval, "shape", ())) for each in equation.outvars)
    if name == "dot_general":
        return outputs * math.prod(operands[0].shape[axis] for axis in equation.params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return outputs * operands[1].size / operands[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return math.inf if name in ("ffi_call", "pure_callback", "io_callback", "pallas_call") else outputs


def operations(purify: Purify, shape: Shape) -> float:
    """The number of arithmetic operations that purify one image, or infinity if a kernel or callback hides them."""
    return _total_cost(_traced(purify, shape), _operations)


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CountedModule(_Counted):
    """A PyTorch purifier with a count of the passes through its network, which may be as small as one filter."""

    @classmethod
    def of(cls, purify: Purify, passes: int) -> "CountedModule":
        """Count the passes as those of a score network, which a module's U-Net usually is."""
        return cls(purify, NetworkCalls(passes, parameters(purify), passes))

    @property
    def always_keeps(self) -> bool:
        """Whether a gradient keeps all activations, as that of a translated module does."""
        return not parts_in_torch(self.purify)


def with_counted_calls(name: str, purify: Purify, shape: Shape, on_stand_in: Purify | None, score: Any) -> Purify:
    """Check the user's code in a purifier, and return the purifier with its true cost where that can be counted.

    `on_stand_in` is the same purifier with `stand_in_score` in place of `score`, if a factory can make that.
    """
    guide = user_guide_of(purify)
    # A guide is checked below, with the placeholder score. The real score may be the user's too, and is not checked.
    if on_stand_in is None and has_user_code(purify.score if guide else purify):  # type: ignore[attr-defined]
        check_function(name, purify, "purifier", shape)
    if on_stand_in is None and not guide:
        return purify
    on_stand_in = on_stand_in or dataclasses.replace(purify, score=stand_in_score)  # type: ignore[type-var]
    traced = (*shape[:2], usual_channels(on_stand_in, "purifier", shape[:2]))
    check_function(name, on_stand_in, "purifier", traced)
    if not guide and isinstance(purify, DeclaresCost):
        return purify
    passes = _total_cost(_traced(on_stand_in, traced), _score_passes)
    if math.isinf(passes):
        _log.warning(
            "%s calls the score model inside a while loop. Those calls cannot be counted, so the reported numbers of "
            "network evaluations are too low.",
            name,
        )
        return purify
    if guide and isinstance(purify, DiffusionPurifier):
        guide = dataclasses.replace(guide, passes=int(passes) // len(purify.sampler.steps(purify.horizon)))
        return dataclasses.replace(purify, sampler=dataclasses.replace(purify.sampler, guide=guide))
    return _Counted(purify, NetworkCalls(int(passes), parameters(score), int(passes)))
