"""The `jaxpure` command. Each subcommand imports JAX itself, so that `--help` is instant."""

import logging
import os
import re
import sys
from typing import Annotated, NoReturn

import typer

from jaxpure.cli import checks, doctor, models, purify, report, studies, train
from jaxpure.cli.signals import stopping_on_signals
from jaxpure.devices.cluster import cluster, sign_off
from jaxpure.errors import InputError, RunError, raised_by_user
from jaxpure.storage.download import cache_folder

_CALLED_BACK = re.compile(r"^RunError: (.*(?:\n  .*)?)", re.MULTILINE)
"""XLA passes on the error of a module that stays in PyTorch as text, after its traceback."""


app = typer.Typer(
    help="Diffusion-based adversarial purification in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(studies.demo)
app.command()(studies.run)
app.command()(studies.evaluate)
app.command()(studies.certify)
for _name, _command in studies.EXPERIMENT_COMMANDS.items():
    app.command(_name)(_command)
for _function in (report.report, purify.purify, models.convert, checks.parity, checks.bench, doctor.doctor):
    app.command()(_function)
app.command("list")(models.list_names)
app.add_typer(train.train, name="train")


def compile_cache() -> str:
    """Where compiled programs are kept."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))


@app.callback()
def _start(
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where host 0 listens. Not needed under Slurm or on TPUs.")
    ] = None,
    hosts: Annotated[int | None, typer.Option(min=1, help="The processes that share the job.")] = None,
    host_index: Annotated[int | None, typer.Option(min=0, help="Which of them this is, from 0.")] = None,
    host_timeout: Annotated[int, typer.Option(min=2, help="Seconds of silence after which a host is lost.")] = 100,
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
        _fail(f"Error: {error}. Finished work is kept; the same command goes on from it.", 1)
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
