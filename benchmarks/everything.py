"""Check, time and profile everything on this device in one call: `python -m benchmarks.everything --out DIR`.

It runs from a checkout that is not installed. With the default model it needs no download and no diffusers.
Each stage has its own process, and one that fails does not stop the others. Unless JAXPURE_CACHE is set, the cache is
in DIR, so the kernels that the doctor chooses reach no other run.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

STAGES = ("device_parity", "side_by_side", "fast_paths", "profile_step", "doctor")
STAGES += ("gain_cost", "attack_cost", "translated", "scaling")


def command(stage: str, arguments: argparse.Namespace) -> list[str]:
    score = ["--score", arguments.score]
    if stage == "doctor":
        return ["jaxpure", "doctor", "--out", str(arguments.out)]
    if stage == "fast_paths":
        return ["benchmarks.fast_paths", *score, "--data", arguments.data, "--classifier", arguments.classifier]
    if stage == "translated":
        return ["benchmarks.translated"]
    if stage == "scaling":
        return ["benchmarks.scaling", "--out", str(arguments.out / stage)]
    if stage == "side_by_side":
        return ["benchmarks.side_by_side", *score, "--out", str(arguments.out / stage)]
    return [f"benchmarks.{stage}", *score]


def run(words: list[str], log: Path) -> int:
    """Run a module, with each line of its output shown and logged at once, so that a time limit loses nothing."""
    start, streams = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with log.open("a", encoding="utf-8") as file, subprocess.Popen([sys.executable, "-um", *words], **streams) as child:

        def note(line: str) -> None:
            for stream in (file, sys.stdout):
                print(line, end="", file=stream, flush=True)

        note(f"== {' '.join(words)}\n")
        for line in child.stdout:
            note(line)
        note(f"-- status {child.wait()} after {time.monotonic() - start:.0f} s\n")
    return child.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--score", default="random-ddpmpp-deep")
    parser.add_argument("--data", default="demo-images")
    parser.add_argument("--classifier", default="demo-classifier")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("JAXPURE_CACHE", str(arguments.out / "cache"))

    failed = [stage for stage in arguments.stages if run(command(stage, arguments), arguments.out / "everything.log")]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
