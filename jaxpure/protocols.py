"""The callables that the package works with, their optional abilities, and how they enter compiled programs.

A plain function is enough everywhere. Code tests for a further ability with `isinstance` and one of these protocols.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import jax
from jaxtyping import Array, Float, Key

from jaxpure.errors import InputError

Images = Float[Array, "batch h w c"]
Keys = Key[Array, " batch"]

Score = Callable[[Images, Float[Array, ""]], Images]
"""`score(x, s)`: the gradient of log p_s at states x on the [-1, 1] scale, for a scalar s in (0, 1]."""

Logits = Callable[[Images], Float[Array, "batch classes"]]
"""`logits(x)` for images in [0, 1]."""

Purify = Callable[[Keys, Images], Images]
"""`purify(keys, x)` from [0, 1] to [0, 1], with one key per image."""

Role = Literal["score", "classifier", "purifier"]

Sides = tuple[int, int]
"""The height and the width of an image."""
Progress = Callable[[int], None]
"""A function that is called with the number of units of work that have just finished."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


@runtime_checkable
class HasImageSize(Protocol):
    """A score or classifier that was trained at one size."""

    image_size: int


def other_size(model: object, sides: tuple[int, ...]) -> int | None:
    """The size that a model was trained at, if neither side of the images has that size, and otherwise None."""
    return model.image_size if isinstance(model, HasImageSize) and model.image_size not in sides else None


@runtime_checkable
class HasChannels(Protocol):
    """A score, classifier or purifier that was trained on grey images (1) or on colour (3), if that is known."""

    @property
    def channels(self) -> int | None:
        """The number of channels. A classifier or purifier that declares 3 also accepts grey images."""


@runtime_checkable
class ChecksShape(Protocol):
    """A purifier or a network whose weights may suit only one shape of image."""

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an `InputError` if the weights do not suit images of this height, width and number of channels."""


@runtime_checkable
class HasVariance(Protocol):
    """A score whose network may have learned each step's variance."""

    def with_variance(self, x: Images, s: Float[Array, ""]) -> tuple[Images, Images | None]:
        """The score, and the variance's code in [-1, 1] or None."""


@runtime_checkable
class HasDiffPureTime(Protocol):
    """A score whose network gets a different time input in DiffPure than in its authors' code."""

    def as_in_diffpure(self, x: Images, s: Float[Array, ""]) -> Images:
        """The score with DiffPure's time input."""


@runtime_checkable
class DeclaresRandomness(Protocol):
    """A purifier that states whether it is random, so that it need not be tested with several keys."""

    @property
    def random(self) -> bool:
        """Whether the output depends on the keys."""


class NetworkCalls(NamedTuple):
    """The calls of one network per purified image. `chain_steps` is 0 unless it is a score network."""

    times: int
    parameters: int
    chain_steps: int = 0
    differentiated: float = 1.0
    """The fraction of the calls that a gradient backpropagates through."""


@runtime_checkable
class DeclaresCost(Protocol):
    """A purifier whose cost is known before it runs."""

    @property
    def network_calls(self) -> Sequence[NetworkCalls]:
        """The calls of each of the purifier's networks."""


@runtime_checkable
class KeepsActivations(Protocol):
    """A purifier that declares its cost, and whose gradient can keep activations in place of recomputing them."""

    @property
    def steps_to_keep(self) -> int:
        """The number of steps per image that a gradient backpropagates through, or 0 if it cannot keep them all."""


@runtime_checkable
class HasSurrogate(Protocol):
    """A purifier that the surrogate gradient applies to."""

    def surrogate(self, factor: int) -> Purify:
        """A purifier that removes the same noise in steps `factor` times as long, or else the authors' surrogate."""


@runtime_checkable
class HasAdjoint(Protocol):
    """A purifier that the adjoint gradient applies to."""

    def adjoint(self) -> Purify:
        """A purifier with the same outputs, whose gradient is that of the adjoint method."""


@runtime_checkable
class HasOneStep(Protocol):
    """A purifier with a cheap approximation, which the staged attack and the auto attack differentiate first."""

    def in_one_step(self) -> Purify:
        """A purifier that adds the same noise, and removes each round's noise in one step."""


@runtime_checkable
class HasSmoothed(HasOneStep, Protocol):
    """A purifier that runs Adam, whose normalised steps mask the exact gradient."""

    def smoothed(self) -> Purify:
        """A purifier with the same outputs, whose gradient takes each step of Adam as one of gradient descent."""


@runtime_checkable
class HasStrided(HasOneStep, Protocol):
    """A diffusion chain, which the strided gradient applies to."""

    def strided(self, long_steps: int) -> Purify:
        """A purifier with the same outputs, whose gradient crosses each round in `long_steps` steps."""


@runtime_checkable
class HasDeviation(Protocol):
    """A purifier that DiffAttack applies to."""

    def with_deviation(self, keys: Keys, x: Images) -> tuple[Images, Float[Array, " batch"]]:
        """The purified images, and the mean squared gap between the chain and the input noised to the same levels."""


@runtime_checkable
class ChecksStride(Protocol):
    """A purifier whose steps may be too long for its sampler."""

    @property
    def stride_warning(self) -> str | None:
        """A warning if the steps are too long, and otherwise None."""


@runtime_checkable
class NamesFailedStep(Protocol):
    """A purifier that can find the step at which its state became NaN or infinite."""

    def check_finite(self, keys: Keys, x: Images) -> None:
        """Raise a `NonFiniteError` that names the step, if there is one."""


@runtime_checkable
class HasGuideCost(Protocol):
    """A guide that calls networks beyond the step's one evaluation of the score."""

    def calls_per_step(self) -> tuple[int, Any]:
        """The guide's extra passes through the score network, and its own network (called once) or None."""


@runtime_checkable
class Carries(Protocol):
    """A guide that passes a pytree of arrays from step to step."""

    def first_carry(self, image: Images) -> Any:
        """The carry before the first step, from the purifier's input as a state in [-1, 1]."""


@runtime_checkable
class RunsInTorch(Protocol):
    """The part of a score, classifier or purifier that stays in PyTorch. It has no forward-mode derivative."""

    @property
    def torch_name(self) -> str:
        """The name of the module in messages."""

    @property
    def torch_parameters(self) -> int:
        """The number of the module's parameters, which are not leaves of the pytree."""


def parts_in_torch(tree: Any) -> list[RunsInTorch]:
    """The parts of a pytree that stay in PyTorch."""

    def runs_in_torch(node: Any) -> bool:
        # Testing a protocol is slow, and a network has thousands of nodes.
        return hasattr(type(node), "torch_name") and isinstance(node, RunsInTorch)

    return list(filter(runs_in_torch, jax.tree.leaves(tree, is_leaf=runs_in_torch)))


def is_torch_module(thing: object) -> bool:
    """Whether the object is a `torch.nn.Module`. This does not import torch."""
    return isinstance(thing, getattr(sys.modules.get("torch.nn"), "Module", ()))


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a pytree dataclass that shapes the compiled program, and is not one of its arguments."""
    return dataclasses.field(default=default, metadata={"static": True})


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """A context, or decorator, under which users' code is traced.

    Without it, a float32 product or convolution that states no precision rounds its operands: to TF32 on NVIDIA's GPUs
    from Ampere on, and to bfloat16 on a TPU.
    """
    with jax.default_matmul_precision("highest"):
        yield


@dataclasses.dataclass(frozen=True)
class _InTrueFloat32:
    __wrapped__: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with true_float32():
            return self.__wrapped__(*arguments, **keywords)


def as_pytree(function: _Function) -> _Function:
    """Make any callable a valid argument of `jax.jit`. A plain function then computes in true float32 in any program.

    A callable pytree passes through, so that its weights are arguments and not compiled-in constants, and it keeps its
    type and abilities. It computes in true float32 in the commands, and in the public functions under `true_float32`.
    """
    if is_torch_module(function):
        raise InputError(
            f"{type(function).__name__} is a PyTorch module. Give it to jaxpure.load_classifier, load_score or "
            "load_purifier first, and use what that returns."
        )
    if jax.tree_util.all_leaves([function]):
        return cast(_Function, jax.tree_util.Partial(_InTrueFloat32(function)))
    return function
