"""A module that stays in PyTorch, which compiled programs run on the host through a callback."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, Float
from torch import Tensor, nn

from jaxpure.contracts.generators import Generator
from jaxpure.errors import RunError, cause_of
from jaxpure.protocols import Images, Keys, Role, static
from jaxpure.pytorch.generators import seed_all, seeded
from jaxpure.pytorch.gradients import no_gradient, pull_back
from jaxpure.pytorch.guards import Guard, guarded, without_derivative
from jaxpure.pytorch.precision import without_tf32
from jaxpure.pytorch.straight_through import StraightThrough
from jaxpure.pytorch.trial import Shape, Trial, examples, on_new_thread, output_error, output_tolerance, try_module

_log = logging.getLogger("jaxpure")
_SAME_GRADIENT = 1e-4
"""Two gradients that differ by less than this, in relative L2, differ by rounding alone."""


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pass:
    """The module's forward pass, or the backward pass `of` another pass. Every tensor's first axis is the batch."""

    trial: Trial
    of: "_Pass | None" = None
    inputs_before: int = 0
    """The number of inputs of the pass `of`. The backward pass takes those inputs, and then the output cotangents."""
    straight_through: bool = False
    """Whether a forward pass builds its graph so that the gradient passes rounding, `detach` and `no_grad`."""

    @property
    def generators(self) -> list[Generator]:
        """The generators to seed. A purifier may be random for only some images, so it is always seeded."""
        return self.trial.generators if self.trial.draws_from or self.trial.caller.role == "purifier" else []

    def in_torch(self, times: Sequence[Tensor], seed: int, *inputs: Tensor) -> list[Tensor]:
        if self.of is None:
            seed_all(self.generators, seed)
            with StraightThrough() if self.straight_through else contextlib.nullcontext():
                output = self.trial.caller(inputs[0].movedim(-1, 1).contiguous(), *times)
            return [output.movedim(1, -1) if output.ndim == 4 else output]
        before, cotangents = inputs[: self.inputs_before], inputs[self.inputs_before :]
        gradients = pull_back(functools.partial(self.of.in_torch, times, seed), before, cotangents)
        return [torch.zeros_like(x) if found is None else found for x, found in zip(before, gradients, strict=True)]

    def run(self, times: Sequence[Tensor], seed: int, inputs: Sequence[Tensor]) -> tuple[list[np.ndarray], bool]:
        """Run the pass. Return its outputs, and whether it sampled any noise."""
        caller = self.trial.caller
        try:
            with seeded(self.generators, seed) as drawn_from, torch.inference_mode(False), without_tf32():
                with torch.set_grad_enabled(caller.form.needs_autograd):
                    outputs = self.in_torch(times, seed, *inputs)
                return [output.detach().cpu().numpy().copy() for output in outputs], bool(drawn_from())
        except torch.OutOfMemoryError as error:  # XLA's error code makes the job continue at half the batch size.
            raise MemoryError(f"RESOURCE_EXHAUSTED: {caller.name} ran out of memory. {cause_of(error)}") from None
        except Exception as error:  # The user's code may raise anything.
            raise RunError(f"{caller.name} failed in PyTorch. {cause_of(error)}") from None

    def _with_straight_through(self) -> "_Pass":
        if self.of is None:
            return dataclasses.replace(self, straight_through=True)
        return dataclasses.replace(self, of=self.of._with_straight_through())

    def on_host(self, straight_through: Any, *arguments: Any) -> list[np.ndarray]:
        """Run the pass as the callback. The further arguments are the times, the seeds and the inputs."""
        if straight_through and self.of is not None:
            try:
                return self._with_straight_through()._on_batch(*arguments)
            except RunError as error:  # These images reached a branch of the module that the test images did not.
                _warn_once(
                    "The straight-through gradient failed on a batch of images, so that batch uses the exact "
                    f"gradient instead. {error}"
                )
        return self._on_batch(*arguments)

    def _on_batch(self, times: Sequence[Any], seeds: Any, inputs: Sequence[Any]) -> list[np.ndarray]:
        times, inputs = ([torch.from_numpy(np.array(each)) for each in arrays] for arrays in (times, inputs))
        if self.trial.batches == "agree" and not self.trial.draws_from:
            outputs, drew = self.run(times, 0, inputs)
            if not drew:
                return outputs
        seeds = [high << 32 | low for high, low in np.asarray(seeds).tolist()]
        alone = [self.run(times, seed, [x[row : row + 1] for x in inputs])[0] for row, seed in enumerate(seeds)]
        return [np.concatenate(column) for column in zip(*alone, strict=True)]

    def results(self, inputs: Sequence[Array]) -> list[jax.ShapeDtypeStruct]:
        own = self.trial.output_shape
        first = (len(inputs[0]), *own[1:], own[0])
        shapes = [first] if self.of is None else [x.shape for x in inputs[: self.inputs_before]]
        return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(
    work: _Pass, straight_through: Array, times: tuple[Array, ...], seeds: Array, inputs: list[Array]
) -> list[Array]:
    arguments = (straight_through, times, seeds, inputs)
    return jax.pure_callback(work.on_host, work.results(inputs), *arguments, vmap_method="sequential")


def _forward(work: _Pass, *arguments: Any) -> tuple[list[Array], Any]:
    return _call(work, *arguments), arguments


def _backward(work: _Pass, arguments: Any, cotangents: list[Array]) -> tuple[None, None, None, list[Array]]:
    """The backward pass is a callback of the same kind, so it can be differentiated too."""
    *fixed, inputs = arguments
    return None, None, None, _call(_Pass(work.trial, work, len(inputs)), *fixed, [*inputs, *cotangents])


_call.defvjp(_forward, _backward)


class _StraightThroughTrial(NamedTuple):
    """Why a module lacks a straight-through gradient (or None), and whether that gradient differs from the exact."""

    refusal: str | None
    hides_gradient: bool


def _output_and_gradient(work: _Pass, seed: int, x: Tensor, *times: Tensor) -> tuple[Tensor, Tensor | None]:
    """The output for one NCHW image, and the input gradient for a random cotangent."""
    (result,) = work.results([x])
    cotangent = torch.from_numpy(np.random.default_rng(seed).standard_normal(result.shape, np.float32))
    outputs: list[Tensor] = []

    def forward(x: Tensor) -> list[Tensor]:
        outputs[:] = work.in_torch(times, seed, x)
        return outputs

    with seeded(work.generators, seed), without_tf32():
        (gradient,) = pull_back(forward, [x.movedim(1, -1)], [cotangent])
    return outputs[0].detach().cpu(), gradient


def _is_exact(gradient: Tensor, work: _Pass, seed: int, inputs: Sequence[Tensor]) -> bool:
    try:
        _, exact = _output_and_gradient(work, seed, *inputs)
    except RuntimeError:  # Autograd has no derivative for `//`, for example.
        return False
    return exact is not None and bool((gradient - exact).norm() <= _SAME_GRADIENT * exact.norm())


def _try_straight_through(work: _Pass, shape: Shape) -> _StraightThroughTrial:
    caller = work.trial.caller
    refusal = f"{caller.name} does not have a straight-through gradient in PyTorch"
    passing = dataclasses.replace(work, straight_through=True)
    is_connected = differs = False
    for seed, inputs in enumerate(examples(caller.role, shape)):
        try:
            output, gradient = _output_and_gradient(passing, seed, *inputs)
            (plain_output,), _ = work.run(inputs[1:], seed, [inputs[0].movedim(1, -1)])
        except Exception as error:  # The user's code may raise anything.
            cause = f"it fails when jaxpure passes the gradient through detach and no_grad. {cause_of(error)}"
            return _StraightThroughTrial(f"{refusal}: {cause}", True)
        if not output_error(output, plain_output) <= output_tolerance(caller):
            cause = (
                "its output changes when jaxpure passes the gradient through detach and no_grad, because the module "
                "computes gradients itself."
            )
            return _StraightThroughTrial(f"{refusal}: {cause}", True)
        if gradient is not None:
            is_connected = True
            differs = differs or not _is_exact(gradient, work, seed, inputs)
    cause = "its output is computed through integer tensors, or outside PyTorch."
    return _StraightThroughTrial(None if is_connected else f"{refusal}: {cause}", differs)


def device_beside_jax(name: str) -> torch.device:
    """The device for a module that jaxpure has loaded itself: JAX's GPU if PyTorch can use it, and else the CPU."""
    if jax.default_backend() == "gpu":
        if torch.cuda.is_available():
            return torch.device("cuda", jax.local_devices()[0].local_hardware_id)
        _log.warning(
            "The installed PyTorch cannot use the GPU, so %s runs on the CPU, which is many times slower.", name
        )
    return torch.device("cpu")


class Host:
    """Holds a module in one role, and caches the result of its trial at each image size."""

    def __init__(self, name: str, module: nn.Module, role: Role) -> None:
        self.name, self.module, self._role = name, module, role
        self.forward_pass = functools.cache(lambda shape: on_new_thread(lambda: self._forward_pass(shape)))
        self.guard = functools.cache(self._guard)

    def _forward_pass(self, shape: Shape) -> _Pass:
        with without_tf32():
            trial = try_module(self.name, self.module, self._role, shape)
        if trial.batches == "differ":
            _log.warning(
                "The output of %s for one image depends on the other images in its batch, so jaxpure runs it on one "
                "image at a time.",
                self.name,
            )
        return _Pass(trial)

    def _guard(self, shape: Shape) -> Guard:
        work = self.forward_pass(shape)
        exact = functools.cache(lambda: on_new_thread(lambda: self._why_no_gradient(work, shape)))
        passing = functools.cache(lambda: on_new_thread(lambda: _try_straight_through(work, shape)))
        return Guard(exact, lambda: passing().refusal, lambda: passing().hides_gradient)

    def _why_no_gradient(self, work: _Pass, shape: Shape) -> str | None:
        try:
            _, gradient = _output_and_gradient(work, 0, *examples(self._role, shape)[0])
        except Exception as error:  # The user's code may raise anything.
            return f"{self.name} fails in PyTorch's own backward pass. {cause_of(error)}"
        return no_gradient(self.name) if gradient is None else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchCallback:
    """Runs the module on a batch of NHWC images. A backward pass repeats the forward pass with the same seeds."""

    host: Host = static()

    @property
    def torch_name(self) -> str:
        """The module's name in messages."""
        return self.host.name

    @property
    def torch_parameters(self) -> int:
        """The number of the module's parameters."""
        return sum(parameter.numel() for parameter in self.host.module.parameters())

    def trial(self, shape: Shape) -> Trial:
        """How the module behaves on images of that shape."""
        return self.host.forward_pass(shape).trial

    @jax.jit
    def __call__(self, keys: Keys | None, x: Images, *times: Float[Array, ""]) -> Array:
        work, name = self.host.forward_pass(x.shape[1:]), self.host.name
        seeds = jnp.zeros((len(x), 2), jnp.uint32)
        if keys is not None:
            seeds = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys)
        x, straight_through = guarded(x, self.host.guard(x.shape[1:]))
        times = tuple(
            without_derivative(
                s,
                f"{name} runs in PyTorch through a callback, so it cannot be differentiated with respect to the "
                "diffusion time s",
            )
            for s in times
        )
        return _call(work, straight_through, times, seeds, [x])[0]
