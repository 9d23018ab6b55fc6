"""Commands in real processes. They fork from one that has imported everything."""

import multiprocessing
import os
import signal
import socket
import time
import types

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["tests.support", "jaxpure.cli.main", "jaxpure.study.run", "jaxpure.evaluation.run", "jaxpure.report.build"]
    + ["jaxpure.training.restorer", "jaxpure.training.pairs"]
)


def _child(arguments, log, devices, environment, prepare):
    import jax

    from jaxpure.cli.main import main

    with open(log, "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.update(environment)
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", True)  # Toy programs take longer to compile than to run.
    for function in prepare:
        function()
    try:
        main(arguments)
    finally:
        jax.distributed.shutdown()  # A forked child leaves without running the exit handlers that would.


def without_report():
    """Drawing takes longer than a toy run, and has tests of its own."""
    from jaxpure.cli import studies, train

    studies._written_report = train._plot_losses = lambda folder: None


class Command:
    """A running `jaxpure` command. Its log and its downloads are under `folder`."""

    folder = None

    def __init__(self, *arguments, devices=1, environment=None, prepare=()):
        self.log = self.folder / f"{time.time_ns()}.log"
        self.log.touch()
        environment = {"JAXPURE_CACHE": str(self.folder)} | (environment or {})
        job = ([str(argument) for argument in arguments], self.log, devices, environment, (without_report, *prepare))
        self.process = _context.Process(target=_child, args=job, daemon=True)
        self.process.start()

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while self.process.is_alive() and not condition():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.002)
        return self

    def wait_until_logged(self, text):
        deadline = time.monotonic() + 10
        while text not in self.log.read_text():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)

    def send(self, number=signal.SIGKILL):
        if self.process.is_alive():
            os.kill(self.process.pid, number)
        return self.end()

    def end(self):
        self.wait_for(lambda: False)
        return types.SimpleNamespace(status=self.process.exitcode, output=self.log.read_text())

    def succeed(self):
        result = self.end()
        assert result.status == 0, result.output
        return result.output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def on_two_hosts(*arguments, **options):
    cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--hosts", 2, "--host-timeout", 6]
    return [Command(*cluster, "--host-index", index, *arguments, **options) for index in (0, 1)]
