"""ADBM's fine-tuning: its closed forms, and the command."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpure
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import save_model
from jaxpure.models.ddpm import DDPM
from jaxpure.training.bridge import bridge_attack, bridge_loss, bridged, drawn_batch
from jaxpure.training.score import score_config
from tests import support
from tests.support import flags

IMAGES, LABELS = support.images(6), np.arange(6) % 3
BATCH = drawn_batch(IMAGES, LABELS, np.random.default_rng(0))
PERTURBATION = 16 / 255 * BATCH.start


def alpha_bar(s):
    return np.exp(-0.1 * np.float64(s) - 9.95 * np.float64(s) ** 2).reshape(-1, 1, 1, 1)


def test_the_times_lie_before_one_horizon():
    assert len(set(BATCH.horizon)) == 1 < len(set(BATCH.time))
    assert 0 < BATCH.time.min() < BATCH.time.max() < BATCH.horizon[0]
    assert 0.1 < BATCH.horizon[0] < 0.2


def test_the_bridge_has_the_authors_form_and_its_target_gives_back_the_clean_image():
    now, last = alpha_bar(BATCH.time), alpha_bar(BATCH.horizon)
    share = last * (1 - now) / ((1 - last) * np.sqrt(now))
    states, target = bridged(BATCH, PERTURBATION)
    expected = np.sqrt(now) * BATCH.clean + np.sqrt(1 - now) * BATCH.noise + share * PERTURBATION
    np.testing.assert_allclose(states, expected, atol=1e-6)
    np.testing.assert_allclose((states - np.sqrt(1 - now) * target) / np.sqrt(now), BATCH.clean, atol=1e-6)


def test_at_the_horizon_the_state_is_the_noised_attacked_image():
    signal = alpha_bar(BATCH.horizon)
    expected = np.sqrt(signal) * (BATCH.clean + PERTURBATION) + np.sqrt(1 - signal) * BATCH.noise
    np.testing.assert_allclose(bridged(BATCH._replace(time=BATCH.horizon), PERTURBATION)[0], expected, atol=1e-6)


def standard_normal_score(x, s):
    return -x


def test_without_a_budget_the_loss_is_that_of_noise_matching():
    signal = alpha_bar(BATCH.time)
    predicted = np.sqrt(1 - signal) * (np.sqrt(signal) * BATCH.clean + np.sqrt(1 - signal) * BATCH.noise)
    loss = bridge_loss(support.logits, 0.0, 3, jax.tree_util.Partial(standard_normal_score), BATCH)
    assert float(loss) == pytest.approx(np.square(predicted - BATCH.noise).mean(), rel=1e-5)


def test_the_attack_dims_the_labels_channel_within_the_budget_and_the_pixels_range():
    batch = BATCH._replace(clean=jnp.asarray(BATCH.clean).at[:, 0].set(1))
    expected = np.where(np.eye(3)[LABELS][:, None, None], -16 / 255, np.minimum(16 / 255, 1 - batch.clean))
    np.testing.assert_allclose(
        bridge_attack(standard_normal_score, support.logits, batch, 8 / 255, 3), expected, atol=1e-6
    )


def losses(sources, logits, batch):
    loss = jax.jit(bridge_loss, static_argnums=2)
    return [float(loss(logits, 8 / 255, 3, jaxpure.load_score(source), batch)) for source in sources]


@pytest.mark.slow
def test_the_command_lowers_the_loss_and_gives_a_score_model(cli, tmp_path):
    save_model(Model(DDPM(score_config((8, 8), 8, 1), nnx.Rngs(0))), tmp_path / "start")
    np.savez(tmp_path / "data.npz", images=(images := support.images(32)), labels=support.logits(images).argmax(1))
    settings = {"score": tmp_path / "start", "classifier": "tests.support:logits", "data": tmp_path / "data.npz"}
    settings |= {"steps": 30, "batch": 8, "learning-rate": 3e-3, "out": tmp_path / "adbm"}
    result = cli("train", "adbm", *flags(settings))
    assert result.status == 0, result.err
    before, after = losses([tmp_path / "start", tmp_path / "adbm"], jax.tree_util.Partial(support.logits), BATCH)
    assert after < 0.8 * before
    purify = jaxpure.load_purifier("adbm", tmp_path / "adbm")
    assert np.isfinite(purify(jaxpure.image_keys(0, range(6)), IMAGES)).all()

    for changed, message in [({"budget": 0.01}, "budget"), ({"score": "tests.support:score"}, "your own code")]:
        refused = cli("train", "adbm", *flags(settings | changed))
        assert (refused.status, message in refused.err) == (2, True), refused.err


def test_a_built_in_score_model_is_not_passed_off_as_adbm(cli, tmp_path):
    given = ["--classifier", "demo-classifier", "--data", "demo-images", "--images", 1, "--out", tmp_path, "--dry-run"]
    given += ["--attack", "pgd", "--gradient", "classifier"]
    result = cli("evaluate", *given, "--purifier", "adbm", "--score", "demo-score")
    assert result.status == 0, result.err
    assert "The score model demo-score was not fine-tuned for ADBM" in result.err
