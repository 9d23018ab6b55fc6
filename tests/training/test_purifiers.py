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
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.schedule import at_level, sigma
from jaxpure.training.loop import fit
from jaxpure.training.pairs import Pairs
from jaxpure.training.restorer import _draw_pairs, _restoring_loss
from jaxpure.training.settings import DiscoTraining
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
    assert "contains a disco network" in wrong.err


def test_the_logits_error_adds_to_that_of_the_pixels():
    """The network adds 0.1 to states, which is 0.05 to pixels, and 1 to every logit."""
    states = 2 * FLAT - 1
    batch = (states, states, np.zeros(48, int), NOISE)
    assert float(_restoring_loss(None, 0, lambda x: x + 0.1, batch)) == pytest.approx(0.1, rel=1e-4)
    assert float(_restoring_loss(support.logits, 0.3, lambda x: x + 0.1, batch)) == pytest.approx(0.4, rel=1e-4)


def test_stretching_multiplies_each_perturbation_and_leaves_its_target():
    data = Dataset.from_arrays("flat", clean := np.full((48, 8, 8, 3), 100, np.uint8))
    settings = DiscoTraining(stretch=3)
    inputs, targets, *_ = _draw_pairs(Pairs(clean + 8, clean), data, settings, np.arange(48), np.random.default_rng(0))
    factors = (inputs - targets) * 127.5 / 8
    np.testing.assert_allclose(targets, 100 / 127.5 - 1, atol=1e-6)
    np.testing.assert_allclose(np.ptp(factors, axis=(1, 2, 3)), 0, atol=1e-5)
    assert 1 <= factors.min() < 1.3 < 2.7 < factors.max() <= 3


@pytest.mark.slow
def test_a_training_starts_from_another_network_of_its_size(train, cli, tmp_path):
    options = NARROW | {"classifier": "tests.support:logits", "logit-weight": 0.01, "stretch": 2}
    first = train("disco", **options | {"steps": 20})
    second = train("oap", **options | {"steps": 1, "learning-rate": 1e-9, "start-from": first})
    np.testing.assert_allclose(*(open_model(folder).network(FLAT) for folder in (first, second)), atol=1e-5)
    options |= {"data": tmp_path / "flat.npz", "batch": 8, "start-from": first, "width": 12, "out": tmp_path / "wide"}
    refused = cli("train", "oap", *flags(options))
    assert (refused.status, "has width = 8, but the network to train has width = 12" in refused.err) == (2, True), (
        refused.err
    )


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
