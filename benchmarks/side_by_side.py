"""Make the table of `jaxpure bench --against torch` within minutes, on a machine with a GPU and many CPU cores.

All rows compile at the same time, at one batch size per task, and are then timed one at a time. So the compile times
are those of a busy machine.
"""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import parser
from benchmarks.scripts import run_script
from benchmarks.tables import write_tables
from benchmarks.turns import in_turns
from jaxpure.checks import bench
from jaxpure.checks.isolation import isolated
from jaxpure.checks.settings import TASKS, BenchSettings
from jaxpure.checks.workload import Workload
from jaxpure.cli.console import show_table
from jaxpure.cli.signals import stopping_on_signals
from jaxpure.errors import InputError
from jaxpure.report.bench import bench_display, ceilings_note, write_bench

_GPU_BATCHES = {"sample": 256, "gradient": 128}
_BUSY = "All rows were compiled at once, so the compile times are those of a busy machine."


def _sized(workload: Workload, platform: str) -> Workload:
    """On a GPU, eager PyTorch and true float32 are so slow that a quarter of the steps time them as well."""
    if platform != "gpu":
        return dataclasses.replace(workload, batches=workload.batches[:1])
    is_slow = workload.implementation.startswith("torch-eager") or workload.precision == "float32"
    batch = _GPU_BATCHES.get(workload.task, workload.batches[0])
    return dataclasses.replace(workload, batches=(batch,), steps=workload.steps // (4 if is_slow else 1))


def surveyed(settings: BenchSettings) -> tuple[BenchSettings, dict[str, Any]]:
    """Where PyTorch is missing or cannot use the device, jaxpure is timed alone."""
    try:
        return settings, isolated(bench.survey, settings)
    except InputError as error:
        print(f"Timing jaxpure alone, without PyTorch: {error}")
        alone = dataclasses.replace(settings, against=None)
        return alone, isolated(bench.survey, alone)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--out", type=Path, required=True)
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    options.add_argument(
        "--compile-seconds", type=float, default=900, help="Omit a row that compiles for longer than this."
    )
    arguments = options.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # All rows hold the device's memory together.
    settings, facts = surveyed(BenchSettings(score=arguments.score, against="torch", tasks=tuple(arguments.tasks)))
    platform = facts["device"]["platform"]
    workloads = [_sized(workload, platform) for workload in bench.workloads(settings, facts)]
    jobs = [functools.partial(bench.measure, workload, platform) for workload in workloads]
    table, failed = bench.BenchTable(facts), []
    for position, result, problem in in_turns(jobs, arguments.compile_seconds):
        workload, (rows, problem) = workloads[position], result or ([], problem)
        name = f"{workload.task} for {workload.implementation}"
        print(f"{name}: {problem or rows[0]}", flush=True)
        failed += [name] if problem else []
        if rows:
            table.add(workload, rows)
            write_bench(arguments.out, table.frame(), facts)
        if table.rows:
            notes = [ceilings_note(facts), _BUSY, *[f"Not measured: {', '.join(failed)}."] * bool(failed)]
            title = f"{arguments.score} at one batch size per task"
            display = dataclasses.replace(bench_display(table.frame()), title=title, notes=notes)
            write_tables(arguments.out, {}, [display])
    if table.rows:
        show_table(display.title, display.header, display.rows)
    sys.exit(f"Not measured: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    with stopping_on_signals():  # Otherwise the rows' processes would outlive this one, and hold the device.
        run_script(main)
