"""Check, time and profile everything on this device in one call: `python -m benchmarks.everything --out DIR`.

It runs from a checkout that is not installed. With the default model it needs no download and no diffusers.
Each stage has its own process, and one that fails does not stop the others.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

STAGES = ("device_parity", "sample", "latency", "fast_paths", "profile_step", "gradient", "injection", "gain_cost")
STAGES += ("attack_cost", "scaling")


def command(stage: str, arguments: argparse.Namespace) -> list[str]:
    score = ["--score", arguments.score]
    if stage == "fast_paths":
        return ["benchmarks.fast_paths", *score, "--data", arguments.data, "--classifier", arguments.classifier]
    if stage == "scaling":
        return ["benchmarks.scaling", "--out", str(arguments.out / stage)]
    if stage in ("sample", "latency", "gradient", "injection"):
        return ["jaxpure", "bench", *score, "--against", "torch", "--tasks", stage, "--out", str(arguments.out / stage)]
    return [f"benchmarks.{stage}", *score]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--score", default="random-ddpmpp-deep")
    parser.add_argument("--data", default="demo-images")
    parser.add_argument("--classifier", default="demo-classifier")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    failed = []
    with (arguments.out / "everything.log").open("a", encoding="utf-8") as log:
        for stage in arguments.stages:
            start = time.monotonic()
            done = subprocess.run(
                [sys.executable, "-m", *command(stage, arguments)],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            failed += [stage] if done.returncode else []
            for stream in (log, sys.stdout):
                print(f"== {stage}: {time.monotonic() - start:.0f} s\n{done.stdout}", file=stream, flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
