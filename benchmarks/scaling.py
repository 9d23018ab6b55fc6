"""Time and peak memory of whole commands at N images and at ten times N: `python -m benchmarks.scaling --out DIR`.

The default models cost almost nothing, so that the network does not hide the parts that could grow faster than the
number of images: planning, records and the report. A first run fills the compile cache and is not counted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

COMMANDS = {
    "trajectory": ["--horizons", "10", "--iterations", "2"],
    "evaluate": ["--attack", "pgd", "--horizons", "5", "--iterations", "2", "--eot", "1", "--draws", "2"],
}


def score(x: Any, s: Any) -> Any:
    """The score of unit Gaussian data."""
    return -x


def logits(x: Any) -> Any:
    """The brightest colour channel."""
    return x.mean((1, 2))


def timed(arguments: list[str]) -> dict[str, float]:
    """One command in a process of its own."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "jaxpure", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed.")
    return {
        "seconds": time.monotonic() - start,
        "processor_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mib": usage.ru_maxrss / 1024,
    }


def measure(command: list[str], count: int, folder: Path) -> list[dict[str, Any]]:
    """A run on a file of exactly this many random images, and then its report alone."""
    images = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=images, labels=images.mean((1, 2)).argmax(1))
    out = Path(tempfile.mkdtemp(dir=folder))
    run = timed([*command, "--data", str(folder / "images.npz"), "--images", str(count), "--out", str(out)])
    run |= {"chunk_seconds": json.loads((out / "run.json").read_text())["seconds"], "input_mib": images.nbytes / 2**20}
    records = sum(pd.read_parquet(path).memory_usage(deep=True).sum() for path in out.glob("records/*/*.parquet"))
    sizes = {"images": count, "records_mib": records / 2**20}
    report = timed(["report", str(out)])
    return [{"command": command[0]} | sizes | run, {"command": f"report of {command[0]}"} | sizes | report]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--score", default="benchmarks.scaling:score")
    parser.add_argument("--classifier", default="benchmarks.scaling:logits")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in COMMANDS.items():
            command = [name, *flags, "--score", options.score, "--classifier", options.classifier]
            _, of_few, of_many = (measure(command, options.images * n, Path(folder)) for n in (1, 1, 10))
            for small, large in zip(of_few, of_many, strict=True):
                rows += [small, large]
                ratios = [f"{key} x{large[key] / small[key]:.1f}" for key in small if key.endswith("seconds")]
                growth = [f"{key} {large[key] - small[key]:+.0f}" for key in small if key.endswith("mib")]
                print(small["command"], *ratios, *growth)
    options.out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).round(1).to_csv(options.out / "scaling.csv", index=False)


if __name__ == "__main__":
    main()
