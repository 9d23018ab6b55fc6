"""Compare a score model in float32 on this device with its PyTorch reference on the CPU.

Without PyTorch, the reference is jaxpure's own network on the CPU, without fast kernels. Unlike `jaxpure parity`, this
script also accepts the models with random weights.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from benchmarks.common import parser
from benchmarks.tables import write_tables
from jaxpure.checkpoints.model import Model
from jaxpure.checks.parity import Check, Golden, compare, layer_names
from jaxpure.checks.workload import bench_model
from jaxpure.devices.start import open_devices
from jaxpure.errors import InputError
from jaxpure.report.text import Display


def on_the_cpu(model: Model) -> Golden:
    """The untuned network's output and input gradient, in the NCHW layout of a golden file."""
    config, random, t = model.network.config, np.random.default_rng(0), np.float32([9.0, 349.5])
    x = random.uniform(-1, 1, (2, config.image_size, config.image_size, config.channels)).astype(np.float32)

    @jax.jit
    def run(network: object, x: jax.Array) -> dict[str, jax.Array]:
        y, pull = jax.vjp(lambda x: network(x, t), x)
        cotangent = jax.random.normal(jax.random.key(0), y.shape)
        return {"x": x, "y": y, "cotangent": cotangent, "grad_x": pull(cotangent)[0]}

    found = run(*jax.device_put((model.network, x), jax.devices("cpu")[0]))
    return {name: np.moveaxis(np.asarray(value), -1, 1) for name, value in found.items()} | {"t": t}


def write_parity(out: Path, checks: list[Check], model: str, reference: str) -> None:
    device = jax.local_devices()[0].device_kind
    table = pd.DataFrame(checks).assign(passed=[check.passed for check in checks])
    rows = [[c.quantity, f"{c.error:.1e}", f"{c.tolerance:.0e}", "pass" if c.passed else "FAIL"] for c in checks]
    title = f"{model} in float32 on {device}, against {reference} on the CPU"
    display = Display("parity", title, ["quantity", "relative error", "tolerance", "verdict"], rows)
    write_tables(out, {"parity": table.assign(model=model, device=device, reference=reference)}, [display])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--out", type=Path, help="A folder for the table.")
    arguments = options.parse_args()
    open_devices()
    model, path = bench_model(arguments.score)
    try:
        from jaxpure.checks.recording import record
        from jaxpure.checks.references import reference_module

        module = reference_module(model, path, None)[0]
    except (ImportError, InputError) as error:
        print(f"No PyTorch reference ({error}). Comparing with jaxpure's plain network on the CPU.")
        golden, reference = on_the_cpu(model), "our plain network"
    else:
        golden, reference = record(module, model, layer_names(model), horizon=3, seed=0), "PyTorch"
    checks = compare(model, golden).checks
    for check in checks:
        print(f"{check.quantity}: relative error {check.error:.1e}, tolerance {check.tolerance:.0e}")
    if arguments.out:
        write_parity(arguments.out, checks, arguments.score, reference)
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    main()
