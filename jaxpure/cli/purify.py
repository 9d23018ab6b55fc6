"""The command that purifies image files."""

from pathlib import Path
from typing import Annotated

import typer

from jaxpure.cli import options
from jaxpure.cli.console import meter, say, show_table

_SHOWN = 20


def purify(
    inputs: Annotated[list[Path], typer.Argument(help="PNG or JPEG files, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go, as PNG.")],
    resize: Annotated[
        bool, typer.Option("--resize", help="Crop the centre square and scale it to the model's size.")
    ] = False,
    purifier: Annotated[
        str, typer.Option(metavar="NAME", help="As 'jaxpure list' shows, with options, or package.module:name.")
    ] = "diffusion",
    weights: Annotated[str | None, typer.Option(metavar="DIR", help="A trained purifier's folder.")] = None,
    score: options.Score = "ddpm-cifar10",
    classifier: options.Classifier = None,
    horizon: Annotated[
        str | None, typer.Option("--horizon", "--horizons", metavar="N", help="The step of 1000 to start from.")
    ] = None,
    sampler: Annotated[str | None, typer.Option(metavar="NAME", help="euler, diffpure, ddpm or ddim.")] = None,
    stride: Annotated[int, typer.Option(help="Take fewer steps, each this long.")] = 1,
    seed: options.Seed = 0,
    precision: options.Precision = "auto",
    batch: Annotated[int | None, typer.Option(min=1, help="Images at once. Default: what fits the device.")] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    image_size: options.ImageSize = None,
) -> None:
    """Purify your own images, with a before-and-after sheet, and predictions if a classifier is given."""
    import jax
    import numpy as np
    import pandas as pd

    from jaxpure.devices import default_batch
    from jaxpure.diffusion.noise import image_keys
    from jaxpure.purifiers.dual_path import DualPath
    from jaxpure.report.sheet import write_rounds, write_sheet
    from jaxpure.report.text import write_csv
    from jaxpure.runs.inputs import Loaded, predict_all
    from jaxpure.runs.precision import resolve
    from jaxpure.runs.purifiers import Chosen, lazy_score
    from jaxpure.runs.purify import ROUNDS, SHEET, gather, noise_ids, purify_pictures, save_pictures

    defaults = {"horizon": horizon, "sampler": sampler, "stride": stride, "weights": weights}
    chosen = Chosen(purifier, defaults, lazy_score(score, image_size))
    pictures = gather(inputs, out, chosen.image_size, resize)
    size, names = pictures.pixels.shape[1], [str(path) for path in pictures.paths]
    chosen.check(size, "The input")
    function = chosen.at(resolve(precision, "chains", jax.default_backend()))
    judge = (
        Loaded(classifier, "classifier", image_size=image_size, **options.normalization(mean, std))
        if classifier
        else None
    )
    if judge:
        judge.output_shape(size, "The input")

    with meter("images") as progress:
        purified = purify_pictures(function, pictures, seed, batch or default_batch(size), progress.begin(len(names)))
    sides = (pictures.pixels, purified)
    classes = np.stack([predict_all(judge.at("float32"), side / np.float32(255)) for side in sides]) if judge else None
    write_sheet(out / SHEET, [path.name for path in pictures.paths], *sides, classes)
    save_pictures(pictures, purified)
    for earlier in ("predictions.csv", ROUNDS):
        (out / earlier).unlink(missing_ok=True)
    if isinstance(function, DualPath):
        first = (image_keys(seed, noise_ids(pictures.pixels[:1])), pictures.pixels[:1] / np.float32(255))
        write_rounds(out / ROUNDS, first[1][0], jax.device_get(jax.jit(DualPath.trace)(function, *first)[0]))
    if classes is not None:
        table = pd.DataFrame({"file": names, "before": classes[0], "after": classes[1]})
        write_csv(out / "predictions.csv", table)
        title = "Predicted classes" + f" of the first {_SHOWN}" * (len(names) > _SHOWN)
        show_table(title, table.columns, table.head(_SHOWN).itertuples(index=False))
    say(f"Results and {SHEET}: {out.absolute()}")
