"""The commands that convert and list models."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpure.checkpoints.settings import Overrides
from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import given, with_flags
from jaxpure.devices.start import open_devices
from jaxpure.settings import declared
from jaxpure.storage.files import refuse_unwritable


@with_flags(declared(Overrides).values())
def convert(
    file: Annotated[
        str,
        typer.Argument(
            help="The checkpoint: a PyTorch, safetensors, EDM or Flax file, a folder that a library such as diffusers "
            "has saved, or the name of a built-in model."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to create.")],
    **flags: Any,
) -> None:
    """Convert a checkpoint to a model folder in jaxpure's own format, which is based on Orbax.

    The folder records flags such as --mean and --schedule, so you do not need to repeat them when you load it.
    """
    from jaxpure.checkpoints.loading import convert

    overrides = Overrides(**given(flags))
    refuse_unwritable(out)
    open_devices()
    model = convert(file, out, overrides)
    rows = {"parameters": f"{model.parameters:,}", **model.identity()}
    if model.schedule:
        rows |= {"schedule": model.schedule.in_words(), "prediction": None}
    show_table("Model", ("property", "value"), [row for row in rows.items() if row[1] is not None])
    say(f"Converted: {out.absolute()}")


def list_names() -> None:
    """List built-in models, data sets, studies, samplers, purifiers, attacks, norms, gradient modes and protocols."""
    from jaxpure.attacks.catalogue import ATTACKS
    from jaxpure.attacks.gradients import GRADIENTS
    from jaxpure.checkpoints.registry import MODELS
    from jaxpure.data.loading import DATASETS
    from jaxpure.diffusion.sampler import SAMPLERS
    from jaxpure.evaluation.settings import PROTOCOLS
    from jaxpure.purifiers.catalogue import PURIFIERS, summary_of
    from jaxpure.runs.study_files import shipped_studies
    from jaxpure.threats.norms import NORMS

    rows = [("model", name, entry.summary) for name, entry in MODELS.items()]
    rows += [("data", name, summary) for name, summary in DATASETS.items()]
    rows += [("study", name, p.read_text("utf-8").splitlines()[0][2:]) for name, p in shipped_studies().items()]
    rows += [("sampler", name, solver.summary) for name, solver in SAMPLERS.items()]
    rows += [("purifier", name, summary_of(name)) for name in PURIFIERS]
    rows += [("attack", name, attack.summary) for name, attack in ATTACKS.items()]
    rows += [("norm", name, norm.summary) for name, norm in NORMS.items()]
    rows += [("gradient", name, mode.summary) for name, mode in GRADIENTS.items()]
    rows += [("protocol", name, summary) for name, summary in PROTOCOLS.items()]
    show_table("Names", ("kind", "name", "description"), rows)
