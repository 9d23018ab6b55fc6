"""Time a whole `evaluate` of one iteration with warm caches, alternately in this checkout and in another.

python -m benchmarks.start_up ../release --classifier resnet20-12fca82f.th --data cifar10_test.npz

Both checkouts run under this Python, each with its own cache. First build the other checkout's CPU kernel in place.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
COMMANDS = {
    "classifier": "--purifier none --images 1 --step 8/255",
    "diffusion": "--images 1 --step 8/255 --horizons 2 --eot 1 --draws 1",
    "survivors": "--purifier none --images 8",
}
"""In the first two, one long step breaks the image, so nearly all is start-up. In the third the checks run as well."""
_UNSET = ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "PYTHONDONTWRITEBYTECODE")


class Timing(NamedTuple):
    """The seconds of one command by the clock and on the processor, its peak memory, and the kernels that it used."""

    wall: float
    processor: float
    peak_mib: float
    kernels: list[str]


def timed(checkout: Path, flags: list[str], cache: Path) -> Timing:
    """Run the checkout's `evaluate` into a new folder."""
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    environment |= {"PYTHONPATH": str(checkout), "JAXPURE_CACHE": str(cache)}
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        command, began = [sys.executable, "-m", "jaxpure", "evaluate", *flags, "--out", out], time.perf_counter()
        with subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        if status:
            log.seek(0)
            sys.exit(f"The command failed in {checkout}:\n{log.read()}")
        kernels = json.loads(Path(out, "run.json").read_text(encoding="utf-8"))["kernels"]
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Timing(wall, usage.ru_utime + usage.ru_stime, peak_mib, kernels)


def compared(checkouts: dict[str, Path], flags: list[str], caches: Path, turns: int) -> dict[str, list[Timing]]:
    """Each checkout's timings, after one command that fills its cache."""
    timings: dict[str, list[Timing]] = {side: [] for side in checkouts}
    for _ in range(1 + turns):
        for side, checkout in checkouts.items():
            timings[side].append(timed(checkout, flags, caches / side))
    ours, theirs = (own[0].kernels for own in timings.values())
    if ours != theirs:
        print(f"The checkouts use different kernels: {ours} and {theirs}.", file=sys.stderr)
    return {side: own[1:] for side, own in timings.items()}


def _absolute(source: str) -> str:
    """Each command runs in its checkout, so a path must not be relative. A name stays as it is."""
    return os.path.abspath(source) if os.path.exists(source) else source


def main() -> None:
    """Print the medians of each command, and this checkout's over the other's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="The checkout to compare with.")
    parser.add_argument("--classifier", type=_absolute, required=True)
    parser.add_argument("--data", type=_absolute, default="cifar10")
    parser.add_argument("--score", type=_absolute, default="ddpm-cifar10")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--caches", type=Path, help="Keep the two caches here. Default: a temporary folder.")
    arguments = parser.parse_args()
    checkouts = {"this": ROOT.absolute(), "other": arguments.other.absolute()}
    shared = ["--attack", "pgd", "--iterations", "1", "--score", arguments.score]
    shared += ["--classifier", arguments.classifier, "--data", arguments.data]
    print("| Command | Measure | This checkout | The other | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        caches = (arguments.caches or Path(temporary)).absolute()
        for name in arguments.commands:
            timings = compared(checkouts, [*shared, *COMMANDS[name].split()], caches, arguments.turns)
            for field, title in (("wall", "Wall clock, s"), ("processor", "Processor, s"), ("peak_mib", "Peak MiB")):
                ours, theirs = (statistics.median(getattr(each, field) for each in own) for own in timings.values())
                print(f"| {name} | {title} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
