"""A module translated to JAX: its weights as leaves, and for each image size a program that was checked against it."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from torch import Tensor, nn

from jaxpure.errors import InputError, cause_of
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.models.layers import Conv, Linear
from jaxpure.models.tuning import tuned
from jaxpure.protocols import Images, Keys, Role, static
from jaxpure.pytorch.comparison import GRADIENT_TOLERANCE, Agreement, compare, record
from jaxpure.pytorch.exporting import export
from jaxpure.pytorch.gradients import no_gradient, without_derivative
from jaxpure.pytorch.modules import named_tensors
from jaxpure.pytorch.program import Draw, Program, Untranslatable
from jaxpure.pytorch.trial import OUTPUT_TOLERANCE, Shape, apart, examples, try_module
from jaxpure.pytorch.values import Stored, Value, Weight, channels_last, kernel_axes, plain, shape_of


def _kept(tensor: Tensor) -> Linear | nnx.Variable:
    array = tensor.detach().numpy()
    if not isinstance(tensor, nn.Parameter):
        return nnx.Variable(jnp.array(array))
    if array.ndim < 2:
        return nnx.Param(jnp.array(array))
    cout, cin, *sides = array.shape
    # A depthwise kernel has one input channel, and would gain nothing from being packed.
    is_square = len(sides) == 2 and sides[0] == sides[1] and cin > 1
    layer = Conv(cin, cout, None, size=sides[0], bias=False) if is_square else Linear((*sides, cin, cout), None, False)
    layer.kernel.set_value(jnp.array(array.transpose(kernel_axes(array.ndim))))
    return layer


class Weights(nnx.Module):
    """A module's float tensors, by their names there. Matrices and kernels are in layers of ours."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = nnx.data({name: _kept(tensor) for name, tensor in tensors.items()})

    def values(self, precision: str) -> dict[str, Value]:
        """As a program reads them."""
        return {
            name: Weight(kept, precision) if isinstance(kept, Linear) else kept.get_value()
            for name, kept in self.tensors.items()
        }


def _run(program: Program, weights: Mapping[str, Value], draw: Draw, x: Images, *times: Array) -> Array:
    output = program(weights, [Stored(x), *times], draw)
    return channels_last(output) if len(shape_of(output)) == 4 else plain(output)


class Translation(NamedTuple):
    """A program for one image, and how it compares with the module."""

    program: Program
    agreement: Agreement


class Translator:
    """Translates a module in one role, once for each image size. It compares in float32, on this device's kernels."""

    def __init__(self, name: str, module: nn.Module, role: Role) -> None:
        self.name, self._module, self._role = name, module, role
        self._tensors = {key: tensor for key, tensor in named_tensors(module).items() if tensor.is_floating_point()}
        self._translations: dict[Shape, Translation] = {}
        plain_weights = Weights(self._tensors)
        self._weights = functools.cache(lambda kernels: tuned(plain_weights, "float32", kernels))

    def translated(self, precision: str, kernels: Collection[str] | None) -> "Translated":
        """The pytree. Its weights stay float32, and are rounded to the `precision` as they are used."""
        return Translated(
            self._weights(chosen_kernels(precision) if kernels is None else tuple(kernels)), self, precision
        )

    def _translate(self, shape: Shape) -> Translation:
        trial = try_module(self.name, self._module, self._role, shape)
        if others := sorted(trial.draws_from - {"torch"}):
            raise Untranslatable(f"draws from {', '.join(others)}, and exporting would fix those draws for good.")
        if trial.batches == "differ":
            raise Untranslatable("gives an image an output that depends on the other images in its batch.")
        try:
            recorded = record(trial, shape)
        except RuntimeError as error:
            raise Untranslatable(f"fails in PyTorch's own backward pass. {cause_of(error)}") from error
        program = export(trial.caller, examples(self._role, shape)[0], self._tensors)
        if any(len(example.draws) != program.draws for example in recorded):
            raise Untranslatable("makes other draws when it is exported than when it runs.")

        def with_draws(weights: Weights, draws: list[Array], *inputs: Array) -> Array:
            return _run(program, weights.values("float32"), lambda index, _: draws[index], *inputs)

        return Translation(program, compare(with_draws, self._weights(chosen_kernels("float32")), recorded))

    def _refusal(self, reason: object) -> InputError:
        return InputError(
            f"{self.name} {reason}\nWith --in-torch, or in_torch=True, it stays in PyTorch and is called back."
        )

    def unchecked(self, shape: Shape) -> Translation:
        """For images of that shape, however well it agrees."""
        if shape not in self._translations:
            try:
                self._translations[shape] = apart(lambda: self._translate(shape))
            except Untranslatable as reason:
                raise self._refusal(reason) from reason.__cause__
        return self._translations[shape]

    def checked(self, shape: Shape) -> Translation:
        """The same, or a refusal if it does not agree with the module."""
        translation = self.unchecked(shape)
        output, gradient = translation.agreement.output, translation.agreement.gradient or 0
        if not output <= OUTPUT_TOLERANCE:
            raise self._refusal(
                f"and its translation differ in their outputs, by {output:.1e}; the bound is {OUTPUT_TOLERANCE:.0e}."
            )
        if not gradient <= GRADIENT_TOLERANCE:
            raise self._refusal(
                f"and its translation differ in their gradients, by {gradient:.1e} in relative L2; the bound is "
                f"{GRADIENT_TOLERANCE:.0e}. A torch.autograd.Function's own backward pass, or a hook, is not exported."
            )
        return translation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Translated:
    """The module on a batch of NHWC images, as its program for one image under `vmap`."""

    weights: Weights
    translator: Translator = static()
    precision: str = static()

    @jax.jit
    def __call__(self, keys: Keys | None, x: Images, *times: Float[Array, ""]) -> Array:
        program, agreement = self.translator.checked(x.shape[1:])
        if agreement.gradient is None:
            x = without_derivative(x, lambda: no_gradient(self.translator.name))
        weights = self.weights.values(self.precision)

        def one(key: Any, image: Array) -> Array:
            def draw(index: int, sample: Any) -> Array:
                return sample(jax.random.fold_in(key, index))

            return _run(program, weights, draw, image[None], *times)[0]

        return jax.vmap(one)(keys, x)
