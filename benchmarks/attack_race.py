"""Robust accuracy against network calls, for several attacks on a chain of 20 steps.

Each attack runs as in `jaxpure evaluate`, but without the checks and the worst case, which would double the time. The
table gets a row for each attack and image. Run the same command again to resume. Several commands may add to one table
at the same time.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import parser
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.cost import attack_calls
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.run import open_evaluation
from jaxpure.evaluation.selection import Selector
from jaxpure.protocols import true_float32
from jaxpure.purifiers.cost import all_calls

CHAIN = {"sampler": "posterior", "horizons": 100, "draws": 5, "batch": 8}
_IMAGES_AT_ONCE = 16


def attack_and_score(plan: AttackPlan, data: Dataset) -> pd.DataFrame:
    """A row per image. The calls are the mean over these images, and include the attack's selection samples."""
    loop = AttackLoop(plan, data)
    progress = loop.run(loop.begin())
    scoring = Selector(plan.scorer(len(data)), stream=Stream.SCORING)
    scored = scoring.rate(data.ids, loop.images(progress.points, loop.all_rows), data.require_labels(), Spent())
    columns = {
        "attack": plan.combination.attack,
        "image": data.ids,
        "calls": attack_calls(plan, progress.spent, all_calls) / len(data),
        "accuracy": scored.correct,
        "margin": scored.margins.mean(0).round(3),
    }
    return pd.DataFrame(columns)


@true_float32()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "attacks", nargs="+", help="The attacks, each with its options, as in pgd:iterations=8:eot=1."
    )
    arguments.add_argument("--classifier", default="cifar10-resnet56")
    arguments.add_argument("--data", default="cifar10")
    arguments.add_argument("--images", type=int, default=32)
    arguments.add_argument("--offset", type=int, default=0)
    arguments.add_argument(
        "--stride", type=int, default=5, help="The chain's stride. A longer stride is cheaper, for tuning."
    )
    arguments.add_argument("--out", type=Path, default=Path("runs/attack-race.csv"))
    options = arguments.parse_args()
    flags = {name: getattr(options, name) for name in ("score", "classifier", "data", "images", "offset", "stride")}
    with tempfile.TemporaryDirectory() as folder:
        settings = parse_evaluation({}, CHAIN | flags | {"attack": options.attacks})
        job = open_evaluation(settings, Path(folder)).job
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for plan in job.plans:
        for start in range(0, len(job.data), _IMAGES_AT_ONCE):
            data, label = job.data[start : start + _IMAGES_AT_ONCE], plan.combination.attack
            if options.out.exists():
                finished = pd.read_csv(options.out).query("attack == @label").image
                data = data[np.flatnonzero(~np.isin(data.ids, finished))]
            if len(data):
                rows = attack_and_score(plan, data)
                rows.to_csv(options.out, mode="a", header=not options.out.exists(), index=False)
                print(
                    f"{label}: robust accuracy {rows.accuracy.mean():.1%} on {len(rows)} images, "
                    f"with {rows.calls[0]:,.0f} network calls per image"
                )


if __name__ == "__main__":
    main()
