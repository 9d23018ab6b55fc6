"""The commands that train a model. Each writes a training folder, which holds the `model`, and resumes from it."""

import pkgutil
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpure.activity import doing
from jaxpure.cli.console import say
from jaxpure.cli.flags import given, with_flags
from jaxpure.cli.help import Command, Group
from jaxpure.devices.start import start
from jaxpure.runs.progress import meter
from jaxpure.settings import declared
from jaxpure.storage.files import refuse_unwritable
from jaxpure.training import settings

train = typer.Typer(
    cls=Group, help="Train a classifier, a score model or the network of a purifier.", no_args_is_help=True
)

Out = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder to train in. Run the same command again to resume from it.")
]

# Each command's settings, and its function, which is imported only when the command runs.
_COMMANDS: dict[str, tuple[type[settings.Training], str]] = {
    "classifier": (settings.ClassifierTraining, "classifier:train_classifier"),
    "score": (settings.ScoreTraining, "score:train_score"),
    "disco": (settings.DiscoTraining, "restorer:train_restorer"),
    "oap": (settings.OAPTraining, "restorer:train_restorer"),
    "oap-guided": (settings.OAPGuidedTraining, "restorer:train_restorer"),
    "adbm": (settings.ADBMTraining, "bridge:train_adbm"),
    "adp": (settings.ADPTraining, "restorer:train_adp"),
    "ebm": (settings.EnergyTraining, "energy:train_energy"),
}


def _plot_losses(out: Path) -> None:
    from jaxpure.devices import hosts
    from jaxpure.report.loss import write_loss_plot
    from jaxpure.training.loop import read_losses

    if hosts.leads() and len(losses := read_losses(out)):
        write_loss_plot(out, losses)


def _add_command(name: str, kind: type[settings.Training], function: str) -> None:
    @train.command(name, cls=Command, help=kind.__doc__)
    @with_flags(declared(kind).values())
    def command(out: Out, **flags: Any) -> None:
        refuse_unwritable(out)
        training = kind(**given(flags))
        start(deterministic=training.deterministic, shared=True, in_torch=getattr(training, "in_torch", False))
        with meter("steps") as progress:
            train_in = pkgutil.resolve_name(f"jaxpure.training.{function}")
            with doing("Preparing the network and the images"):
                accuracy = train_in(training, out, progress)
            _plot_losses(out)
        if accuracy:
            say("Accuracy: {:.2%} [{:.2%}, {:.2%}] on {:,} images.".format(*accuracy.share, accuracy.images))
        say(f"Model: {(out / 'model').absolute()}")


for _name, _row in _COMMANDS.items():
    _add_command(_name, *_row)
