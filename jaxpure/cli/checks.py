"""The commands that compare with PyTorch."""

from pathlib import Path
from typing import Annotated

import typer

from jaxpure.cli import options
from jaxpure.cli.console import say, show_table
from jaxpure.errors import InputError, choose


def parity(
    score: options.Score = "ddpm-cifar10",
    classifier: options.Classifier = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="diffusers, twin, a golden .npz or package.module:name. Default: the family's."
        ),
    ] = None,
    horizon: Annotated[int, typer.Option(min=1, max=1000, help="The steps of the compared purification.")] = 20,
    precision: options.Precision = "auto",
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    image_size: options.ImageSize = None,
    fir: options.Fir = None,
    head_width: options.HeadWidth = None,
) -> None:
    """Compare a score model, or else a classifier, with its PyTorch reference. A failure exits with 1."""
    from jaxpure.checkpoints.loading import locate, open_model
    from jaxpure.checks.parity import compare, layer_names, read_golden
    from jaxpure.models.tuning import PRECISIONS

    precision = choose("precision", precision, ("auto", *PRECISIONS)).replace("auto", "float32")
    source = classifier or score
    model = open_model(
        source, image_size=image_size, fir=fir, head_width=head_width, **options.normalization(mean, std)
    )
    if reference and reference.lower().endswith(".npz"):
        golden = read_golden(Path(reference))
    else:
        try:
            from jaxpure.checks.recording import record
            from jaxpure.checks.references import reference_module
        except ImportError:
            raise InputError("Parity needs a golden .npz, or PyTorch: install jaxpure's 'reference' extra.") from None
        module, reference = reference_module(model, locate(source)[0], reference)
        golden = record(module, model, layer_names(model), horizon, seed)
    if precision != "float32":
        say(f"The tolerances are for float32, so {precision} is expected to fail: the errors show its rounding.")
    checks, layers = compare(model, golden, precision)
    rows = [(c.quantity, f"{c.error:.1e}", f"{c.tolerance:.0e}", "pass" if c.passed else "FAIL") for c in checks]
    show_table(f"{source} against {reference}", ("quantity", "relative error", "tolerance", "verdict"), rows)
    if all(check.passed for check in checks):
        say("Verdict: PASS")
        return
    first = next((layer for layer in layers if not layer.passed), None)
    if first:
        say(f"The first layer that differs is {first.quantity}, by {first.error:.1e}.")
    else:
        say(f"None of the {len(layers)} layers that both sides name alike differs.")
    say("Verdict: FAIL")
    raise typer.Exit(1)


def bench(
    score: Annotated[
        str, typer.Option(metavar="MODEL", help="A model, or random-ddpmpp-deep or random-ddpm-cifar10.")
    ] = "ddpm-cifar10",
    against: Annotated[
        str | None, typer.Option(metavar="torch", help="Also time PyTorch, eager and at its best.")
    ] = None,
    reference: options.Reference = None,
    purifier: Annotated[
        str | None, typer.Option(metavar="NAME", help="Time this purifier, on images of the score model's size.")
    ] = None,
    tasks: Annotated[str, typer.Option(metavar="LIST", help="What to time.")] = "sample,gradient,latency,injection",
    batch: Annotated[str | None, typer.Option(metavar="LIST", help="Batches to try. Default: by device.")] = None,
    steps: Annotated[int | None, typer.Option(help="The chain's length. Default: by device and task.")] = None,
    precision: options.Precision = "auto",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write bench.csv and the plot.")] = None,
) -> None:
    """Measure evaluations per second, compile time and memory."""
    from jaxpure.checks.bench import Settings, run_bench
    from jaxpure.report.bench import bench_display, write_bench
    from jaxpure.settings import convert

    batches = convert("batch", batch, tuple[int, ...]) if batch else None
    torch = bool(reference) or (against is not None and choose("baseline", against, ("torch",)) == "torch")
    settings = Settings(
        score, convert("tasks", tasks, tuple[str, ...]), precision, torch, reference, batches, steps, purifier
    )
    for table, facts in run_bench(settings, say):
        if out:
            write_bench(out, table, facts)
    display = bench_display(table)
    show_table(display.title, display.header, display.rows)
    say(
        f"Ceilings measured on {facts['device']['kind']}: {facts['matrix_flops_per_s'] / 1e9:,.0f} GFLOP/s of matrix "
        f"products and {facts['copy_bytes_per_s'] / 1e9:,.0f} GB/s of copying. "
        f"One evaluation is {facts['flops_per_evaluation'] / 1e9:.3g} GFLOP."
    )
    if out:
        say(f"Results: {out.absolute()}")
