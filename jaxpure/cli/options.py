"""Options that several commands share."""

from typing import Annotated, Any

import typer

Score = Annotated[str, typer.Option(metavar="MODEL", help="A name, checkpoint or converted folder.")]
Classifier = Annotated[str | None, typer.Option(metavar="MODEL", help="A classifier's name, checkpoint or folder.")]
Precision = Annotated[str, typer.Option(metavar="NAME", help="auto, float32, bfloat16 or float16.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Fixes all noise.")]
Mean = Annotated[str | None, typer.Option(metavar="LIST", help="A classifier's channel means, if not its family's.")]
Std = Annotated[str | None, typer.Option(metavar="LIST", help="Its channel deviations, if not its family's.")]
ImageSize = Annotated[int | None, typer.Option(min=1, help="The size it was trained at, if not its family's.")]
Fir = Annotated[bool | None, typer.Option(help="Whether an NCSN++ filters when it resamples.", show_default=False)]
HeadWidth = Annotated[int | None, typer.Option(min=1, help="An ADM's channels per attention head, if not 64.")]
Reference = Annotated[
    str | None, typer.Option(metavar="NAME", help="package.module:name, a function that returns a torch module.")
]


def normalization(mean: str | None, std: str | None) -> dict[str, Any]:
    """`--mean` and `--std` as overrides for a classifier."""
    from jaxpure.settings import convert

    given = {"mean": mean, "std": std}
    return {key: convert(key, text, tuple[float, ...]) for key, text in given.items() if text is not None}
