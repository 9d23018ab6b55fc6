"""The `jaxpure` command. Each subcommand imports JAX itself, so that `--help` is instant."""

import logging
import os
import re
import sys
from typing import Annotated, Any, NoReturn

import typer

from jaxpure.cli import checks, doctor, models, purify, report, studies, train
from jaxpure.cli.help import Command, Group
from jaxpure.cli.signals import stopping_on_signals
from jaxpure.devices.cluster import cluster, sign_off
from jaxpure.errors import InputError, RunError, raised_by_user
from jaxpure.storage.download import cache_folder

_CALLED_BACK = re.compile(r"^RunError: (.*(?:\n  .*)?)", re.MULTILINE)
"""XLA passes on the error of a module that stays in PyTorch as text, after its traceback."""


app = typer.Typer(
    cls=Group,
    help="Diffusion-based adversarial purification in JAX. 'jaxpure demo' shows what it does, and 'jaxpure evaluate' "
    "measures the robust accuracy of a defence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, dict[str, Any]] = {
    "Evaluating a defence": {
        "demo": studies.demo,
        "evaluate": studies.evaluate,
        "certify": studies.certify,
        "purify": purify.purify,
        "run": studies.run,
        "report": report.report,
        "list": models.list_names,
    },
    "Measuring amplification": studies.EXPERIMENT_COMMANDS,
    "Models and devices": {
        "convert": models.convert,
        "parity": checks.parity,
        "bench": checks.bench,
        "doctor": doctor.doctor,
    },
}
for _heading, _commands in _COMMANDS.items():
    for _name, _command in _commands.items():
        app.command(_name, cls=Command, rich_help_panel=_heading)(_command)
app.add_typer(train.train, name="train", rich_help_panel="Models and devices")


def compile_cache() -> str:
    """The folder in which compiled programs are cached."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))


_COORDINATOR = "For a job on several hosts, the address at which host 0 listens. Slurm and TPUs do not need it."
_HOSTS = "The number of processes that share the job."
_HOST_INDEX = "This process's index among those that share the job, counted from 0."
_HOST_TIMEOUT = "The time without an answer after which another host counts as lost."


@app.callback()
def _start(
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=_COORDINATOR)] = None,
    hosts: Annotated[int | None, typer.Option(min=1, metavar="N", help=_HOSTS)] = None,
    host_index: Annotated[int | None, typer.Option(min=0, metavar="N", help=_HOST_INDEX)] = None,
    host_timeout: Annotated[int, typer.Option(min=2, metavar="SECONDS", help=_HOST_TIMEOUT)] = 100,
) -> None:
    cluster.coordinator, cluster.hosts, cluster.index, cluster.timeout = coordinator, hosts, host_index, host_timeout
    # Set before JAX is imported, and here alone: the library never changes its callers' JAX settings.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compile_cache()


def _unraisable(event: "sys.UnraisableHookArgs") -> None:
    """After one write of Orbax's has failed, each of its others reports that nobody waits for it."""
    if "Event loop is closed" not in str(event.exc_value):
        sys.__unraisablehook__(event)


def _fail(message: object, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if cluster.joined:
        sign_off()
        os._exit(status)  # An orderly exit would wait for hosts that are waiting for this one.
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. The exit status is 0, 2 for bad input, or 1 for any other failure."""
    handler, log = logging.StreamHandler(), logging.getLogger("jaxpure")
    log.addHandler(handler)
    log.propagate = False
    level = log.level
    log.setLevel(logging.INFO)
    for name in ("absl", "jax._src.callback"):  # Orbax and JAX log, with a traceback, errors that they also raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unraisable
    try:
        with stopping_on_signals():
            app(arguments, prog_name="jaxpure")
    except InputError as error:
        _fail(f"Error: {error}", 2)
    except RunError as error:
        _fail(f"Error: {error}", 1)
    except OSError as error:
        _fail(f"Error: {error}. The work that was finished is saved. Run the same command again to resume.", 1)
    except Exception as error:
        from jaxpure.devices.memory import out_of_memory

        if out_of_memory(error):
            _fail(f"Error: The device is out of memory. Is another process using it? {str(error).splitlines()[0]}", 1)
        if called_back := _CALLED_BACK.search(str(error)):
            _fail(f"Error: {called_back[1].strip()}", 1)
        if cause := raised_by_user(error):
            _fail(f"Error: {cause}", 1)
        raise
    finally:
        sign_off()
        log.removeHandler(handler)
        log.propagate = True
        log.setLevel(level)
