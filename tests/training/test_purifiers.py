"""Each training command, on images so simple that a few steps show what it learns."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from PIL import Image

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.diffusion.schedule import at_level, sigma
from jaxpure.training.loop import fit
from tests import support
from tests.support import flags

LABELS = np.arange(48) % 3
FLAT = np.ones((48, 8, 8, 3), np.float32) * (0.4 + 0.2 * np.eye(3, dtype=np.float32)[LABELS])[:, None, None]
KEYS, NOISE = jaxpure.image_keys(0, np.arange(48)), np.random.default_rng(0).standard_normal(FLAT.shape, np.float32)
NARROW = {"width": 8, "blocks": 1, "hidden": 16}


@pytest.fixture
def train(cli, tmp_path):
    np.savez(tmp_path / "flat.npz", images=FLAT, labels=LABELS)

    def run(kind, **options):
        settings = {"data": tmp_path / "flat.npz", "steps": 200, "batch": 8, "learning-rate": 1e-2} | options
        result = cli("train", kind, *flags(settings), "--out", tmp_path / kind)
        assert result.status == 0, result.err
        return tmp_path / kind

    return run


@pytest.mark.slow
@pytest.mark.draws
def test_disco_restores_and_oap_goes_beyond(train, cli, tmp_path):
    attacked, options = jaxpure.pgd(support.logits, FLAT, LABELS, KEYS), NARROW | {"classifier": "tests.support:logits"}
    disco, oap = (jaxpure.load_purifier(n, weights=train(n, **options))(KEYS, attacked) for n in ("disco", "oap"))
    toward = np.where(FLAT > 0.5, 2 / 255, -2 / 255)
    assert np.abs(disco - FLAT).mean() < 0.5 / 255
    assert np.abs(oap - FLAT - toward).mean() < 0.5 / 255
    assert len(pd.read_csv(tmp_path / "oap/loss.csv")) == 200
    assert (tmp_path / "oap/loss.png").exists()

    Image.fromarray((255 * support.images(1)[0]).astype(np.uint8)).save(tmp_path / "one.png")
    options = {"purifier": "dual-path:paths=network:side=4", "weights": tmp_path / "oap", "out": tmp_path / "purified"}
    assert cli("purify", tmp_path / "one.png", *flags(options)).status == 0
    assert (tmp_path / "purified/dual-path-rounds.png").exists()
    wrong = cli("purify", tmp_path / "one.png", *flags(options | {"weights": tmp_path / "disco"}))
    assert wrong.status == 2
    assert "holds a disco network" in wrong.err


@pytest.mark.slow
def test_adp_removes_noise(train):
    purify = jaxpure.load_purifier("adp:sigma=0", weights=train("adp", noise=0.2, **NARROW))
    assert np.std(purify(KEYS, FLAT + 0.1 * NOISE) - FLAT) < 0.08


@pytest.mark.slow
def test_the_energy_is_low_on_the_data(train):
    energy = open_model(train("ebm", width=4, **{"langevin-steps": 5, "learning-rate": 1e-3})).network
    assert (energy(2 * FLAT - 1) < energy(2 * FLAT - 1 + 0.2 * NOISE)).all()


@pytest.mark.slow
def test_a_trained_score_model_finds_the_noise(train):
    score = jaxpure.load_score(train("score", width=8, blocks=1, steps=120))
    found = -sigma(0.2) * nnx.jit(lambda score, x: score(x, 0.2))(score, at_level(2 * FLAT - 1, 200, NOISE))
    assert np.square(found - NOISE).mean() < 0.25


def test_the_result_is_the_moving_average(tmp_path):
    """Plain descent on a linear loss lowers the weight by 1 a step."""
    network, expected = nnx.Dict(weight=nnx.Param(jnp.zeros(()))), 0.0
    options = {"steps": 30, "folder": tmp_path, "save_every": 30, "on_step": lambda step, loss: None, "ema": 0.6}
    trained = fit(network, lambda n, batch: n["weight"][...], optax.sgd(1), lambda step: np.zeros(1), **options)
    for step in range(1, 31):
        decay = min(0.6, step / (step + 9))
        expected = decay * expected - (1 - decay) * step
    assert float(trained["weight"][...]) == pytest.approx(expected, rel=1e-5)
