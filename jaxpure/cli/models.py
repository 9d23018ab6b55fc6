"""The commands that make and list models."""

from pathlib import Path
from typing import Annotated

import typer

from jaxpure import files
from jaxpure.cli import options
from jaxpure.cli.console import meter, say, show_table
from jaxpure.errors import InputError

train = typer.Typer(help="Train a model.", no_args_is_help=True)


def convert(
    file: Annotated[str, typer.Argument(help="A PyTorch or safetensors file, a diffusers folder, or a name.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new folder.")],
    mean: options.Mean = None,
    std: options.Std = None,
    image_size: options.ImageSize = None,
    fir: options.Fir = None,
    head_width: options.HeadWidth = None,
) -> None:
    """Convert a checkpoint to an Orbax folder, which loads without PyTorch."""
    from jaxpure.checkpoints.loading import open_model
    from jaxpure.checkpoints.store import DESCRIPTION, restore_model, save_model

    occupied = InputError(f"{out} exists and does not hold this model. Choose another --out.")
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not (out / DESCRIPTION).exists()):
        raise occupied
    model = open_model(file, image_size=image_size, fir=fir, head_width=head_width, **options.normalization(mean, std))
    if not files.visible(out):
        save_model(model, out)
    elif restore_model(out).identity() != model.identity():
        raise occupied
    rows = [("parameters", f"{model.parameters:,}"), *model.identity().items()]
    show_table("Model", ("property", "value"), [row for row in rows if row[1] is not None])
    say(f"Converted: {out.absolute()}")


@train.command()
def classifier(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The training folder; the same command resumes.")],
    data: Annotated[
        str, typer.Option(metavar="DATA", help="Labelled images; of CIFAR-10, the training split.")
    ] = "cifar10",
    test_data: Annotated[
        str | None, typer.Option(metavar="DATA", help="Images to measure the final accuracy on.")
    ] = None,
    images: Annotated[int | None, typer.Option(min=1, help="Train on the first N images only.")] = None,
    epochs: int = 18,
    batch: int = 125,
    seed: options.Seed = 0,
) -> None:
    """Train a small convolutional classifier, like the one that the demo uses."""
    import numpy as np

    from jaxpure.analysis.intervals import wilson
    from jaxpure.checkpoints.loading import as_classifier
    from jaxpure.data.loading import load_data
    from jaxpure.runs.inputs import predict_all
    from jaxpure.training.classifier import Recipe, train_classifier, training_steps

    training, recipe = load_data(data, "train").select(images), Recipe(epochs=epochs, batch=batch, seed=seed)
    steps, test = training_steps(training, recipe), load_data(test_data) if test_data else None
    if test is not None and (test.image_size, test.labels is None) != (training.image_size, False):
        raise InputError(f"{test.name} must hold labelled images of the training size, {training.image_size}.")
    with meter("steps") as progress:
        progress.begin(steps)
        model = train_classifier(training, recipe, out, lambda step, loss: progress.reach(step, f"loss {loss:.3f}"))
    if test is not None:
        right = np.equal(predict_all(as_classifier(model, out, "float32"), test.floats()), test.require_labels())
        say("Accuracy: {:.2%} [{:.2%}, {:.2%}] on {:,} images.".format(*wilson(right), len(test)))
    say(f"Model: {(out / 'model').absolute()}")


def list_names() -> None:
    """List the models, data sets, studies and samplers that have names."""
    from jaxpure.checkpoints.registry import MODELS
    from jaxpure.data.loading import DATASETS
    from jaxpure.diffusion.sampler import SAMPLERS
    from jaxpure.runs.parsing import STUDIES

    rows = [("model", name, entry.summary) for name, entry in MODELS.items()]
    rows += [("data", name, summary) for name, summary in DATASETS.items()]
    rows += [
        ("study", p.stem, p.read_text(encoding="utf-8").splitlines()[0][2:]) for p in sorted(STUDIES.glob("*.toml"))
    ]
    rows += [("sampler", name, summary) for name, summary in SAMPLERS.items()]
    show_table("Names", ("kind", "name", "what it is"), rows)
