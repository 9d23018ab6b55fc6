"""The weights that come with the package."""

import numpy as np
import pytest

import jaxpure
from jaxpure.checkpoints.registry import ASSETS
from jaxpure.errors import InputError
from tests import support
from tests.support import flags, shared

NAMES = ["disco", "oap", "oap-guided:horizon=2", "dual-path:horizon=2:side=4", "dual-path:paths=network:side=4"]
KEYS = jaxpure.image_keys(0, range(16))


def test_they_take_at_most_8_megabytes():
    assert 0 < sum(path.stat().st_size for path in (ASSETS / "purifiers").rglob("*")) <= 8e6


@pytest.mark.parametrize("name", ["disco", "oap", "oap:weights=" + str(ASSETS / "purifiers/oap-guided")])
def test_each_network_removes_part_of_a_perturbation_of_the_demos_images(name):
    x = jaxpure.load_data("demo-images")[0][:16]

    perturbed = (x + 16 / 255 * np.random.default_rng(0).choice([-1, 1], x.shape)).clip(0, 1).astype(np.float32)
    assert np.abs(jaxpure.load_purifier(name)(KEYS, perturbed) - x).mean() < 0.75 * np.abs(perturbed - x).mean()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "words"), [((28, 32, 3), "32x28"), ((32, 32, 1), "32x32 and grey")])
def test_they_are_refused_for_other_images(name, shape, words):
    with pytest.raises(
        InputError, match=f"for CIFAR-10's 32x32 colour images, but these images are {words}.*jaxpure train"
    ):
        jaxpure.load_purifier(name, support.score)(KEYS[:1], np.zeros((1, *shape), np.float32))


@pytest.mark.parametrize(("command", "purifier"), [("evaluate", "disco"), ("horizon", "oap-guided")])
def test_a_command_refuses_them_before_it_begins(command, purifier, cli, toy, tmp_path):
    result = cli(command, *flags(toy | {"purifier": purifier, "images": 2, "out": tmp_path / "run"}))
    assert (result.status, "these images are 8x8" in result.err) == (2, True), result.err
    assert not (tmp_path / "run").exists()


def test_weights_that_the_user_names_may_take_any_size():
    purify = jaxpure.load_purifier("disco", weights=ASSETS / "purifiers/disco")
    assert purify(KEYS[:1], support.images(1)).shape == (1, 8, 8, 3)


@pytest.mark.slow
@pytest.mark.optimised
def test_they_keep_most_of_resnet56s_accuracy_under_pgd_on_it():
    data, logits = (
        np.load(shared("data/cifar10_test.npz")),
        jaxpure.load_classifier(shared("data/resnet56-4bfd9763.th")),
    )
    x, labels = data["images"][:100], data["labels"][:100]
    attacked = jaxpure.pgd(logits, x, labels)
    assert (logits(attacked).argmax(1) == labels).mean() < 0.02
    for name in ("disco", "oap"):
        assert (logits(jaxpure.load_purifier(name)(None, attacked)).argmax(1) == labels).mean() > 0.7
