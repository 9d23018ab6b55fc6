import json
import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpure
from jaxpure.certificates.radius import fewest_wins, lower_bound, radius
from jaxpure.certificates.votes import denoised
from jaxpure.errors import RunError
from tests import support
from tests.support import flags

NORMAL = np.random.default_rng(0).normal(size=(8, 8, 3)).astype(np.float32)
NORMAL /= np.linalg.norm(NORMAL)
SIGMA = 0.25


def linear(x):
    """Class 1 lies on the side of the plane through the grey image that `NORMAL` points to."""
    side = ((x - 0.5) * NORMAL).sum((1, 2, 3))
    return jnp.stack([-side, side], 1)


def at_distances(distances):
    return 0.5 + np.float32(distances)[:, None, None, None] * NORMAL, 1 * (np.array(distances) >= 0)


def certify(out, distances, **options):
    settings = {"classifier": linear, "purifier": "none", "sigmas": SIGMA, "samples": 2000} | options
    return jaxpure.run("certify", out, data=at_distances(distances), **settings)


def test_the_bound_is_clopper_and_pearsons():
    for wins in (0, 1, 549, 550, 1000):
        exact = stats.binomtest(wins, 1000, alternative="greater").proportion_ci(0.999).low
        assert lower_bound(wins, 1000, 0.001) == pytest.approx(exact, abs=1e-9)
    assert radius(1, 1000, 1000, 0.001) == pytest.approx(2.46, abs=0.005)
    least = fewest_wins(1000, 0.001)
    assert stats.binom.sf(least - 1, 1000, 0.5) <= 0.001 < stats.binom.sf(least - 2, 1000, 0.5)
    assert radius(1, least - 1, 1000, 0.001) == 0 < radius(1, least, 1000, 0.001)


@pytest.mark.parametrize("sigma", [0.01, 0.25, 1.0])
def test_the_denoiser_gives_the_posterior_mean_of_gaussian_data(sigma):
    noisy = 0.5 + sigma * np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    shrinking = support.VARIANCE / (support.VARIANCE + 4 * sigma**2)
    np.testing.assert_allclose(denoised(support.score, noisy, sigma), 0.5 + shrinking * (noisy - 0.5), atol=2e-6)


@pytest.mark.parametrize(
    "denoiser", [pytest.param({}, marks=pytest.mark.slow), {"purifier": "diffusion", "score": support.score}]
)
def test_the_radius_of_a_linear_classifier_is_just_under_the_distance_to_its_boundary(denoiser, tmp_path):
    """The Gaussian score only shrinks an image toward grey, which moves it across no plane through grey."""
    distances = np.array([0.1, -0.2, 0.3, -0.4, 0.5])
    result = certify(tmp_path, distances, samples=20_000, batch=256, **denoiser)
    images = result.table("certify_images")
    assert list(images.prediction) == list(images.label) == [1, 0, 1, 0, 1]
    assert (images.radius <= abs(distances)).all()
    np.testing.assert_allclose(images.radius, abs(distances), atol=0.03)
    accuracy = result.table("certify").set_index("radius").accuracy
    assert [accuracy[0], accuracy[0.125], accuracy[0.25], accuracy[0.5]] == [1, 0.8, 0.6, 0]


def test_an_image_on_the_boundary_abstains_early_and_a_wrong_one_counts_at_no_radius(tmp_path):
    images, labels = at_distances([0, 0.5, 0.5])
    settings = {"classifier": linear, "purifier": "none", "sigmas": SIGMA, "samples": 2000}
    result = jaxpure.run("certify", tmp_path, data=(images, [1, 0, 1]), **settings)
    records = result.records("certify")
    assert (list(records.prediction), records.radius[0]) == ([-1, 1, 1], 0)
    assert records.radius[1] > 0.4
    losses, allowed = records.draws[0] - records.wins[0], 2000 - fewest_wins(2000, 0.001)
    assert allowed < losses <= allowed + 2000 // 50
    assert records.draws[0] < records.draws[1] == 2000
    assert result.table("certify").accuracy.max() == pytest.approx(1 / 3)


def test_votes_depend_on_neither_the_batch_nor_the_order_of_the_calls(tmp_path):
    distances = [0.01, 0.1, -0.2, 0.3, 0.05]
    whole = certify(tmp_path / "whole", distances, sigmas=[0.25, 0.5], samples=300, batch=7).table("certify_images")
    certify(tmp_path / "parts", distances, sigmas=0.5, samples=300, batch=2, images=2)
    parts = certify(tmp_path / "parts", distances, sigmas=[0.25, 0.5], samples=300, batch=64).table("certify_images")
    pd.testing.assert_frame_equal(parts, whole, check_exact=True)
    other = certify(tmp_path / "other", distances, sigmas=[0.25, 0.5], samples=300, batch=7, seed=1)
    assert list(other.table("certify_images").wins) != list(whole.wins)
    with pytest.raises(jaxpure.InputError, match="samples was 300 and is now 400"):
        certify(tmp_path / "parts", distances, samples=400)


def test_the_class_is_chosen_on_other_draws_than_bound_it(tmp_path):
    """On the same 100 draws, the most frequent class would never have fewer than 50 votes."""
    records = certify(tmp_path, [0] * 32, samples=100, alpha=0.5).records("certify")
    assert (records.prediction == -1).sum() >= 8


def test_an_infinite_score_is_not_hidden_by_the_clip(tmp_path):
    with pytest.raises(RunError, match="of image 0 are not finite under noise of σ = 0.25"):
        certify(tmp_path, [0.1], samples=20, purifier="diffusion", score=lambda x, s: x + jnp.inf)


@pytest.mark.draws
def test_the_command(cli, toy, tmp_path):
    command = (
        "certify",
        *flags(toy),
        "--sigmas",
        "0.05,1/8",
        "--samples",
        60,
        "--images",
        4,
        "--out",
        tmp_path / "run",
    )
    planned = cli(*command, "--dry-run")
    assert re.search(f"up to {2 * 4 * 160:,} network evaluations", planned.out)
    assert not (tmp_path / "run").exists()
    assert cli(*command).status == 0
    table, images = (pd.read_csv(tmp_path / f"run/{name}.csv") for name in ("certify", "certify_images"))
    assert list(table.columns[:4]) == ["sigma", "radius", "images", "accuracy"]
    assert list(images.columns[:5]) == ["image", "sigma", "label", "prediction", "radius"]
    assert (set(table.sigma), len(images)) == ({0.05, 0.125}, 8)
    spent = json.loads((tmp_path / "run/run.json").read_text())["evaluations"]
    assert spent >= images.draws.sum() + 8 * 100
    assert (tmp_path / "run/figures/certified_accuracy.png").exists()
    assert "best" in (tmp_path / "run/latex/certify.tex").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 9}, "too few to certify any radius"),
        ({"sigmas": 0}, "above 0"),
        ({"purifier": "gdmp"}, "diffusion, none"),
    ],
)
def test_bad_settings(options, message, cli, toy):
    result = cli("certify", *flags(toy | options))
    assert (result.status, message in result.err) == (2, True), result.err
