"""Check and time this device, and run the study and an attack on it, offline and within a time limit.

The script runs from a checkout that is not installed. Each stage has its own process, and a stage that fails does not
stop the others. Three files in DIR are updated during the work: tables.md, results.zip and everything.log. Run the same
command again to resume from DIR/results.zip, or give a copy of that file with --resume.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import time_plan
from benchmarks.packed import RESULTS_BYTES, read_manifest
from benchmarks.results import ARCHIVE, DONE, FAILED, NOT_RUN, OUTPUT, PAGE, STOPPED, Results
from benchmarks.scripts import ROOT, run_script
from benchmarks.time_plan import CHECKS, EXTRAS, GROWING, MINUTES
from benchmarks.watched import run_module
from jaxpure.errors import InputError
from jaxpure.storage import files

STAGES = tuple(MINUTES)
_ENDING_SECONDS = 25.0
"""The end of a call, in which the last stage saves its work and the results are written."""
_PUBLISHING_SECONDS = 30.0
_COMPILING_SHARE = 0.7


def _minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--pack", type=Path, help="The file that benchmarks.pack made. The study and the attack need it.")
    add("--minutes", type=_minutes, help="The time limit of this call. Default: 20 with --pack, otherwise no limit.")
    add("--total-minutes", type=_minutes, help="The time limit of all calls together, which the stages share.")
    add("--resume", type=Path, metavar="FILE", help=f"The {ARCHIVE} of an earlier call, if DIR has none.")
    add("--stages", nargs="+", choices=STAGES, help="Run only these stages, even if they failed before.")
    add("--tiny", action="store_true", help="Rehearse the study and the attack with a few steps on two images.")
    add("--score", default="random-ddpmpp-deep", help="The score model to check and time.")
    add("--data", default="demo-images", help="The images for the fast_paths stage.")
    add("--classifier", default="demo-classifier", help="The classifier for the fast_paths stage.")
    arguments = parser.parse_args()
    if not arguments.pack and (needy := [name for name in arguments.stages or () if name in GROWING]):
        parser.error(f"the stage {needy[0]} needs --pack")
    arguments.minutes = arguments.minutes or arguments.total_minutes or (20 if arguments.pack else math.inf)
    return arguments


class Call:
    """One call of the command, which began at `begun`. `unpacked` is where the pack's content goes."""

    def __init__(self, arguments: argparse.Namespace, results: Results, unpacked: Path, begun: float) -> None:
        self.arguments, self.results, self.unpacked = arguments, results, unpacked
        default = CHECKS | (GROWING if arguments.pack else EXTRAS)
        self.stages = {name: results.state(name) for name in STAGES if name in (arguments.stages or default)}
        self.ending = min(_ENDING_SECONDS, 60 * arguments.minutes / 5)
        self.deadline = begun + 60 * arguments.minutes - self.ending
        self.is_interrupted = False
        self._published = begun

    def say(self, line: str) -> None:
        """Show a line, and add it to the log."""
        with (self.arguments.out / "everything.log").open("a", encoding="utf-8") as log:
            for stream in (log, sys.stdout):
                print(line.rstrip("\n"), file=stream, flush=True)

    def _words(self, stage: str, seconds: float) -> list[str]:
        """The module and the flags that run a stage in about this many seconds."""
        given = self.arguments
        score, out = ["--score", given.score], ["--out", str(self.results.folder / stage)]
        if stage in GROWING:
            pack = ["--pack", str(given.pack), "--unpacked", str(self.unpacked)]
            return ["benchmarks.growing", stage, *pack, *out, "--seconds", f"{seconds:.0f}", *["--tiny"] * given.tiny]
        if stage == "doctor":
            return ["jaxpure", "doctor", *out]
        timed = ["--tasks", "sample", "gradient", "latency"] if given.pack else []
        timed += ["--compile-seconds", f"{_COMPILING_SHARE * seconds:.0f}"] if math.isfinite(seconds) else []
        flags = {
            "device_parity": [*score, *out],
            "side_by_side": [*score, *out, *timed],
            "profile_step": [*score, *out],
            "fast_paths": [*score, "--data", given.data, "--classifier", given.classifier],
            "translated": [],
            "scaling": out,
        }
        return [f"benchmarks.{stage}", *flags.get(stage, score)]

    def _environment(self) -> dict[str, str]:
        """The doctor's choice of kernels stays with the results. Compiled programs are too large to archive."""
        compiled = Path(os.environ.get("JAXPURE_CACHE") or ROOT / "runs", "compiled")
        defaults = {"JAXPURE_CACHE": str(self.results.folder / "cache"), "JAX_COMPILATION_CACHE_DIR": str(compiled)}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        return defaults | os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}

    def _publish(self) -> None:
        self.results.publish(self.arguments.out)
        self._published = time.monotonic()

    def _run_stage(self, stage: str, seconds: float) -> None:
        state, started = self.stages[stage], time.monotonic()
        output, spent_before = self.results.folder / stage / OUTPUT, state.seconds
        files.write_text(output, "")

        def show(line: str) -> None:
            self.say(line)
            with output.open("a", encoding="utf-8") as file:
                file.write(line)

        def goes_on() -> bool:
            now = time.monotonic()
            state.seconds, state.last_seconds = spent_before + now - started, now - started
            if now > self._published + _PUBLISHING_SECONDS:
                self._publish()
            return now < self.deadline and not self.is_interrupted

        words, state.status = self._words(stage, seconds), STOPPED
        self.say(f"== {' '.join(words)}")
        status = run_module(words, self._environment(), show, goes_on, 0.8 * self.ending)
        if status is not None:
            state.status = FAILED if status else DONE
        elif stage in GROWING and self.results.has_tables(stage) and state.last_seconds >= seconds - 1:
            state.status = DONE  # It has had its share.
        self.say(f"-- {stage}: {state.status} after {time.monotonic() - started:.0f} s")
        self._publish()

    def _later_seconds(self) -> float:
        """Count this call's time limit toward the total, and return what that leaves for later calls."""
        if not (total := self.arguments.total_minutes):
            return 0.0
        self.results.minutes_given += min(self.arguments.minutes, total)
        return max(0.0, 60 * (total - self.results.minutes_given) - self.ending)

    def run(self) -> None:
        """Run the stages that are due, in their order, while time is left."""
        if time_plan.begin_plan(self.stages):
            self.results.minutes_given = 0.0
            self.say("Every stage has had its share of the time. This call adds horizons and images.")
        later, is_named, tried = self._later_seconds(), bool(self.arguments.stages), set()
        self._publish()
        while (call_left := self.deadline - time.monotonic()) > 0 and not self.is_interrupted:
            due = [
                name
                for name, state in self.stages.items()
                if name not in tried and time_plan.is_due(name, state, call_left, is_named=is_named)
            ]
            if not due:
                return
            stage, usual = due[0], 60 * MINUTES[due[0]]
            if tried and call_left < usual < later:
                return  # A later call has time for it, and would have to compile it again.
            seconds = time_plan.share(due, call_left + later, self.stages[stage].seconds)
            self._run_stage(stage, seconds if stage in GROWING else min(call_left, max(seconds, usual)))
            tried.add(stage)

    def report(self) -> None:
        """Say what there is and what is left, and end with status 1 if a stage has failed in any call."""
        out = self.arguments.out
        self.say(f"Tables: {(out / PAGE).absolute()}")
        if left := [name for name, state in self.stages.items() if state.status in (NOT_RUN, STOPPED)]:
            self.say(f"Not finished: {', '.join(left)}. Run the same command again to resume from {out / ARCHIVE}.")
        if any(self.stages[name].status == STOPPED and name not in GROWING for name in left):
            self.say("A stopped check restarts when a call has more time for it, or when --stages names it.")
        if (size := (out / ARCHIVE).stat().st_size) > RESULTS_BYTES:
            self.say(f"{ARCHIVE} is {size / 2**20:.1f} MiB, which is more than the space that a pack reserves for it.")
        if failed := [name for name, state in self.stages.items() if state.status == FAILED]:
            sys.exit(f"Failed: {', '.join(failed)}")
        if self.is_interrupted:
            sys.exit("Stopped.")


def main() -> None:
    begun, arguments = time.monotonic(), _arguments()
    if arguments.pack:
        read_manifest(arguments.pack)
    if arguments.out.is_file():
        raise InputError(f"{arguments.out} is a file. Give --out a folder.")
    identity = {"pack": arguments.pack and files.sha256(arguments.pack), "tiny": arguments.tiny}
    identity |= {name: getattr(arguments, name) for name in ("score", "data", "classifier")}
    with files.exclusive(arguments.out), tempfile.TemporaryDirectory() as folder:
        archive = arguments.out / ARCHIVE if (arguments.out / ARCHIVE).exists() else arguments.resume
        call = Call(arguments, Results(Path(folder, "results"), identity, archive), Path(folder, "pack"), begun)

        def interrupt(*_: object) -> None:
            call.is_interrupted = True

        earlier = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            call.run()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        call.report()


if __name__ == "__main__":
    run_script(main)
