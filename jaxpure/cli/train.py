"""The commands that train a model. Each writes a folder whose `model` can be loaded, and resumes in it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxpure.cli import cluster, options
from jaxpure.cli.console import Meter, meter, say
from jaxpure.errors import InputError

if TYPE_CHECKING:
    from jaxpure.data.dataset import Dataset
    from jaxpure.training.recipe import Recipe

train = typer.Typer(help="Train a model.", no_args_is_help=True)

Out = Annotated[Path, typer.Option(metavar="DIR", help="The training folder; the same command resumes.")]
Data = Annotated[str, typer.Option(metavar="DATA", help="The images; of a named data set, the training split.")]
Count = Annotated[int | None, typer.Option(min=1, help="Train on the first N images only.")]
Size = Annotated[int | None, typer.Option(min=8, help="Scale and crop the images to this size.")]
Steps = Annotated[int, typer.Option(help="Updates.")]
Batch = Annotated[int, typer.Option(help="Images per update, over all devices.")]
Rate = Annotated[float, typer.Option(help="Adam's peak learning rate.")]
Ema = Annotated[float, typer.Option(help="The decay of the weights' moving average; 0 for none.")]
Width = Annotated[int, typer.Option(min=4, max=1024, help="Channels of the first convolution.")]
Blocks = Annotated[int, typer.Option(min=1, max=64, help="Residual blocks.")]
Hidden = Annotated[int, typer.Option(min=4, max=4096, help="The width of the MLP.")]


def _finish(out: Path) -> None:
    from jaxpure import hosts
    from jaxpure.report.loss import write_loss_plot
    from jaxpure.training.loop import read_losses

    if hosts.leads() and len(losses := read_losses(out)):
        write_loss_plot(out, losses)
    say(f"Model: {(out / 'model').absolute()}")


def _shown(progress: Meter, steps: int) -> Callable[[int, float], None]:
    progress.begin(steps, "steps")
    return lambda step, loss: progress.reach(step, f"loss {loss:.4g}")


def _images(source: str, count: int | None, size: int | None, multiple: int = 1) -> "Dataset":
    from jaxpure.data.loading import load_data

    cluster.join()
    data = load_data(source, "train", size).select(count)
    if data.image_size % multiple:
        raise InputError(
            f"This network needs an image size that {multiple} divides, not {data.image_size}. Give --size."
        )
    return data


def _train(
    out: Path, data: "Dataset", recipe: "Recipe", config: Any, extra: dict[str, Any], fit: Callable[[Meter], Any]
) -> None:
    from jaxpure.checkpoints.store import Model
    from jaxpure.training.folder import trained_in

    recipe.check(data)
    with meter("steps") as progress:
        trained_in(
            out, dataclasses.asdict(config) | dataclasses.asdict(recipe) | extra, data, lambda: Model(fit(progress))
        )
    _finish(out)


@train.command()
def classifier(
    out: Out,
    data: Data = "cifar10",
    test_data: Annotated[
        str | None, typer.Option(metavar="DATA", help="Images to measure the final accuracy on.")
    ] = None,
    images: Count = None,
    epochs: int = 18,
    batch: Batch = 125,
    seed: options.Seed = 0,
) -> None:
    """Train a small convolutional classifier, like the one that the demo uses."""
    import numpy as np

    from jaxpure.analysis.intervals import wilson
    from jaxpure.checkpoints.loading import as_classifier
    from jaxpure.data.loading import load_data
    from jaxpure.runs.inputs import predict_all
    from jaxpure.training.classifier import Recipe, train_classifier, training_steps

    training, recipe = _images(data, images, None), Recipe(epochs=epochs, batch=batch, seed=seed)
    steps, test = training_steps(training, recipe), load_data(test_data) if test_data else None
    if test is not None and (test.image_size, test.labels is None) != (training.image_size, False):
        raise InputError(f"{test.name} must hold labelled images of the training size, {training.image_size}.")
    with meter("steps") as progress:
        model = train_classifier(training, recipe, out, _shown(progress, steps))
    if test is not None:
        right = np.equal(predict_all(as_classifier(model, out, "float32"), test.floats()), test.require_labels())
        say("Accuracy: {:.2%} [{:.2%}, {:.2%}] on {:,} images.".format(*wilson(right), len(test)))
    _finish(out)


@train.command()
def score(
    out: Out,
    data: Data = "cifar10",
    images: Count = None,
    size: Size = None,
    width: Width = 128,
    blocks: Blocks = 2,
    steps: Steps = 100_000,
    batch: Batch = 128,
    learning_rate: Rate = 2e-4,
    ema: Ema = 0.9999,
    seed: options.Seed = 0,
) -> None:
    """Train a score model on your own images, for --score."""
    from jaxpure.training.recipe import Recipe
    from jaxpure.training.score import score_config, train_score

    if width % 4:
        raise InputError(f"The score model needs a --width that 4 divides, not {width}.")
    chosen, recipe = _images(data, images, size, 8), Recipe(steps, batch, learning_rate, ema, seed)
    config = score_config(chosen.image_size, width, blocks)
    _train(out, chosen, recipe, config, {}, lambda p: train_score(config, chosen, recipe, out, _shown(p, steps)))


def _add_restorer(
    purpose: str, summary: str, default_iterations: int, default_opposite: int, default_horizon: int
) -> None:
    @train.command(purpose, help=summary)
    def command(
        out: Out,
        classifier: Annotated[
            str, typer.Option(metavar="MODEL", help="The classifier to attack.")
        ] = "cifar10-resnet56",
        data: Data = "cifar10",
        images: Count = None,
        size: Size = None,
        budget: Annotated[str, typer.Option(metavar="X", help="The L∞ radius of the training attack.")] = "8/255",
        iterations: Annotated[int, typer.Option(help="The steps of the training attack.")] = default_iterations,
        opposite_steps: Annotated[
            int, typer.Option(min=0, help="Steps against the attack from the clean image to the target.")
        ] = default_opposite,
        horizon: Annotated[
            int, typer.Option(min=0, max=1000, help="Noise each input to a level from 0 to this.")
        ] = default_horizon,
        width: Width = 64,
        blocks: Blocks = 16,
        hidden: Hidden = 256,
        steps: Steps = 300_000,
        batch: Batch = 128,
        learning_rate: Rate = 1e-4,
        ema: Ema = 0.999,
        seed: options.Seed = 0,
        mean: options.Mean = None,
        std: options.Std = None,
    ) -> None:
        from jaxpure.attacks.ball import check_attack
        from jaxpure.models.restorer import RestorerConfig
        from jaxpure.runs.inputs import Loaded, check_classifier
        from jaxpure.settings import number
        from jaxpure.training.pairs import make_pairs
        from jaxpure.training.recipe import Recipe
        from jaxpure.training.restorer import train_restorer

        check_attack("linf", radius := number("budget", budget), iterations, None)
        chosen, recipe = _images(data, images, size), Recipe(steps, batch, learning_rate, ema, seed)
        attacked = Loaded(classifier, "classifier", **options.normalization(mean, std))
        check_classifier(attacked, chosen)
        palettes = 0 if purpose == "disco" else len(set(chosen.require_labels()))
        config = RestorerConfig(purpose, width, blocks, hidden, palettes, chosen.image_size)
        settings = {"classifier": attacked.identity(), "budget": radius, "iterations": iterations}
        settings |= {"opposite_steps": opposite_steps, "horizon": horizon}

        def fit(progress: Meter) -> Any:
            pairs = make_pairs(
                attacked.at("float32"), chosen, settings, seed, progress.begin(2 * len(chosen), "inputs and targets")
            )
            return train_restorer(config, pairs, chosen, horizon, recipe, out, _shown(progress, steps))

        _train(out, chosen, recipe, config, settings, fit)


_add_restorer("disco", "Train DISCO: from attacked images to clean ones.", 100, 0, 0)
_add_restorer("oap", "Train the opposite adversarial path: from attacked images to beyond the clean ones.", 7, 1, 0)
_add_restorer("oap-guided", "Train the same on noised inputs, for oap-guided and dual-path.", 7, 1, 100)


@train.command()
def adp(
    out: Out,
    data: Data = "cifar10",
    images: Count = None,
    size: Size = None,
    noise: Annotated[
        float, typer.Option(min=0.01, max=1000, help="The largest noise level, on the 0 to 1 scale.")
    ] = 50,
    width: Width = 64,
    blocks: Blocks = 16,
    hidden: Hidden = 256,
    steps: Steps = 300_000,
    batch: Batch = 128,
    learning_rate: Rate = 1e-4,
    ema: Ema = 0.999,
    seed: options.Seed = 0,
) -> None:
    """Train the denoiser of adaptive denoising purification."""
    from jaxpure.models.restorer import RestorerConfig
    from jaxpure.training.recipe import Recipe
    from jaxpure.training.restorer import train_adp

    chosen, recipe = _images(data, images, size), Recipe(steps, batch, learning_rate, ema, seed)
    config = RestorerConfig("adp", width, blocks, hidden, 0, chosen.image_size)
    _train(
        out,
        chosen,
        recipe,
        config,
        {"noise": noise},
        lambda p: train_adp(config, chosen, noise, recipe, out, _shown(p, steps)),
    )


@train.command()
def ebm(
    out: Out,
    data: Data = "cifar10",
    images: Count = None,
    size: Size = None,
    langevin_steps: Annotated[int, typer.Option(min=1, help="The steps of each chain in an update.")] = 100,
    width: Width = 32,
    steps: Steps = 250_000,
    batch: Batch = 100,
    learning_rate: Rate = 1e-4,
    ema: Ema = 0.999,
    seed: options.Seed = 0,
) -> None:
    """Train the energy of Langevin purification."""
    from jaxpure.models.energy import EnergyConfig
    from jaxpure.training.energy import train_energy
    from jaxpure.training.recipe import Recipe

    chosen, recipe = _images(data, images, size, 8), Recipe(steps, batch, learning_rate, ema, seed)
    config, extra = EnergyConfig(width=width, image_size=chosen.image_size), {"langevin_steps": langevin_steps}
    _train(
        out,
        chosen,
        recipe,
        config,
        extra,
        lambda p: train_energy(config, chosen, langevin_steps, recipe, out, _shown(p, steps)),
    )
