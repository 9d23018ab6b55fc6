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
    """Compare a score model, or else a classifier, with its PyTorch reference. A failure exits with 1."""
    from jaxpure.checks.parity_run import run_parity

    settings = ParitySettings(**given(flags))
    refuse_missing_reference(settings.reference, takes_golden=True)
    start()
    with doing("Comparing the model with its reference"):
        source, reference, precision, (checks, layers) = run_parity(settings)
    if precision != "float32":
        say(f"The tolerances are for float32, so {precision} is expected to fail: the errors show its rounding.")
    rows = [(c.quantity, f"{c.error:.1e}", f"{c.tolerance:.0e}", "pass" if c.passed else "FAIL") for c in checks]
    show_table(f"{source} against {reference}", ("quantity", "relative error", "tolerance", "verdict"), rows)
    if all(check.passed for check in checks):
        say("Verdict: PASS")
        return
    first = next((layer for layer in layers if not layer.passed), None)
    if first:
        say(f"The first layer that differs is {first.quantity}, by {first.error:.1e}.")
    elif layers:
        say(f"None of the {len(layers)} layers that both sides name alike differs.")
    say("Verdict: FAIL")
    raise typer.Exit(1)


@with_flags(declared(BenchSettings).values())
def bench(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write bench.csv and the plot.")] = None,
    **flags: Any,
) -> None:
    """Measure evaluations per second, compile time and memory."""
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
