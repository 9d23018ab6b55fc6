import itertools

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
        "12 comparisons, damping with α = 0.5 and K = 1 changes clean accuracy by +20.0 percentage points"
        in details(tables, Published.of(()))["damping_paired"][0]
    )
    assert "changed accuracy significantly in 3 of 48 comparisons" in study_findings(tables)[0]


def test_rho_is_the_ratio_of_early_to_late_means():
    rows = [(image, q / 10, (image + 1) * q) for image in range(4) for q in range(1, 10)]
    records = pd.DataFrame(rows, columns=["image", "q", "ratio"]).assign(coupling="shared", horizon=100, epsilon=1e-3)
    row = summarize({"injection": records})["injection_summary"].iloc[0]
    assert (row.early, row.late, row.rho, row.rho_low, row.rho_high) == pytest.approx((5, 20, 0.25, 0.25, 0.25))


@pytest.mark.parametrize("images", [5, 6])
def test_no_verdict_is_significant_on_fewer_than_six_images(images):
    """Every image agrees, so each interval excludes its null value on five images too."""
    rows = [(image, q, (2 - q) * (1 + image / 100)) for image in range(images) for q in (0.1, 0.9)]
    injection = pd.DataFrame(rows, columns=["image", "q", "ratio"]).assign(coupling="shared", horizon=100)
    gains = pd.DataFrame({"image": range(images), "horizon": 100, "t": 50, "gain": 2 + np.arange(images) / 100})
    tables = summarize(
        {
            "injection": injection.assign(epsilon=1.0, gap=injection.ratio),
            "injection_control": injection.assign(epsilon=0.0, gap=0.0),
            "sensitivity": gains.assign(
                rms_gain=1 / gains.gain, adversarial_gain=gains.gain, adversarial_growth=1.0, margin_gradient=1.0
            ),
            "sensitivity_bands": gains.assign(frequency=0),
        }
    )
    summary, null, gain = (tables[name].iloc[0] for name in ("injection_summary", "injection_null_test", "sensitivity"))
    assert min(summary.rho_low, 1 + null.difference_low, gain.adversarial_gain_low, 1 / gain.rms_gain_high) > 1
    assert [summary.p, null.p, gain.rms_gain_p, gain.adversarial_gain_p] == pytest.approx([2 / 2**images] * 4)
    text = " ".join(itertools.chain(study_findings(tables), *details(tables, Published.of(())).values()))
    claims = [
        "early steps is significantly larger",
        "is significantly different",
        "is significantly above 1 at levels t = 50",
        "is significantly below 1 at every level",
    ]
    assert [null.distinct, *(claim in text for claim in claims)] == [images == 6] * 5
    assert ("too few images" in text) == (images == 5)
