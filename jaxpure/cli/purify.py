"""The command that purifies image files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import given, with_flags
from jaxpure.devices.start import start
from jaxpure.devices.stopping import stop_if_requested
from jaxpure.pictures.settings import PurifySettings
from jaxpure.runs.progress import meter
from jaxpure.settings import declared
from jaxpure.storage.files import refuse_unwritable

_SHOWN = 20


@with_flags(declared(PurifySettings).values())
def purify(
    inputs: Annotated[list[Path], typer.Argument(help="Image files, or folders of image files.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder to write the purified images into, as PNG files.")
    ],
    **flags: Any,
) -> None:
    """Purify your own image files.

    The command writes the purified images, and a sheet that shows images before and after purification.

    If you give a classifier, the command also reports each image's predicted class before and after purification.
    """
    from jaxpure.pictures.files import SHEET
    from jaxpure.pictures.purify import purify_pictures
    from jaxpure.report.sheet import write_purified

    refuse_unwritable(out)
    settings = PurifySettings(**given(flags))
    start(deterministic=settings.deterministic, in_torch=settings.in_torch)
    with meter("images") as progress:
        result = purify_pictures(inputs, out, settings, progress.begin)
        stop_if_requested()
        predictions = write_purified(out, result)
    if predictions is not None:
        title = f"Predicted classes of the first {_SHOWN} images" if len(predictions) > _SHOWN else "Predicted classes"
        show_table(title, predictions.columns, predictions.head(_SHOWN).itertuples(index=False))
    say(f"Purified images and {SHEET}: {out.absolute()}")
