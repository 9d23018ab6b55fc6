"""A module translated to JAX: its weights as leaves, and for each image size a program that was checked against it."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import torch
from flax import nnx
from jaxtyping import Array, Float
from torch import Tensor, nn

from jaxpure.errors import InputError, cause_of
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.models.tuning import tuned
from jaxpure.protocols import Images, Keys, Role, static
from jaxpure.pytorch.comparison import GRADIENT_TOLERANCE, NOISE, Agreement, TooLong, compare, record, record_ties
from jaxpure.pytorch.exporting import export
from jaxpure.pytorch.fingerprint import fingerprint
from jaxpure.pytorch.generators import seeded
from jaxpure.pytorch.gradients import no_gradient
from jaxpure.pytorch.guards import Guard, guarded
from jaxpure.pytorch.modules import float_tensors, private_copy
from jaxpure.pytorch.operators.table import OPERATORS
from jaxpure.pytorch.program import Program, Untranslatable
from jaxpure.pytorch.translation_cache import Entry
from jaxpure.pytorch.trial import OUTPUT_TOLERANCE, Shape, Trial, examples, on_new_thread, try_module
from jaxpure.pytorch.values import Weights

_FLIPPED_RELUS = 0.1
"""In a network as deep as ResNet-152, rounding flips enough ReLUs to move a gradient by 2%. Float64 then decides."""
_OUTPUT_AT_TIES = (
    " A likely cause is that the module rounds or thresholds a sum, as after a blur, which depends on the sum's last "
    "bit, or that it sorts values with ties."
)
_GRADIENT_AT_TIES = (
    "A likely cause is that PyTorch breaks ties differently, as topk and sort do, or uses a different derivative at "
    "a bound."
)
_OWN_BACKWARD = (
    "A likely cause is a hook or a custom backward pass in a torch.autograd.Function, because neither is exported."
)


class Translation(NamedTuple):
    """A program for one image, and how it compares with the module."""

    program: Program
    agreement: Agreement


def _reasons_in(trial: Trial) -> list[str]:
    reasons = []
    if others := sorted(trial.draws_from - {"torch"}):
        reasons.append(f"draws random numbers from {', '.join(others)}, and exporting would freeze them as constants.")
    if trial.batches == "differ":
        reasons.append("has an output for one image that depends on the other images in its batch.")
    return reasons


def _translation(trial: Trial, shape: Shape, tensors: Mapping[str, Tensor], weights: Weights) -> Translation:
    """Export the module and compare it. It continues after a failure where it can, to report all reasons at once."""
    reasons, precision = _reasons_in(trial), str(trial.caller.dtype).removeprefix("torch.")
    try:
        recorded = record(trial, shape)
    except Untranslatable as error:
        reasons += error.args
        if isinstance(error, TooLong):
            raise Untranslatable(*reasons) from error
    try:
        x, *times = inputs = examples(trial.caller.role, shape)[0]
        with seeded(trial.generators, 0):
            program, of_the_export = export(trial.caller, inputs, tensors)
        reasons += of_the_export
        if not reasons and all(call.operator in OPERATORS for call in program.calls):
            return Translation(program, compare(program, weights, precision, recorded + record_ties(trial, shape)))
        run = functools.partial(program, weights.values(precision), lambda _, sample: sample(jax.random.key(0)))
        jax.eval_shape(run, x.movedim(1, -1).numpy(), *(s.numpy() for s in times))
    except Untranslatable as error:
        raise Untranslatable(*reasons, *error.args) from error.__cause__
    raise Untranslatable(*reasons)


def _agreement_in_float64(trial: Trial, shape: Shape) -> Agreement | None:
    """The translation's agreement in float64 on the CPU, or None if the module or JAX cannot run in float64."""
    caller = trial.caller
    try:
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            wide = try_module(caller.name, private_copy(caller.module, torch.float64), caller.role, shape)
            tensors = float_tensors(wide.caller.module)
            return _translation(wide, shape, tensors, Weights(tensors)).agreement
    except (InputError, Untranslatable, RuntimeError):
        return None


def _fresh_translation(trial: Trial, shape: Shape, tensors: Mapping[str, Tensor], weights: Weights) -> Translation:
    program, agreement = _translation(trial, shape, tensors, weights)
    if agreement.gradient is not None and GRADIENT_TOLERANCE < agreement.gradient < _FLIPPED_RELUS:
        wide = _agreement_in_float64(trial, shape) or agreement
        agreement = agreement._replace(gradient=wide.gradient, gradient_on=wide.gradient_on)
    return Translation(program, agreement)


def _mismatch(agreement: Agreement) -> str | None:
    """Why a translation is refused, as the rest of a sentence that starts with the module's name, or None."""
    output, gradient, output_on, gradient_on = agreement
    if not output <= OUTPUT_TOLERANCE:
        return (
            f"and its JAX translation differ in their outputs, by {output:.1e} on {output_on}. The tolerance is "
            f"{OUTPUT_TOLERANCE:.0e}.{'' if output_on == NOISE else _OUTPUT_AT_TIES}"
        )
    if gradient is not None and not gradient <= GRADIENT_TOLERANCE:
        return (
            f"and its JAX translation differ in their gradients, by {gradient:.1e} in relative L2 on {gradient_on}. "
            f"The tolerance is {GRADIENT_TOLERANCE:.0e}. "
            f"{_OWN_BACKWARD if gradient_on == NOISE else _GRADIENT_AT_TIES}"
        )
    return None


class Translator:
    """Translates a module in one role, once for each image size. It compares in float32, on this device's kernels."""

    def __init__(self, name: str, module: nn.Module, role: Role) -> None:
        self.name, self._module, self._role = name, module, role
        self._tensors = float_tensors(module)
        self._translations: dict[Shape, Translation] = {}
        self._trials: dict[Shape, Trial] = {}
        self._weights = functools.cache(functools.partial(tuned, Weights(self._tensors), "float32"))

    def translated(self, precision: str, kernels: Collection[str] | None) -> "Translated":
        """The translated module as a pytree. Its weights stay float32, and are rounded to `precision` when used."""
        kernels = chosen_kernels(precision) if kernels is None else tuple(kernels)
        # Each result has its own layers, so that an in-place edit affects neither other results nor the comparison.
        return Translated(nnx.clone(self._weights(kernels)), self, precision)

    def _translate(self, shape: Shape, reuse: bool) -> Translation:
        try:
            trial = self._trials[shape] = try_module(self.name, self._module, self._role, shape)
        except InputError as error:
            if error.__cause__ and re.search("cuda|nvidia", str(error.__cause__), re.IGNORECASE):
                raise Untranslatable(
                    f"fails on the CPU, where it must run to be exported. {cause_of(error.__cause__)}"
                ) from error
            raise
        kernels = chosen_kernels("float32")
        weights = self._weights(kernels)
        found = fingerprint(trial, shape, self._tensors) if reuse else None
        entry = Entry(found, weights, kernels) if found else None
        if entry and (kept := entry.read()):
            return Translation(*kept)
        translation = _fresh_translation(trial, shape, self._tensors, weights)
        if entry and not _mismatch(translation.agreement):
            entry.write(*translation)
        return translation

    def _refusal(self, *reasons: str) -> InputError:
        listed = "".join(f"\n- It {reason}" for reason in reasons)
        why = reasons[0] if len(reasons) == 1 else f"cannot be translated to JAX, for {len(reasons)} reasons.{listed}"
        return InputError(
            f"{self.name} {why}\nGive --in-torch (or in_torch=True) to run the module in PyTorch through a callback, "
            "instead of translating it to JAX."
        )

    def unchecked(self, shape: Shape, *, reuse: bool = False) -> Translation:
        """The translation for images of that shape, however well it agrees. With `reuse`, the cache may supply it."""
        if shape not in self._translations:
            try:
                self._translations[shape] = on_new_thread(lambda: self._translate(shape, reuse))
            except Untranslatable as error:
                raise self._refusal(*error.args) from error.__cause__
        return self._translations[shape]

    def checked(self, shape: Shape) -> Translation:
        """The translation for images of that shape. It is refused if it does not agree with the module."""
        translation = self.unchecked(shape, reuse=True)
        if reason := _mismatch(translation.agreement):
            raise self._refusal(reason)
        return translation

    def trial(self, shape: Shape) -> Trial:
        """How the module behaves on images of that shape. It raises an `InputError` if the translation fails."""
        self.checked(shape)
        return self._trials[shape]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Translated:
    """The module on a batch of NHWC images, as its program for one image under `vmap`."""

    weights: Weights
    translator: Translator = static()
    precision: str = static()

    def trial(self, shape: Shape) -> Trial:
        """How the module behaves on images of that shape."""
        return self.translator.trial(shape)

    @jax.jit
    def __call__(self, keys: Keys | None, x: Images, *times: Float[Array, ""]) -> Array:
        program, agreement = self.translator.checked(x.shape[1:])
        if agreement.gradient is None:
            x, _ = guarded(x, Guard(lambda: no_gradient(self.translator.name), lambda: None, lambda: True))
        weights = self.weights.values(self.precision)

        def run_one_image(key: Any, image: Array) -> Array:
            def draw(index: int, sample: Any) -> Array:
                return sample(jax.random.fold_in(key, index))

            return program(weights, draw, image[None], *times)[0]

        return jax.vmap(run_one_image)(keys, x)
