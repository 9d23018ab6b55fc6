"""The audit of eight published purifiers: the auto attack and the authors' own attack, under one cap on calls.

    python -m experiments.audit --classifier resnet56-4bfd9763.th             # all purifiers
    python -m experiments.audit --classifier resnet56-4bfd9763.th --only lm   # one of them

Each evaluation has its own run folder and resumes there, so several purifiers can run side by side. The
results go to experiments/leaderboard.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import jaxpure
from jaxpure.api.results import Result
from jaxpure.evaluation.image_scores import image_scores
from jaxpure.intervals import holm, paired_p, share_difference
from jaxpure.report.leaderboard.boards import build_leaderboard
from jaxpure.report.text import write_csv

RESULTS = Path(__file__).parent / "leaderboard"
SIZES = ("--images", "32", "--draws", "5", "--max-calls", "1200")
_OF_EACH_ATTACK = ("attack", "gradient", "iterations", "eot", "attack_calls", "robust", "robust_low", "robust_high")
_OF_EACH_ATTACK += ("failed_checks",)


class Audited(NamedTuple):
    """A purifier as it is evaluated, with the attack and the gradient mode of its authors' evaluation."""

    purifier: str
    attack: str
    gradient: str


AUDITED = {
    "diffpure": Audited("DiffPure (shortened)=diffpure:stride=5", "autoattack-rand", "adjoint"),
    "gdmp": Audited("GDMP (shortened)=gdmp:sampler=posterior:stride=9", "pgd", "classifier"),
    "lm": Audited("Likelihood maximisation=lm", "pgd", "bpda"),
    "scoreopt": Audited("ScoreOpt-O=scoreopt", "pgd", "classifier"),
    "mimic": Audited("MimicDiffusion (shortened)=mimic:stride=25", "pgd", "surrogate"),
    "freqpure": Audited("FreqPure=freqpure", "pgd", "surrogate"),
    "oap-guided": Audited("OAP-guided (shortened)=oap-guided:sampler=posterior:stride=10", "pgd", "classifier"),
    "dual-path": Audited("Dual path (shortened)=dual-path:side=8:sampler=posterior:stride=10", "pgd", "bpda"),
}


def evaluate(name: str, inputs: list[str], runs: Path) -> None:
    """Run both attacks on one purifier. In one folder, the ratings for their worst case would cost more than both."""
    audited = AUDITED[name]
    attacks = {
        "auto": ["--protocol", "standard"],
        "authors": ["--attack", audited.attack, "--gradient", audited.gradient],
    }
    for folder, flags in attacks.items():
        own = ["--purifier", audited.purifier, *flags, "--out", str(runs / folder / name)]
        subprocess.run([sys.executable, "-m", "jaxpure", "evaluate", *inputs, *SIZES, *own], check=True)


def _image_accuracies(run: Result) -> pd.Series:
    return image_scores(run.records("evaluate"))["robust", "mean"]


def summary_of(name: str, runs: Path) -> dict[str, Any]:
    """Both attacks' results on one purifier, and their difference on the same images."""
    ours, theirs = (jaxpure.load_run(runs / folder / name) for folder in ("auto", "authors"))
    row = ours.table("evaluate_paper").iloc[0][["purifier", "images", "clean", "clean_low", "clean_high"]].to_dict()
    row |= {"defence_calls": ours.table("evaluate_cost").defence_calls[0]}
    for prefix, run in (("auto", ours), ("authors", theirs)):
        result = run.table("evaluate_paper").iloc[0].to_dict() | run.table("evaluate_cost").iloc[0].to_dict()
        row |= {f"{prefix}_{column}": result[column] for column in _OF_EACH_ATTACK}
    difference = (_image_accuracies(theirs) - _image_accuracies(ours)).to_numpy()
    return row | share_difference(difference).columns("authors_minus_auto") | {"p": paired_p(difference)}


def write_results(name: str, runs: Path) -> None:
    """Replace the purifier's entry and its row in the table of both attacks, and draw the leaderboard again."""
    RESULTS.mkdir(exist_ok=True)
    shutil.copy(runs / "auto" / name / "leaderboard.json", RESULTS / f"{name}.json")
    build_leaderboard([RESULTS], RESULTS)
    path = RESULTS / "attacks.csv"
    rows = {row["name"]: row for row in pd.read_csv(path).to_dict("records")} if path.exists() else {}
    rows[name] = {"name": name, **summary_of(name, runs)}
    table = pd.DataFrame(rows[each] for each in AUDITED if each in rows)
    write_csv(path, table.assign(p_holm=holm(table.p.to_numpy())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classifier", required=True)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--only", choices=AUDITED, help="Evaluate this purifier alone.")
    parser.add_argument("--runs", type=Path, default=Path("runs/audit"), help="The folder for the run folders.")
    given = parser.parse_args()
    for name in [given.only] if given.only else AUDITED:
        evaluate(name, ["--classifier", f"ResNet-56={given.classifier}", "--data", given.data], given.runs)
        write_results(name, given.runs)


if __name__ == "__main__":
    main()
