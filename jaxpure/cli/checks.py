"""The commands that compare with PyTorch."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpure.activity import doing
from jaxpure.checks.reference_names import refuse_missing_reference
from jaxpure.checks.settings import BenchSettings, ParitySettings
from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import given, with_flags
from jaxpure.devices.start import start
from jaxpure.settings import declared
from jaxpure.storage.files import refuse_unwritable


@with_flags(declared(ParitySettings).values())
def parity(**flags: Any) -> None:
    """Check that a score model or a classifier computes the same values as its PyTorch reference.

    The command compares outputs, input gradients, the output of each layer and, for a score model, a purification.

    It prints the relative errors and a verdict. The exit status is 1 if any error is above its tolerance.
    """
    from jaxpure.checks.parity_run import run_parity

    settings = ParitySettings(**given(flags))
    refuse_missing_reference(settings.reference, takes_golden=True)
    start()
    with doing("Comparing the model with its reference"):
        source, reference, precision, (checks, layers) = run_parity(settings)
    if precision != "float32":
        say(
            f"The tolerances are meant for float32, so the check is expected to fail in {precision}. "
            f"The errors show how large the rounding of {precision} is."
        )
    rows = [(c.quantity, f"{c.error:.1e}", f"{c.tolerance:.0e}", "pass" if c.passed else "FAIL") for c in checks]
    show_table(f"{source} compared with {reference}", ("quantity", "relative error", "tolerance", "verdict"), rows)
    if all(check.passed for check in checks):
        say("Verdict: PASS")
        return
    first = next((layer for layer in layers if not layer.passed), None)
    if first:
        say(f"The first layer that differs is {first.quantity}, with a relative error of {first.error:.1e}.")
    elif layers:
        say(f"All {len(layers)} layers that have the same name in the model and the reference agree.")
    say("Verdict: FAIL")
    raise typer.Exit(1)


@with_flags(declared(BenchSettings).values())
def bench(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder for bench.csv, bench.json and a plot of the results.")
    ] = None,
    **flags: Any,
) -> None:
    """Measure a score model's speed on this device: network evaluations per second, compile time and peak memory.

    With --against, the same tasks are also timed in PyTorch, ONNX Runtime or OpenVINO.
    """
    from jaxpure.checks.bench import run_bench
    from jaxpure.report.bench import bench_display, ceilings_note, write_bench

    settings = BenchSettings(**given(flags))
    refuse_missing_reference(settings.reference, takes_golden=False)
    if out:
        refuse_unwritable(out)
    with doing("Compiling and timing in another process"):
        for table, facts in run_bench(settings, say):
            if out:
                write_bench(out, table, facts)
    display = bench_display(table)
    show_table(display.title, display.header, display.rows)
    say(ceilings_note(facts))
    if out:
        say(f"Results: {out.absolute()}")
