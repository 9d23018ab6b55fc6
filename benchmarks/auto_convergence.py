"""Whether a long PGD attack with exact gradients breaks the images that survive the auto attack, on a 5-step chain.

PGD uses 15,000 network calls per image, and the auto attack about 5,000. No image's result depends on the others, so
--offset and --images can divide the work. Run the same command again to resume.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxpure
from benchmarks.common import parser

CHAIN = {"sampler": "posterior", "horizons": 100, "stride": 20, "draws": 20}
AUTO = {"attack": "auto", "iterations": 100, "eot": 4}
PGD = {"attack": "pgd", "iterations": 200, "eot": 5}


def accuracies(records: pd.DataFrame, side: str) -> np.ndarray:
    """For each image, the share of noise samples on which it is correctly classified."""
    return (np.stack(records[side].tolist()) == records.label.to_numpy()[:, None]).mean(1)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--classifier", default="cifar10-resnet56")
    arguments.add_argument("--data", default="cifar10")
    arguments.add_argument("--images", type=int, default=16)
    arguments.add_argument("--offset", type=int, default=0)
    arguments.add_argument("--out", type=Path, default=Path("runs/auto-convergence"))
    options = arguments.parse_args()
    shared = CHAIN | {"score": options.score, "classifier": options.classifier, "data": options.data}

    folder = options.out / f"auto-from-{options.offset}"
    auto = jaxpure.run("evaluate", folder, **shared, **AUTO, images=options.images, offset=options.offset)
    images = auto.records("evaluate")
    calls = np.concatenate([np.load(path)["race.calls"] for path in sorted(folder.glob("attacked/*/*.npz"))])
    table = images[["image", "broken_by", "gradients"]].assign(
        clean=accuracies(images, "clean"),
        auto=accuracies(images, "robust"),
        gradient_calls=np.where(calls > 0, calls, np.nan),  # An image that the race broke has no count.
        pgd=np.nan,
    )
    for row in table.index[table.auto >= 0.5]:
        image = int(table.image[row])
        result = jaxpure.run("evaluate", options.out / f"pgd-{image}", **shared, **PGD, images=1, offset=image)
        table.loc[row, "pgd"] = accuracies(result.records("evaluate"), "robust").item()
    table.to_csv(options.out / f"convergence-from-{options.offset}.csv", index=False)
    print(table.to_string(index=False))
    print(
        "Network calls of the auto attack per image, including selection samples: "
        f"{auto.table('evaluate_cost').attack_calls[0]:,.0f}"
    )
    print(
        f"PGD breaks {(table.pgd < 0.5).sum()} of the {(table.auto >= 0.5).sum()} images that survive the auto attack."
    )


if __name__ == "__main__":
    main()
