"""Each purifier against what its formulas imply."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, special

import jaxpure
from jaxpure.attacks.on_classifier import ClassifierAttack
from jaxpure.attacks.settings import PGDSettings
from jaxpure.checkpoints.model import Model
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.schedule import ALPHA_BAR
from jaxpure.models.restorer import Restorer, RestorerConfig
from jaxpure.names import Named
from jaxpure.protocols import as_pytree
from jaxpure.purifiers import colour, ebm, guides
from jaxpure.purifiers.adp import ADP
from jaxpure.purifiers.catalogue import options_of
from jaxpure.purifiers.dual_path import DualPath
from jaxpure.purifiers.filters import low_pass
from jaxpure.purifiers.restoring import Restoring
from tests import support

KEYS, X = jaxpure.image_keys(0, [0, 1]), support.images(2)


def purified(name, network=None):
    return options_of(Named.parse(name), {"horizon": 30}).make(
        as_pytree(support.score), network and as_pytree(network)
    )(KEYS, X)


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("gdmp:strength=0:rounds=1", None),
        ("ilvr:stop=30", None),
        ("dda:strength=0", None),
        ("damped:alpha=1:sampler=ddpm", None),
        ("multi-round:rounds=30", None),
        ("oap-guided:strength=0", jnp.sin),
        ("oap-guided:strength=0.5", lambda u: u),
    ],
)
def test_guidance_that_is_off_leaves_the_plain_sampler(name, network):
    np.testing.assert_allclose(purified(name, network), purified("diffusion:sampler=ddpm"), atol=1e-6)


def test_full_guidance_returns_its_target():
    np.testing.assert_allclose(purified("ilvr:factor=1:stop=0"), X, atol=1e-6)
    np.testing.assert_allclose(purified("oap-guided:strength=1", lambda u: 0 * u + 0.2), 0.6, atol=1e-6)


def test_gdmp_in_rounds_follows_its_formulas():
    with jax.enable_x64():
        u = state = 2 * X.astype(float) - 1
        for left, stream in ((6, Stream.FORWARD), (3, Stream.ROUND)):
            z = normal(KEYS, stream, 3, u)
            state = ALPHA_BAR[3] ** 0.5 * state + (1 - ALPHA_BAR[3]) ** 0.5 * z
            for t, address in zip((3, 2, 1), range(left, 0, -1), strict=False):
                now, then, s = ALPHA_BAR[t], ALPHA_BAR[t - 1], t / 1000
                beta, noise = 1 - now / then, -np.sqrt(-np.expm1(-0.1 * s - 9.95 * s * s)) * support.score(state, s)
                estimate = np.clip((state - (1 - now) ** 0.5 * noise) / now**0.5, -1, 1)
                mean = (then**0.5 * beta * estimate + (1 - beta) ** 0.5 * (1 - then) * state) / (1 - now)
                target = now**0.5 * u + (1 - now) ** 0.5 * normal(KEYS, Stream.GUIDE, address, u)
                scale = 3 * 60_000 * (1 - now) ** 0.5 / (16 / 255 * now**0.5)
                mean -= beta * scale * 2 * (state - target) / support.N
                state = mean + (t > 1) * beta**0.5 * normal(KEYS, Stream.REVERSE, address, u)
        ours = jaxpure.load_purifier("gdmp:horizon=3:rounds=2:strength=60000", support.score)(KEYS, X.astype(float))
        np.testing.assert_allclose(ours, (state + 1) / 2, atol=1e-7)


def test_filters_match_scipy_and_pytorch():
    def blur(x):
        return ndimage.gaussian_filter(x.astype(float), (0, 1.5, 1.5, 0), mode="constant", radius=(0, 5, 5, 0))

    a, b = X, support.images(2, 1)
    m, n = blur(a), blur(b)
    structure = (2 * (blur(a * b) - m * n) + 9e-4) / (blur(a * a) - m * m + blur(b * b) - n * n + 9e-4)
    expected = ((2 * m * n + 1e-4) / (m * m + n * n + 1e-4) * structure).mean((1, 2, 3))
    np.testing.assert_allclose(guides.ssim(a, b), expected, atol=1e-5)
    np.testing.assert_allclose(purified("blur:sigma=1"), ndimage.gaussian_filter(X, (0, 1, 1, 0)), atol=1e-6)

    scaled = torch.tensor(np.pad(X, ((0, 0), (16, 16), (16, 16), (0, 0)), "symmetric")).permute(0, 3, 1, 2)
    for side in (10, 40):
        scaled = torch.nn.functional.interpolate(scaled, side, mode="bicubic", antialias=True)
    np.testing.assert_allclose(low_pass(X, 4), scaled[..., 16:24, 16:24].permute(0, 2, 3, 1), atol=1e-6)


@pytest.mark.parametrize(("quality", "side"), [(25, 32), (75, 27)])
def test_jpeg_is_pillows_but_for_its_integer_arithmetic(quality, side):
    pixels, theirs = load_data("demo-images").images[:, :side, :side], []
    for picture in pixels:
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality)
        theirs.append(np.asarray(Image.open(file), float))
    ours = 255 * jaxpure.load_purifier("jpeg", quality=quality)(None, pixels / np.float32(255))
    assert np.abs(ours - np.stack(theirs)).mean() < 0.5 < np.abs(pixels - np.stack(theirs)).mean() / 5


def test_the_opposite_path_descends_within_its_bounds():
    def logits(x):
        return support.logits(x)[:, :2]

    labels, budget = np.array([0, 1]), 8 / 255
    data, settings = Dataset.from_arrays("X", np.asarray(X), labels), [PGDSettings(iterations=n) for n in range(7)]
    path = [ClassifierAttack(as_pytree(logits), each, 0, descend=True)(data) for each in settings]
    np.testing.assert_allclose([np.abs(x - X).max() for x in path], np.minimum(np.arange(7) / 4, 1) * budget, atol=1e-6)
    losses = np.array([-special.log_softmax(logits(x), 1)[[0, 1], labels] for x in path])
    assert (np.diff(losses, axis=0) <= 1e-6).all()
    assert (losses[-1] < losses[0]).all()


@jax.jit
def divergence_and_transfer(source, reference):
    s, r = source.reshape(-1, 3), reference.reshape(-1, 3)
    own = colour.transport_cost(s, s) + colour.transport_cost(r, r)
    return colour.transport_cost(s, r) - own / 2, colour.transfer(source, reference, 8)


def plain_sinkhorn(s, r):
    costs, h = 0.5 * np.square(s[:, None] - r).sum(-1), np.zeros(len(r))
    for _ in range(100):
        p = -0.01 * special.logsumexp((h - costs) / 0.01, 1, 1 / len(r))
        h = -0.01 * special.logsumexp((p[:, None] - costs) / 0.01, 0, 1 / len(s))
    return p.mean() + h.mean()


def black_with_a_white_point(points):
    return np.eye(points, 1).repeat(3, 1)


@pytest.mark.parametrize(
    ("s", "r"),
    [
        pytest.param(*X.reshape(2, -1, 3).astype(float), id="images"),
        # Nearly all mass must move between colours whose entry of the plan underflows at first.
        pytest.param(black_with_a_white_point(256), 1 - black_with_a_white_point(200), id="opposites"),
    ],
)
def test_sinkhorn_and_its_gradient_follow_the_plain_iteration(s, r):
    cost, gradient = jax.jit(jax.value_and_grad(colour.transport_cost))(s, r)
    assert float(cost) == pytest.approx(plain_sinkhorn(s, r), rel=1e-5)
    step = 1e-5 * np.random.default_rng(0).uniform(size=s.shape)
    difference = (plain_sinkhorn(s + step, r) - plain_sinkhorn(s - step, r)) / 2
    assert float((gradient * step).sum()) == pytest.approx(difference, rel=1e-3)


def test_colour_transfer():
    source, other, offset = X[0], X[1], np.float32([0.1, -0.05, 0.02])
    shuffled = np.random.default_rng(0).permutation(other.reshape(-1, 3)).reshape(other.shape)
    for reference, (divergence, image) in (
        (source, (0, source)),
        (source + offset, (0.5 * offset @ offset, source + offset)),
        (shuffled, divergence_and_transfer(source, other)),
    ):
        found = divergence_and_transfer(source, reference)
        assert float(found[0]) == pytest.approx(float(divergence), abs=1e-6)
        np.testing.assert_allclose(found[1], image, atol=1e-4)


def test_the_dual_path_takes_the_nearest_palette_and_gives_back_the_colours():
    palettes = jnp.stack([X[0] + 0.15, X[0] - 0.05, 0.2 * X[0]])
    darkening = Restoring(as_pytree(lambda u: u - 0.1))
    rounds = jax.jit(DualPath.trace)(DualPath((darkening,), palettes, 8), KEYS[:1], X[:1])[0]
    for found, shift in zip(rounds, (-0.05, -0.05, -0.05, -0.1, -0.05), strict=True):
        np.testing.assert_allclose(found[0, 0], X[0] + shift, atol=1e-4)


def test_adp_shrinks_a_linear_score_by_a_twentieth_a_step():
    with jax.enable_x64():
        x = X.astype(float)
        np.testing.assert_allclose(
            ADP(as_pytree(lambda u: -u / 2), 0.0, 10)(KEYS, x) - 0.5, 0.95**10 * (x - 0.5), atol=1e-10
        )
        np.testing.assert_array_equal(ADP(as_pytree(lambda u: 0 * u), 0.0, 3)(KEYS, x), x)


def test_langevin_dynamics_has_its_stationary_variance():
    energy = as_pytree(lambda u: 0.3 / 2 * jnp.square(u).sum((1, 2, 3)))
    np.testing.assert_allclose(ebm.EBM(energy, 0)(KEYS, X), X, atol=1e-7)
    u = 2 * ebm.EBM(energy, 60)(jaxpure.image_keys(0, np.arange(200)), support.images(200)) - 1
    assert float(u.var()) == pytest.approx(0.01**2 / (0.6 - 0.09), rel=4 * (2 / u.size) ** 0.5)


def test_disco_has_its_size_and_cascades():
    assert Model(Restorer(RestorerConfig())).parameters == 1_567_299
    once, thrice = (Restoring(as_pytree(lambda u: 2 * jnp.sin(3 * u)), cascade) for cascade in (1, 3))
    np.testing.assert_allclose(thrice(KEYS, X), once(KEYS, once(KEYS, once(KEYS, X))), atol=1e-5)
