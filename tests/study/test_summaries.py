import numpy as np
import pandas as pd
import pytest

from jaxpure.report.details import details
from jaxpure.report.published import Published
from jaxpure.report.study_findings import study_findings
from jaxpure.study.summaries import summarize


def predictions(clean, **columns):
    common = {"coupling": "shared", "horizon": 200, "label": 1, "input_clean": 1, "input_attacked": 0, "attacked": 1}
    return pd.DataFrame({"image": np.arange(len(clean)), "clean": clean} | common | columns)


def test_damage_counts_only_images_that_were_right():
    records = predictions([1, 0, 0, 1, 0], input_clean=[1, 1, 0, 0, 1], attacked=[1, 1, 1, 0, 0])
    row = summarize({"horizon": records})["horizon"].iloc[0]
    assert (row.damage, row.damage_images, row.clean, row.attacked, row.both) == (2 / 3, 3, 0.4, 0.6, 0.2)


def test_only_large_paired_differences_survive_twelve_comparisons():
    def setting(alpha, steps, gained):
        return predictions((np.arange(100) < 50 + gained).astype(int), alpha=alpha, steps=steps)

    gained = {1: 20, 2: 7}  # 7 of 7 changes has p = 0.016 alone
    records = pd.concat([setting(1.0, 0, 0), *(setting(0.5, k, gained.get(k, 0)) for k in range(1, 13))])
    tables = summarize({"damping": records})
    clean = tables["damping_paired"].query("measure == 'clean'").set_index("steps")
    assert list(clean.difference[[1, 2, 3]]) == pytest.approx([0.2, 0.07, 0])
    assert list(clean.index[clean.p < 0.05]) == [1, 2]
    assert list(clean.index[clean.survives]) == [1]
    assert (
        "12 comparisons, a = 0.5, K = 1 changes clean by +20.0 points"
        in details(tables, Published.of(()))["damping_paired"][0]
    )
    assert "changes the outcome in 3 of 48 comparisons" in study_findings(tables)[0]


def test_rho_is_the_ratio_of_early_to_late_means():
    rows = [(image, q / 10, (image + 1) * q) for image in range(4) for q in range(1, 10)]
    records = pd.DataFrame(rows, columns=["image", "q", "ratio"]).assign(coupling="shared", horizon=100, epsilon=1e-3)
    row = summarize({"injection": records})["injection_summary"].iloc[0]
    assert (row.early, row.late, row.rho, row.rho_low, row.rho_high) == pytest.approx((5, 20, 0.25, 0.25, 0.25))
