"""Certifying with a classifier or a score model of another size than the images."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.inputs.scaling import largest_gain, scaled
from tests import support
from tests.certificates.test_certificates import NORMAL, at_distances, linear


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OfSize:
    function: object
    image_size: int

    def __call__(self, x, *times):
        assert x.shape[1:3] == (self.image_size, self.image_size)
        return self.function(x, *times)


@pytest.mark.parametrize("sides", [(20, 20), (5, 6)])
def test_scaling_is_pytorchs_and_its_gain_is_the_largest_singular_value(sides):
    basis = np.eye(64, dtype=np.float32).reshape(64, 8, 8, 1)
    theirs = torch.nn.functional.interpolate(
        torch.tensor(basis[:, None, ..., 0]), sides, mode="bicubic", antialias=True
    )
    np.testing.assert_allclose(scaled(basis, sides)[..., 0], theirs[:, 0], atol=1e-5)
    assert largest_gain((8, 8), sides) == pytest.approx(np.linalg.norm(theirs.reshape(64, -1), 2), rel=1e-5)


def brightness(x):
    side = x.mean((1, 2, 3)) - 0.5
    return jnp.stack([-side, side], 1)


@pytest.mark.parametrize(
    ("score_size", "classifier_size"),
    [(16, 12), pytest.param(4, 8, marks=pytest.mark.slow), pytest.param(8, 4, marks=pytest.mark.slow)],
)
def test_the_radius_is_the_distance_to_the_boundary_at_the_images_own_size(score_size, classifier_size, tmp_path):
    """A change of brightness survives any scaling, so this boundary is as far at every size."""
    distances = np.array([0.2, -0.4])
    images = 0.5 + np.float32(distances / support.N**0.5)[:, None, None, None] * np.ones((8, 8, 3), np.float32)
    models = {"score": OfSize(support.score, score_size), "classifier": OfSize(brightness, classifier_size)}
    flags = {"data": (images, [1, 0]), "sigmas": 0.25, "samples": 10_000, "batch": 256}
    result = jaxpure.run("certify", tmp_path / "run", **models, **flags)
    radii = result.records("certify").radius
    assert (0.85 * abs(distances) < radii).all() and (radii < abs(distances)).all()
    assert f"scaled to {score_size if score_size != 8 else classifier_size}x" in " ".join(result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("score_size", [4, 16])
def test_no_perturbation_within_the_radius_changes_the_class(score_size, tmp_path):
    """The smoothed classifier is linear, and its normal is the classifier's, taken back through both scalings."""
    images, labels = at_distances([0.4, -0.5])
    flags = {"score": OfSize(support.score, score_size), "classifier": linear, "sigmas": 0.25, "samples": 10_000}
    records = jaxpure.run("certify", tmp_path / "run", data=(images, labels), batch=256, **flags).records("certify")
    normal = jax.grad(lambda x: (scaled(scaled(x, (score_size,) * 2), (8, 8)) * NORMAL).sum())(images[:1])
    distances = abs(((images - 0.5) * normal).sum((1, 2, 3))) / np.linalg.norm(normal)
    assert (records.radius > 0).all() and (records.radius < distances).all()
