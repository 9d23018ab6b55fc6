"""Timing PyTorch, in eager mode and fully optimised. Importing this module imports torch."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch._inductor.config
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jaxpure.checks.references import BUILT_IN_REFERENCES, reference_module, state_shape
from jaxpure.checks.torch_chain import TorchChain, noised, output_tensor
from jaxpure.checks.workload import EPSILON, POSITIONS, Timer, Workload, median_seconds, resident_peak, seconds

TorchStep = Callable[[Tensor, Tensor, Tensor], Tensor]


def _compiled_step(
    module: torch.nn.Module, chain: TorchChain, workload: Workload, device: str, *, autocast: bool
) -> TorchStep:
    """The compiled step, with channels-last weights in the workload's precision, and as a CUDA graph on a GPU.

    With `autocast` the weights stay in float32, since a user's module may combine them with float32 tensors of its own.
    """
    precision, forward_only = getattr(torch, workload.precision), workload.task != "gradient"
    dtype = torch.float32 if autocast else precision
    torch.nn.Module.to(module, dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True
    # Set globally: as an option of `compile` it would come after tracing has already made the weights inputs.
    torch._inductor.config.freezing = forward_only
    # A graph's replay would overwrite the activations that a checkpointed backward pass still needs.
    graphs = device == "cuda" and forward_only

    def network(x: Tensor, t: Tensor) -> Tensor:
        with torch.autocast(device, precision, enabled=dtype != precision):
            return output_tensor(module, x.to(dtype).contiguous(memory_format=torch.channels_last), t).float()

    def step(x: Tensor, s: Tensor, z: Tensor) -> Tensor:
        return chain.step(network, x, s, z).contiguous()

    compiled = torch.compile(step, dynamic=False, options={"triton.cudagraphs": graphs})

    def run(x: Tensor, s: Tensor, z: Tensor) -> Tensor:
        moved = compiled(x if torch.is_grad_enabled() else x.detach(), s, z)  # Detaching saves compiling a variant.
        return moved.clone() if graphs else moved

    return run


def chain_task(workload: Workload, step: TorchStep, images: Tensor) -> Callable[[], object]:
    """A function that does the workload's task once on NCHW images, and waits for the device."""
    horizon = workload.steps
    times = [torch.tensor(t / 1000, device=images.device) for t in range(horizon + 1)]

    def start(x: Tensor) -> Tensor:
        return noised(2 * x - 1, horizon, torch.randn_like(x))

    @torch.no_grad()
    def sample() -> float:
        x = start(images)
        for t in range(horizon, 0, -1):
            x = step(x, times[t], torch.randn_like(x))
        return x.sum().item()

    def gradient() -> float:
        """A long chain is checkpointed at every step, as in jaxpure: no device holds 100 steps' activations."""
        leaf = images.clone().requires_grad_()
        x = start(leaf)
        take = step if workload.keeps else functools.partial(checkpoint, step, use_reentrant=True)
        for t in range(horizon, 0, -1):
            x = take(x, times[t], torch.randn_like(x))
        x.square().sum().backward()
        return leaf.grad.sum().item()  # type: ignore[union-attr]

    @torch.no_grad()
    def injection() -> list[float]:
        """Run the base chain once, and then each branch from its own position."""
        noise = torch.randn(horizon + 1, *images.shape, device=images.device)
        states = {horizon: start(images)}
        gaps = []
        for t in range(horizon, 0, -1):
            states[t - 1] = step(states[t], times[t], noise[t])
        for level in (round(horizon * (1 - q)) for q in POSITIONS):
            x = states[level] + EPSILON * torch.randn_like(images) / images[0].numel() ** 0.5
            for t in range(level, 0, -1):
                x = step(x, times[t], noise[t])
            gaps.append((x - states[0]).norm())
        return torch.stack(gaps).tolist()

    return {"gradient": gradient, "injection": injection}.get(workload.task, sample)


def measure(workload: Workload, device: str, timer: Timer = median_seconds) -> Iterator[dict[str, float]]:
    """Yield a row per batch size that fits. The compile time is the first call's time minus a later call's."""
    model, path = workload.open_model()
    module, name = reference_module(model, path, workload.reference)
    module = module.to(device)
    is_users_module = name.lower() not in BUILT_IN_REFERENCES.values()
    shape, chain = state_shape(model), TorchChain(model, device)
    del model
    torch.backends.cudnn.allow_tf32 = workload.precision != "float32"
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        eager = workload.implementation.startswith("torch-eager")
        step: TorchStep = functools.partial(chain.step, module)
        if not eager:
            step = _compiled_step(module, chain, workload, device, autocast=is_users_module)
        for batch in workload.batches:
            run = chain_task(workload, step, torch.rand(batch, *shape, device=device))
            first = 0.0 if eager else seconds(run)
            elapsed = timer(run)
            yield {
                "batch": batch,
                "devices": 1,
                "evals_per_s": workload.evaluations(batch) / elapsed,
                "compile_s": max(0.0, first - elapsed),
                "peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else resident_peak(),
            }
