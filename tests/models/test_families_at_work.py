"""The families on other schedules or from other files, in each sampler, gradient mode and experiment."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.checkpoints.loading import open_model
from jaxpure.diffusion.sampler import SAMPLERS
from jaxpure.models.tuning import kernels_in
from tests import support
from tests.support import flags, golden

KEYS, X = jaxpure.image_keys(0, [0]), support.images(1)
each_family = pytest.mark.parametrize(
    "file", ["tiny_edm.pkl", "tiny_iddpm.pt", "tiny_ddpmpp_flax", "tiny_ncsnpp_fourier.pth"]
)


@pytest.mark.slow
@each_family
def test_it_converts_and_takes_the_fused_kernel(file, cli, tmp_path):
    assert cli("convert", golden(file), "--out", tmp_path / "model").status == 0
    converted, original = open_model(tmp_path / "model"), open_model(golden(file))
    assert (converted.identity(), converted.schedule) == (original.identity(), original.schedule)
    assert kernels_in(jaxpure.load_score(tmp_path / "model"))[0].startswith("fused-cpu")


@pytest.mark.slow
@each_family
def test_each_samplers_gradient_is_the_slope_of_its_output(file):
    score, direction, weights = jaxpure.load_score(golden(file)), support.images(1, 1), support.images(1, 2) - 0.5
    loss = jax.jit(jax.value_and_grad(lambda x, purify: jnp.vdot(purify(KEYS, x), weights)))
    for sampler in SAMPLERS:
        purify = jaxpure.diffusion_purifier(score, 3, sampler=sampler)
        slope = (loss(X + 1e-3 * direction, purify)[0] - loss(X - 1e-3 * direction, purify)[0]) / 2e-3
        assert float(jnp.vdot(loss(X, purify)[1], direction)) == pytest.approx(float(slope), rel=1e-2), sampler


@pytest.mark.slow
@each_family
def test_each_gradient_mode_and_experiment_runs(file, without_checks, cli, toy, tmp_path):
    models = toy | {"score": golden(file), "crop": open_model(golden(file)).network.config.image_size}
    options = {"gradient": ",".join(GRADIENTS), "horizons": 4, "images": 1, "iterations": 1, "eot": 1, "draws": 1}
    result = cli("evaluate", *flags(models | options), "--out", tmp_path / "evaluation")
    assert result.status == 0, result.err
    assert set(pd.read_csv(tmp_path / "evaluation/evaluate.csv").gradient) >= set(GRADIENTS) - {"smoothed"}

    result = cli("run", support.ROOT / "tests/formats/run-1.toml", *flags(models), "--out", tmp_path / "study")
    assert result.status == 0, result.err
    measured = {"trajectory": "mean", "injection": "ratio", "horizon": "clean", "damping": "clean"}
    for table, column in (measured | {"sensitivity": "rms_gain"}).items():
        values = pd.read_csv(tmp_path / f"study/{table}.csv")[column]
        assert len(values) > 0
        assert np.isfinite(values).all()
