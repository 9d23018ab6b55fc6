"""Parity of this device's float32 with PyTorch on the CPU. Unlike `jaxpure parity`, it takes random weights."""

import sys

from benchmarks.common import parser
from jaxpure.checks.parity import compare, layer_names
from jaxpure.checks.recording import record
from jaxpure.checks.references import reference_module
from jaxpure.checks.workload import bench_model


def main() -> None:
    model, path = bench_model(parser(__doc__).parse_args().score)
    golden = record(reference_module(model, path, None)[0], model, layer_names(model), horizon=3, seed=0)
    checks = compare(model, golden).checks
    for check in checks:
        print(f"{check.quantity}: {check.error:.1e} of {check.tolerance:.0e} allowed")
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    main()
