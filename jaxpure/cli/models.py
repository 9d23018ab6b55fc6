"""The commands that convert and list models."""

from pathlib import Path
from typing import Annotated

import typer

from jaxpure import files
from jaxpure.cli import options
from jaxpure.cli.console import say, show_table
from jaxpure.errors import InputError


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


def list_names() -> None:
    """List the models, data sets, studies, samplers, purifiers, attacks and gradient modes that have names."""
    from jaxpure.attacks.defence import GRADIENTS
    from jaxpure.attacks.suites import ATTACKS
    from jaxpure.checkpoints.registry import MODELS
    from jaxpure.data.loading import DATASETS
    from jaxpure.diffusion.sampler import SAMPLERS
    from jaxpure.purifiers.catalogue import PURIFIERS, summary_of
    from jaxpure.runs.parsing import STUDIES

    rows = [("model", name, entry.summary) for name, entry in MODELS.items()]
    rows += [("data", name, summary) for name, summary in DATASETS.items()]
    rows += [
        ("study", p.stem, p.read_text(encoding="utf-8").splitlines()[0][2:]) for p in sorted(STUDIES.glob("*.toml"))
    ]
    rows += [("sampler", name, summary) for name, summary in SAMPLERS.items()]
    rows += [("purifier", name, summary_of(name)) for name in PURIFIERS]
    rows += [("attack", name, attack.summary) for name, attack in ATTACKS.items()]
    rows += [("gradient", name, summary) for name, summary in GRADIENTS.items()]
    show_table("Names", ("kind", "name", "what it is"), rows)
