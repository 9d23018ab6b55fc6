"""One small job of each kind, and how to compare what they leave."""

import numpy as np
import pandas as pd

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import variables
from jaxpure.evaluation.image_scores import COMBINATION
from jaxpure.evaluation.verdicts import checks_table
from jaxpure.runs.folder import RunFolder
from tests.support import flags, tiny_score_file

STUDY = """
horizons = 10
control_images = 2
[trajectory]
[injection]
epsilons = 0.01
positions = [0.2, 0.5, 0.8]
[sensitivity]
worst_at = 0.5
lanczos = 2
"""


def command(kind, toy, folder):
    """No number of devices divides its 11 images."""
    if kind == "study":
        (folder / "study.toml").write_text(STUDY)
        return ["run", folder / "study.toml", *flags(toy), "--images", 11, "--batch", 2]
    if kind == "attack":
        settings = {"attack": "apgd-ce", "horizons": 5, "iterations": 6, "eot": 2, "draws": 2, "budget": 0.012}
        return ["evaluate", *flags(toy | settings), "--gradient", "exact,classifier", "--images", 11, "--batch", 2]
    if kind == "sweep":
        settings = {"purifier": "tests.purifiers.own:dda", "horizons": 3, "iterations": 4, "eot": 2, "draws": 2}
        settings |= {"attack": "pgd,tests.evaluation.test_outside_attacks:fgsm", "budget": "0.015,0.02", "seed": "0,1"}
        return ["evaluate", *flags(toy | settings), "--images", 11, "--batch", 2]
    if kind == "auto":
        settings = {"purifier": "tests.support:noisy", "iterations": 20, "eot": 2, "draws": 2, "budget": 0.005}
        return ["evaluate", *flags(toy | settings), "--images", 11, "--batch", 2]
    if kind == "certificate":
        return ["certify", *flags(toy), "--sigmas", "0.1,0.5", "--samples", 200, "--images", 11, "--batch", 3]
    if kind == "training":
        settings = {"data": toy["data"], "width": 4, "blocks": 1, "hidden": 4, "steps": 20, "batch": 12}
        return ["train", "adp", *flags(settings), "--noise", 0.2, "--learning-rate", 1e-3]
    return ["convert", tiny_score_file()]


def finished(out):
    """The folders of finished chunks, or of checkpoints."""
    return sorted(out.glob("records/[0-9]*")) or sorted(
        (path for path in out.glob("checkpoints/*") if path.name.isdigit()), key=lambda path: int(path.name)
    )


def results(folder):
    """Everything but times, in an order that does not depend on the chunks."""
    if not (folder / "run.json").exists():
        return {name: np.asarray(value.get_value()) for name, value in variables(open_model(folder).network).items()}
    records = RunFolder(folder).records()
    records.pop("evaluate_cost", None)
    if "evaluate_checks" in records:  # A resumed run may check later survivors too, and rate an attack twice.
        records["evaluate_checks"] = checks_table(records["evaluate"], records["evaluate_checks"]).astype(
            {"passed": str}
        )
    if "evaluate_ratings" in records:
        records["evaluate_ratings"] = records["evaluate_ratings"].drop_duplicates([*COMBINATION, "image"])
    if "evaluate_curve" in records:
        curve = records["evaluate_curve"]
        records["evaluate_curve"] = (
            curve.groupby(["gradient", "budget", "seed", "iteration"])[["right", "images"]].sum().reset_index()
        )
    keys = ("attack", "gradient", "budget", "seed", "sigma", "iteration", "image", "coupling", "side", "q", "t", "band")
    keys += ("check",)
    return {
        name: table.sort_values([key for key in keys if key in table], kind="stable", ignore_index=True)
        for name, table in records.items()
    }


def assert_same(first, second, *, exactly=False):
    first, second = results(first), results(second)
    assert first.keys() == second.keys()
    for name, value in first.items():
        if isinstance(value, pd.DataFrame):
            pd.testing.assert_frame_equal(value, second[name], check_exact=exactly, **({} if exactly else _ROUNDING))
        else:
            np.testing.assert_allclose(value, second[name], **({"rtol": 0} if exactly else _ROUNDING))


_ROUNDING = {"rtol": 1e-3, "atol": 1e-5}
