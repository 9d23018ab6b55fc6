"""The time to the first input gradient of a translated timm model, with empty caches and then with filled caches."""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jaxpure.checks.isolation import isolated

MODELS = ("convnext_tiny", "swin_tiny_patch4_window7_224", "vit_small_patch16_224")
PROCESSES = {"first": True, "second": True, "second, no compile cache": False}
"""The processes in their order, and whether each has JAX's compile cache, as the commands do."""
PHASES = ("translate", "trace", "compile", "run")


class Timing(NamedTuple):
    """The seconds of each of the `PHASES`, and the processor seconds of all."""

    phases: list[float]
    processor: float


def import_timm() -> ModuleType:
    """Import timm. `./run test --slow` installs it in a folder of its own, which later imports do not see."""
    import torch

    folder = Path(sys.prefix, "timm")
    # Beside a CPU build of torch, torchvision's compiled part may not load. It then needs these to be declared.
    is_needed = torch.version.cuda is None and folder.is_dir() and "torchvision" not in sys.modules
    for operator in ("nms", "qnms") if is_needed else ():
        with contextlib.suppress(RuntimeError):
            torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    sys.path.append(str(folder))
    try:
        return importlib.import_module("timm")
    finally:
        sys.path.remove(str(folder))


def timm_model(name: str) -> Any:
    """The model with random weights."""
    import torch

    timm = import_timm()
    torch.manual_seed(0)
    return timm.create_model(name)


def first_call(name: str, batch: int, cache: str, with_compile_cache: bool) -> Timing:
    """Time everything from the loaded classifier to its first gradient. This must run in a process of its own."""
    os.environ["JAXPURE_CACHE"] = cache
    import jax
    import numpy as np

    import jaxpure

    jax.config.update("jax_compilation_cache_dir", str(Path(cache, "compiled")) if with_compile_cache else None)
    logits = jaxpure.load_classifier(timm_model(name))
    x = np.random.default_rng(0).random((batch, 224, 224, 3), np.float32)
    gradient = jax.jit(jax.grad(lambda x, logits: jax.nn.log_softmax(logits(x))[:, 0].sum()))

    start, times = time.process_time(), [time.perf_counter()]
    logits.network.translator.checked(x.shape[1:])
    times.append(time.perf_counter())
    lowered = gradient.lower(x, logits)
    times.append(time.perf_counter())
    compiled = lowered.compile()
    times.append(time.perf_counter())
    compiled(x, logits).block_until_ready()
    times.append(time.perf_counter())
    return Timing(np.diff(times).tolist(), time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="The timm names of models for 224x224 images.")
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    columns = [
        "Network",
        "Process",
        *(f"{phase}, s" for phase in PHASES),
        "Total, s",
        "Relative to the first",
        "Processor, s",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in arguments.models:
        totals = []
        with tempfile.TemporaryDirectory() as cache:
            for process, with_compile_cache in PROCESSES.items():
                phases, processor = isolated(first_call, name, arguments.batch, cache, with_compile_cache)
                totals.append(sum(phases))
                seconds = " | ".join(f"{each:.1f}" for each in (*phases, totals[-1]))
                print(
                    f"| {name} | {process} | {seconds} | {totals[-1] / totals[0]:.2f} | {processor:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
