"""Worst gains that stop on their residual."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpure
from jaxpure.devices.sharding import Sharded
from jaxpure.diffusion.chain import denoise, reverse_noise
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.sweeps import stored_chain
from jaxpure.errors import InputError
from jaxpure.runs.study_files import read_study
from jaxpure.study.gains import gains_evaluations
from jaxpure.study.lanczos import largest_singular, largest_singular_within, warm_start
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from jaxpure.study.settings import Sensitivity
from jaxpure.study.worst_gains import worst_paired
from tests import support

KEYS, X, HORIZON = jaxpure.image_keys(0, [0, 1]), support.images(2), 20
FORMATS = support.ROOT / "tests" / "formats"


def curved(x, s):
    return 8 * support.curved_score(x, s)


def worst(rows=slice(None), **options):
    options = {"probes": 1, "worst_at": (0.5, 0.0), "iterations": 64, "residual": 1e-3} | options
    return jaxpure.gains(curved, KEYS[rows], X[rows], HORIZON, **options)


@pytest.fixture(scope="module")
def together():
    counts = []
    return worst(progress=counts.append), sum(counts)


def test_gains_match_the_svd_of_an_explicit_jacobian(together):
    result, chain = together[0], stored_chain(curved, Sampler(), HORIZON, KEYS, X)
    jacobian = jax.jacfwd(lambda x: denoise(curved, Sampler(), chain.steps, x, reverse_noise(KEYS, x))[0])
    matrices = np.asarray(jacobian(chain.states[0])).reshape(2, support.N, 2, support.N)
    assert list(result.worst_t) == [10, 20]
    assert result.worst_converged.all()
    for image in range(2):
        _, values, directions = np.linalg.svd(matrices[image, :, image])
        assert result.worst[1, image] == pytest.approx(values[0], rel=1e-4)
        assert abs(result.worst_direction[1, image].ravel() @ directions[0]) == pytest.approx(1, abs=1e-3)


def test_an_image_does_not_depend_on_its_batch_and_costs_a_cpu_its_own_iterations(together):
    result, evaluations = together
    assert (result.worst_iterations[:, 0] != result.worst_iterations[:, 1]).any()
    for image in range(2):
        alone = worst(slice(image, image + 1))
        np.testing.assert_array_equal(alone.worst_iterations[:, 0], result.worst_iterations[:, image])
        np.testing.assert_allclose(alone.worst_direction[:, 0], result.worst_direction[:, image], atol=1e-5)
    assert evaluations == 2 * 3 * HORIZON + 4 * result.worst_t @ result.worst_iterations.sum(1)


def test_an_accelerator_takes_one_shape_and_gives_the_same(together, monkeypatch):
    call, shapes, counts = Sharded.__call__, set(), []

    def watched(self, *arguments):
        if len(arguments) == 3:
            shapes.add((self, arguments[1].shape))
        return call(self, *arguments)

    monkeypatch.setattr(Sharded, "__call__", watched)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    result = worst(progress=counts.append)
    assert len(shapes) == 2
    np.testing.assert_array_equal(result.worst_iterations, together[0].worst_iterations)
    np.testing.assert_allclose(result.worst_direction, together[0].worst_direction, atol=1e-5)
    assert sum(counts) == 2 * (3 * HORIZON + 4 * result.worst_t @ result.worst_iterations.max(1))


def test_images_that_fall_short_are_warned_of_and_cost_the_bound(caplog):
    counts, options = [], {"probes": 1, "worst_at": (0.5, 0.0), "iterations": 2, "residual": 1e-3}
    result = worst(progress=counts.append, **options)
    assert not result.worst_converged.any()
    assert "t = 10 did not reach a residual under 0.001 for 2 of 2 images in 2 iterations" in caplog.text
    assert sum(counts) == 2 * gains_evaluations(Sampler(), HORIZON, **options, attacked=False, margin=False)


def test_a_top_direction_that_changes_is_found_and_one_that_stays_is_found_sooner():
    """Pixel 0 grows at every step, and pixel 1 faster but above t = 15 alone. The others shrink."""
    late = np.linspace(-400, 0, support.N, dtype=np.float32)
    late[:2] = 100, 0
    early = np.where(np.arange(support.N) == 1, 500, late).astype(np.float32)

    def score(x, s):
        return x * jnp.where(s > 0.0155, early, late).reshape(x.shape[1:])

    def found(*positions):
        keys, images = jaxpure.image_keys(0, range(16)), support.images(16)
        return jaxpure.gains(score, keys, images, HORIZON, probes=3, worst_at=positions, residual=1e-3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")  # One shape is quicker to compile.
        warm, cold = found(0.0, 0.25, 0.5), found(0.25)
    exact = np.cumprod([1 + support.beta_ds(t) * (0.5 + (early if t > 15 else late)) for t in range(1, 21)], 0)
    assert list(exact[warm.worst_t - 1].argmax(1)) == [1, 0, 0]
    np.testing.assert_allclose(warm.worst, np.stack([exact[warm.worst_t - 1].max(1)] * 16, 1), rtol=1e-4)
    assert warm.worst_iterations[1].mean() < cold.worst_iterations.mean() - 0.5


def diagonal_maps(count):
    """Of CIFAR-10's size, with random starts."""
    values = np.concatenate([[4.0, 3.0], 4 / np.arange(4, 3074) ** 0.4])
    random = np.random.default_rng(0).normal(size=(count, len(values)))
    return lambda v, running=None: values * v, random / np.linalg.norm(random, axis=1, keepdims=True)


def test_each_map_stops_at_its_first_iteration_under_the_residual():
    product, start = diagonal_maps(6)
    found = largest_singular_within(product, product, start, 32, 0.05)
    fixed = [largest_singular(product, product, start, count) for count in range(1, 9)]
    first = np.argmax([each.residual < 0.05 for each in fixed], 0)
    assert len(set(first)) > 1
    np.testing.assert_array_equal(found.iterations, first + 1)
    np.testing.assert_allclose(found.value, [fixed[index].value[row] for row, index in enumerate(first)], rtol=1e-12)


def test_a_guess_that_is_the_second_singular_vector_seldom_holds_at_a_loose_residual():
    product, random = diagonal_maps(100)
    found = largest_singular_within(product, product, warm_start(random, np.eye(2, 3072)[1]), 32, 0.05)
    assert (found.value > 3.9).mean() >= 0.95


def test_the_default_iterations_and_bad_residuals():
    given = [{}, {"residual": 0.05}, {"residual": 0.05, "lanczos": 8}]
    assert [Sensitivity(**each).lanczos for each in given] == [8, 32, 8]
    for options in ({"residual": 0}, {"residual": 1}, {"residual": np.nan}, {"worst_at": ()}):
        with pytest.raises(InputError, match="residual"):
            worst(**options)


def test_early_over_late_is_paired_by_image():
    late, ratios = np.array([1.0, 10.0, 100.0, 5.0]), np.array([2.0, 4.0, 0.5, 4.0])
    rows = {"horizon": 100, "image": range(4), "residual": 0.01}
    early_rows = pd.DataFrame(rows | {"t": 90, "worst_gain": late * ratios, "converged": [False, True, True, True]})
    late_rows = pd.DataFrame(rows | {"t": 10, "worst_gain": late, "converged": [True, False, True, True]})
    (row,) = worst_paired(pd.concat([late_rows[::-1], early_rows])).itertuples()
    assert (row.t_early, row.t_late, row.early_larger, row.unconverged, row.images) == (90, 10, 0.75, 2, 4)
    interval = np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval())
    assert (row.ratio, row.ratio_low, row.ratio_high) == pytest.approx((2, *interval))


def test_a_run_counts_what_it_did_and_says_what_fell_short(cli, toy, tmp_path):
    """The late position converges within the limit, and the early one does not."""
    settings = toy | {"score": "tests.study.test_residual:curved", "images": 2, "horizons": HORIZON, "batch": 2}
    command = [
        "sensitivity",
        *support.flags(settings),
        "--worst-at",
        "0,0.95",
        "--lanczos",
        3,
        "--out",
        tmp_path / "run",
    ]
    bound = 2 * (7 * HORIZON + 3 * 4 * (20 + 1))
    assert f"up to {bound:,} network evaluations" in cli(*command, "--residual", 0.01, "--dry-run").out
    done = cli(*command, "--residual", 0.01)
    assert f"{bound}/{bound} evaluations done or skipped" in done.err
    assert "Warning: The search for the largest gain at horizon 20, t = 20 did not reach" in done.out
    result = jaxpure.load_run(tmp_path / "run")
    rows = result.table("sensitivity_images").dropna(subset="worst_gain")
    assert list(rows.converged) == [False, True] * 2
    made = json.loads((tmp_path / "run/run.json").read_text())["evaluations"]
    assert made == 2 * 7 * HORIZON + 4 * rows.t @ rows.iterations < bound
    assert result.table("sensitivity").warning.str.contains("2 of 2 images").all()
    assert list(result.table("sensitivity_worst_paired").unconverged) == [2]
    assert "an early step compared with a late step" in (tmp_path / "run/report.html").read_text()
    assert "sensitivity.residual was 0.01 and is now 0.02" in cli(*command, "--residual", 0.02).err


def test_a_folder_from_before_the_setting_refuses_it(tmp_path):
    study = parse_study(
        read_study(str(FORMATS / "run-1.toml")), {"data": str(FORMATS / "images.npz"), "residual": 0.05}
    )
    with pytest.raises(InputError, match="sensitivity.residual was None and is now 0.05"):
        open_study(study, shutil.copytree(FORMATS / "run-1", tmp_path / "run"))
