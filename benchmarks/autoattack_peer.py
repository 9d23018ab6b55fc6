"""Compare jaxpure's AutoAttack, and each of its components, with pyautoattack: the images broken, and the time.

    taskset -c 0 python -m benchmarks.autoattack_peer --classifier resnet20-12fca82f.th --data cifar10 --out runs/peer

The result of each library and attack is kept in --out, so the comparison can be spread over several commands. Times
are processor times and include compilation. Pin the process to one core, so that waiting threads do not count as work.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxpure
from jaxpure.data.loading import load_data
from jaxpure.intervals import mcnemar
from jaxpure.models.adapters import predict_all

ATTACKS = ("apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square", "autoattack")


def theirs(classifier: str, attack: str, images: np.ndarray, labels: np.ndarray, budget: float) -> np.ndarray:
    """pyautoattack's attacked images, with the standard suite's settings for every component."""
    import torch
    from pyautoattack import AutoAttack

    from benchmarks.torch_resnet import FoldedResNet

    torch.set_num_threads(1)
    suite = AutoAttack(FoldedResNet(Path(classifier)).eval(), eps=budget, norm="Linf", seed=0, version="standard")
    if attack != "autoattack":
        suite.attacks_to_run = [attack]
    x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    return suite.run_standard_evaluation(x, y, batch_size=32)[0].permute(0, 2, 3, 1).numpy()


def ours(classifier: str, attack: str, images: np.ndarray, labels: np.ndarray, budget: float) -> np.ndarray:
    """jaxpure's attacked images."""
    logits = jaxpure.load_classifier(classifier)
    return jaxpure.evaluate(None, logits, images, labels, attack=attack, budget=budget).attacked[
        "none", attack, "exact"
    ]


SIDES = {"pyautoattack": theirs, "jaxpure": ours}


def compare(out: Path) -> pd.DataFrame:
    """A row for each attack that both sides have finished."""
    rows = []
    for attack in ATTACKS:
        if all((out / f"{side}-{attack}.npz").exists() for side in SIDES):
            peer, own = (np.load(out / f"{side}-{attack}.npz") for side in SIDES)
            rows.append(
                {
                    "attack": attack,
                    "images": len(own["robust"]),
                    "robust_jaxpure": own["robust"].mean(),
                    "robust_pyautoattack": peer["robust"].mean(),
                    "agreement": (own["robust"] == peer["robust"]).mean(),
                    "p_equal": mcnemar(own["robust"], peer["robust"]),
                    "seconds_jaxpure": round(float(own["seconds"]), 1),
                    "seconds_pyautoattack": round(float(peer["seconds"]), 1),
                }
            )
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--classifier", "--data", "--out"):
        parser.add_argument(name, required=True)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--budget", type=float, default=1 / 255)
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=ATTACKS)
    options = parser.parse_args()
    out, data = Path(options.out), load_data(options.data).select(options.images)
    out.mkdir(parents=True, exist_ok=True)
    images, labels, logits = data.floats(), data.require_labels(), jaxpure.load_classifier(options.classifier)
    for attack in options.attacks:
        for side in options.sides:
            if not (path := out / f"{side}-{attack}.npz").exists():
                start = time.process_time()
                attacked = SIDES[side](options.classifier, attack, images, labels, options.budget)
                seconds = time.process_time() - start
                if np.abs(attacked - images).max() > options.budget + 1e-6:
                    raise SystemExit(f"{side}'s {attack} made a perturbation that exceeds the budget.")
                np.savez(path, robust=predict_all(logits, attacked) == labels, seconds=seconds)
    table = compare(out)
    table.to_csv(out / "autoattack_peer.csv", index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
