"""Calling a user's module, and finding out on a few images of one size how it must be called and how it behaves."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from jaxpure.contracts.generators import Generator
from jaxpure.contracts.outputs import described
from jaxpure.errors import InputError, cause_of
from jaxpure.protocols import Role
from jaxpure.pytorch.generators import generators_of, seeded
from jaxpure.pytorch.network_passes import counting_passes

OUTPUT_TOLERANCE = 1e-4
CALLS = {"score": "module(x, s)", "classifier": "module(x)", "purifier": "module(x)"}
_BRIGHTNESS, _CONTRAST, _TIMES = (0.5, 0.25, 0.8), (1.0, 0.4, 0.3), (0.1, 0.02, 0.6)

Shape = tuple[int, ...]
"""The shape of one image: (height, width, channels)."""
_Result = TypeVar("_Result")


class Form(NamedTuple):
    """The form in which a module must be called. The defaults suit most modules."""

    time_per_image: bool = False
    """Whether s has one entry for each image, instead of being a scalar."""
    fewest_images: int = 1
    """The smallest batch that works. A module that squeezes its batch axis away gets a single image twice."""
    needs_autograd: bool = False
    """Whether the module computes gradients itself without enabling autograd."""


class Caller(nn.Module):
    """The module as a function of NCHW float32 images and, for a score, of a scalar s. Both may be on any device."""

    def __init__(self, name: str, module: nn.Module, role: Role, form: Form) -> None:
        super().__init__()
        self.name, self.module, self.role, self.form = name, module, role, form
        floats = (tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point())
        first = next(floats, torch.empty(0, dtype=torch.float32, device="cpu"))
        self.device, self.dtype = first.device, first.dtype

    def forward(self, x: Tensor, *times: Tensor) -> Tensor:
        images = len(x)
        # A copy, since the module may write to it.
        x = x.to(self.device, self.dtype).expand(max(images, self.form.fewest_images), -1, -1, -1).clone()
        shape, wide = len(x) if self.form.time_per_image else (), torch.promote_types(self.dtype, torch.float32)
        times = tuple(s.to(self.device, wide).expand(shape).clone() for s in times)
        return self._checked_output(self.module(x, *times), x.shape)[:images].float()

    def _checked_output(self, output: Any, given: torch.Size) -> Tensor:
        if self.role == "score" and hasattr(output, "sample"):
            raise InputError(
                f"{self.name} is a diffusers network, which accepts a timestep and predicts the noise instead of the "
                "score. Give its folder or hub id, or wrap it in a module that accepts a diffusion time s in (0, 1] "
                "and returns the score."
            )
        is_classifier = self.role == "classifier"
        if is_classifier and not isinstance(output, Tensor):
            output = getattr(output, "logits", output)
        if isinstance(output, Tensor) and output.is_floating_point():
            whole = output[None] if given[0] == 1 and output.ndim == (1 if is_classifier else 3) else output
            if (whole.ndim == 2 and len(whole) == given[0]) if is_classifier else whole.shape == given:
                return whole
        wanted = f"({given[0]}, classes)" if is_classifier else tuple(given)
        raise InputError(
            f"{self.name} returns {described(output)} for x of shape {tuple(given)}, but as a {self.role}, "
            f"{CALLS[self.role]} must return one tensor of floats, of shape {wanted}."
        )


def on_new_thread(work: Callable[[], _Result]) -> _Result:
    """Run `work` on a new thread, which is outside the caller's `jit`, `shard_map` and `no_grad`."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def output_error(ours: Any, theirs: Any) -> float:
    """The largest difference between two outputs, relative to the largest value of `theirs` if that is above 1."""
    return float(np.abs(np.asarray(ours) - np.asarray(theirs)).max() / max(1, np.abs(np.asarray(theirs)).max()))


def output_tolerance(caller: Caller) -> float:
    """The `output_error` allowed between two runs. Half precision, and TF32 on a GPU, round differently each run."""
    return OUTPUT_TOLERANCE if caller.device.type == "cpu" and caller.dtype.itemsize >= 4 else 2e-2


def examples(role: Role, shape: Shape) -> list[tuple[Tensor, ...]]:
    """The arguments of a call for each of three images of noise, which differ in brightness and contrast."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (len(_TIMES), 1, shape[2], *shape[:2]))
    levels = zip(_BRIGHTNESS, _CONTRAST, noise, strict=True)
    return as_arguments(role, [torch.from_numpy(mean + contrast * own).float() for mean, contrast, own in levels])


def as_arguments(role: Role, images: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """The arguments of a call for each of three images in [0, 1]. A score gets states, each at another time."""
    if role != "score":
        return [(x,) for x in images]
    return [(2 * x - 1, torch.from_numpy(np.array(s, np.float32))) for x, s in zip(images, _TIMES, strict=True)]


@dataclasses.dataclass(frozen=True)
class Trial:
    """How a module behaved on the test images.

    `draws_from` names the random generators that the module uses. `batches` says whether its outputs for a batch agree
    with those for the same images run one at a time. `network_passes` counts how often an image goes through the
    module's network, and is 0 for a module without a network.
    """

    caller: Caller
    generators: list[Generator]
    output_shape: tuple[int, ...]
    draws_from: set[str]
    network_passes: int
    batches: Literal["agree", "differ", "fail"]


@contextlib.contextmanager
def _only_own_layers(caller: Caller) -> Iterator[None]:
    """A layer that the module reaches through a closure or a global is not copied, and so keeps the user's mode."""
    own = set(caller.modules())
    has_modes = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)

    def check(layer: nn.Module, _: Any) -> None:
        if layer.training and isinstance(layer, has_modes) and layer not in own:
            raise InputError(
                f"{caller.name} calls a {type(layer).__name__} that is in training mode, through a closure or a "
                "global name. Call eval() on the network that contains this layer."
            )

    with nn.modules.module.register_module_forward_pre_hook(check):
        yield


def _run_trial(caller: Caller, shape: Shape) -> Trial:
    generators, draws_from = generators_of(caller), set()

    def run(x: Tensor, *times: Tensor) -> np.ndarray:
        with seeded(generators, 0) as drawn_from, torch.set_grad_enabled(caller.form.needs_autograd):
            output = caller(x, *times).detach().cpu().numpy().copy()
            draws_from.update(drawn_from())
        return output

    (first, *times), *others = examples(caller.role, shape)
    images = [first, *(other[0] for other in others)]
    with _only_own_layers(caller):
        alone = np.concatenate([run(x, *times) for x in images])
    if not np.isfinite(alone).all():
        raise InputError(f"The output of {caller.name} contains NaN or infinite values on test images of random noise.")
    tolerance = output_tolerance(caller)
    with counting_passes(caller.form.fewest_images) as passes:
        again = run(first, *times)
    if not output_error(again, alone[:1]) <= tolerance:
        raise InputError(
            f"{caller.name} gives a different output when it is called again with the same input and seeds, so its "
            "gradient would not match its forward pass. The module must not keep state between calls, and may draw "
            "random numbers only from torch, numpy.random, Python's random, or a generator that is one of its "
            "attributes."
        )
    try:
        together = run(torch.cat(images), *times)
        # A random module draws other noise for a batch, so its first image is compared across two batches.
        theirs = run(torch.cat([first] * len(images)), *times)[:1] if draws_from else alone
    except Exception:  # The user's code may raise anything.
        return Trial(caller, generators, alone.shape[1:], draws_from, passes(), "fail")
    agree = output_error(together[: len(theirs)], theirs) <= tolerance
    return Trial(caller, generators, alone.shape[1:], draws_from, passes(), "agree" if agree else "differ")


def try_module(name: str, module: nn.Module, role: Role, shape: Shape) -> Trial:
    """The trial of the first calling form that runs. For a score, it prefers the form of s for which batches agree."""
    trials: list[Trial] = []
    for time_per_image in (False, True) if role == "score" else (False,):
        errors = []
        for needs_autograd, fewest in itertools.product((False, True), (1, 2)):
            form = Form(time_per_image, fewest, needs_autograd)
            try:
                trials.append(_run_trial(Caller(name, module, role, form), shape))
                break
            except InputError:
                raise
            except Exception as error:  # The user's code may raise anything.
                errors.append(error)
        if trials and trials[-1].batches == "agree":
            break
    if not trials:
        height, width, channels = shape
        raise InputError(
            f"{name} fails when it is called as {CALLS[role]} on x of shape (1, {channels}, {height}, {width}). "
            f"{cause_of(errors[0])}"
        ) from errors[0]
    trial = trials[-1] if trials[-1].batches == "agree" else trials[0]
    if trial.draws_from and role == "score":
        raise InputError(
            f"{name} is random: it draws random numbers from {', '.join(sorted(trial.draws_from))}. A score model "
            "must be deterministic, because it is not given a random key. Give the random part as a purifier instead."
        )
    return trial


def usual_shape(name: str, module: nn.Module, role: Role, size: int) -> Shape:
    """The shape of test images for a module: colour, unless the module runs only on grey images."""
    for channels in (3, 1):
        with contextlib.suppress(InputError):
            try_module(name, module, role, (size, size, channels))
            return size, size, channels
    return size, size, 3
