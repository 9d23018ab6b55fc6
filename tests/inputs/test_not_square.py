"""Images that are not square work wherever the models take them."""

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.dataset import Dataset
from tests import support

HEIGHT, WIDTH = 8, 12
LABELS = np.arange(6) % 3
MARGINS = np.float32([0.01, 0.01, 0.01, 0.1, 0.1, 0.1])
WIDE = np.random.default_rng(0).uniform(0.3, 0.7, (6, HEIGHT, WIDTH, 3)).astype(np.float32)
WIDE += (MARGINS[:, None] * np.eye(3, dtype=np.float32)[LABELS])[:, None, None] + 0.5 - WIDE.mean((1, 2), keepdims=True)


def only_wide(x):
    """Fails on any other shape, as a network with a dense layer does."""
    return 20 * jnp.einsum("nhwc,hw->nc", x, jnp.full((HEIGHT, WIDTH), 1 / (HEIGHT * WIDTH)))


def only_wide_purifier(keys, x):
    return x + jnp.zeros((HEIGHT, WIDTH, 3))


@pytest.fixture
def wide(tmp_path):
    np.savez(tmp_path / "wide.npz", images=WIDE, labels=LABELS)
    return tmp_path / "wide.npz"


@pytest.mark.parametrize("saved", [WIDE, np.moveaxis(WIDE, 3, 1)], ids=["NHWC", "NCHW"])
def test_either_layout_is_read(saved):
    np.testing.assert_array_equal(Dataset.from_arrays("wide", saved).images, WIDE)


@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 24, 4), (5, 1024, 3), (5, 3, 1024)])
def test_a_single_or_flattened_image_is_not_taken_for_thin_grey_ones(shape):
    with pytest.raises(jaxpure.InputError, match="not a batch of RGB or grey images"):
        Dataset.from_arrays("one", np.zeros(shape, np.uint8))


def test_an_evaluation_breaks_the_images_within_the_budget_and_resumes(wide, tmp_path, without_checks):
    flags = {"classifier": only_wide, "purifier": only_wide_purifier, "data": wide, "attack": "pgd", "iterations": 6}
    for images, robust in ((3, 0), (6, 0.5)):
        table = jaxpure.run("evaluate", tmp_path / "run", images=images, **flags).table("evaluate")
        assert table.loc[0, ["clean", "robust"]].tolist() == [1, robust]


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", [name for name in ATTACKS if name not in ("stadv", "low-frequency")])
def test_every_attack(attack, norm):
    budget = 0.03 * (1 if norm == "linf" else (2 * HEIGHT * WIDTH) ** 0.5)
    purifier = jaxpure.load_purifier("diffusion", lambda x, s: 0 * x, horizon=2) if attack == "diffattack" else None
    options = {"attack": attack, "norm": norm, "budget": budget, "iterations": 1500 if attack == "square" else 20}
    table = jaxpure.evaluate(purifier, only_wide, WIDE, LABELS, **options).table
    assert table.robust[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "attack", "budget"),
    [("l1", "auto,apgd-ce", 3), ("flow", "auto,stadv", 0.2), ("lpips", "auto,low-frequency", 0.05)],
)
def test_the_other_norms(norm, attack, budget, small_lpips, without_checks):
    table = jaxpure.evaluate(
        None, only_wide, WIDE, LABELS, attack=attack, norm=norm, budget=budget, iterations=20
    ).table
    assert (table.clean == 1).all() and (table.robust <= 0.5).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["diffusion", "diffpure", "diffusion:size=8", "gdmp", "gdmp:distance=ssim", "ilvr", "dda", "jpeg", "blur"]
)
def test_purifiers_keep_the_shape(name):
    options = {} if name in ("jpeg", "blur") else {"horizon": 4}
    smooth = np.broadcast_to(np.linspace(0.2, 0.8, 24, dtype=np.float32)[:, None], (2, 16, 24, 3))
    purified = jaxpure.load_purifier(name, support.score, **options)(jaxpure.image_keys(0, [0, 1]), smooth)
    assert np.abs(purified - smooth).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("command", ["trajectory", "injection", "horizon", "damping", "sensitivity", "certify"])
def test_every_kind_of_run(command, wide, tmp_path):
    flags = {"samples": 20, "sigmas": 0.1} if command == "certify" else {"horizons": 20, "control_images": 0}
    result = jaxpure.run(
        command, tmp_path / "run", score=support.score, classifier=only_wide, data=wide, images=3, **flags
    )
    assert len(result.table(command))


def test_a_network_takes_images_that_have_its_size_on_one_side(cli, tmp_path):
    for name, shape in (("wide", (24, 32, 3)), ("small", (16, 24, 3))):
        Image.fromarray(np.full(shape, 99, np.uint8)).save(tmp_path / f"{name}.png")
    flags = ("--purifier", "none", "--classifier", "demo-classifier", "--out", tmp_path / "out")
    assert "small.png is 24x16, but the model expects 32x32" in cli("purify", tmp_path / "small.png", *flags).err
    assert cli("purify", tmp_path / "wide.png", *flags).status == 0
    assert Image.open(tmp_path / "out" / "wide.png").size == (32, 24)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classifier", "score", "adp", "disco"])
def test_training(kind, cli, wide, tmp_path):
    flags = {"epochs": 1} if kind == "classifier" else {"steps": 2, "width": 8}
    flags |= {"classifier": f"{__name__}:only_wide"} if kind == "disco" else {}
    result = cli("train", kind, "--data", wide, "--batch", 3, "--out", tmp_path / "trained", *support.flags(flags))
    assert result.status == 0, result.err
