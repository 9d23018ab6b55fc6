import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import map_coordinates

import jaxpure
from jaxpure import blocks
from jaxpure.errors import InputError
from tests.evaluation import linear
from tests.support import flags

pytestmark = pytest.mark.usefixtures("without_checks")
X, LABELS = linear.X[:4], linear.LABELS[:4]


def scipy_warp(images, flows):
    (_, height, width, channels), warped = images.shape, np.empty_like(images)
    rows, columns = np.indices((height, width))
    for row, channel in np.ndindex(len(images), channels):
        places = rows + flows[row, ..., 1] * height / 2, columns + flows[row, ..., 0] * width / 2
        warped[row, ..., channel] = map_coordinates(images[row, ..., channel], places, order=1, mode="grid-constant")
    return warped


def test_the_warp_is_scipys_on_an_oblong_image():
    rng = np.random.default_rng(0)
    images, flows = rng.random((2, 5, 9, 3), np.float32), rng.uniform(-0.4, 0.4, (2, 5, 9, 2)).astype(np.float32)
    np.testing.assert_allclose(blocks.warp(images, flows), scipy_warp(images, flows), atol=1e-6)


def test_stadv_follows_adam_on_pytorchs_grid_sample():
    images = torch.tensor(X).permute(0, 3, 1, 2)
    grid = torch.nn.functional.affine_grid(torch.eye(2, 3).expand(4, 2, 3), images.shape, align_corners=False)
    flow, is_label = torch.zeros(4, 8, 8, 2, requires_grad=True), torch.eye(5, dtype=bool)[LABELS]
    optimiser = torch.optim.Adam([flow], 0.01)
    for step in range(8):
        sides = (1e-6, -1e-6) if step == 0 else (0,)  # The first gradient is taken on both sides of the kink.
        samples = [torch.nn.functional.grid_sample(images, grid + flow + side, align_corners=False) for side in sides]
        warped = torch.stack(samples).mean(0).permute(0, 2, 3, 1)
        logits = (warped - 0.5).reshape(4, -1) @ torch.tensor(linear.WEIGHTS) + 100 * is_label
        padded = torch.nn.functional.pad(flow.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate").permute(0, 2, 3, 1)
        neighbours = (padded[:, row : row + 8, column : column + 8] for row, column in ((0, 1), (2, 1), (1, 0), (1, 2)))
        roughness = sum(((flow - other).square().sum(-1) + 1e-10).sqrt().sum() for other in neighbours)
        optimiser.zero_grad()
        (logits[is_label].sum() - logits.masked_fill(is_label, -np.inf).amax(1).sum() + 0.05 * roughness).backward()
        optimiser.step()
        flow.data = ((grid + flow.data).clip(-1, 1) - grid).clip(-0.05, 0.05)

    def never_broken(x):
        return (
            linear.logits(x)
            + 100 * jax.nn.one_hot(jnp.abs(x[:, None] - X).sum((2, 3, 4)).argmin(1), 4) @ is_label.numpy()
        )

    result = jaxpure.evaluate(None, never_broken, X, LABELS, attack="stadv", iterations=8)
    (flows,), (attacked,) = result.flows.values(), result.attacked.values()
    assert result.table.norm[0] == "flow" and np.abs(flows).max() == np.float32(0.05)
    np.testing.assert_allclose(flows, flow.detach(), atol=1e-4)
    np.testing.assert_allclose(attacked, scipy_warp(X, flows), atol=1e-6)


def test_no_pixel_is_sampled_beyond_the_image():
    result = jaxpure.evaluate(None, linear.logits, X, LABELS, attack="pgd", norm="flow", budget=0.5, iterations=8)
    (flows,) = result.flows.values()
    assert flows[:, :, 0, 0].min() == -1 / 8 and flows[:, -1, :, 1].max() == 1 / 8 and np.abs(flows).max() > 0.3


def test_a_users_attack_returns_its_flow():
    def one_step(logits, keys, x, labels, *, norm, budget):
        def loss(flow):
            return -logits(keys, blocks.warp(x, flow))[jnp.arange(len(x)), labels].sum()

        return 2 * budget * jnp.sign(jax.grad(loss)(jnp.zeros((*x.shape[:3], 2))))

    result = jaxpure.evaluate(None, linear.logits, X, LABELS, attack=one_step, norm="flow")
    assert np.abs(*result.flows.values()).max() == np.float32(0.05) and "projected back" in result.warnings[0]
    assert linear.robust(result)[0] < 1
    with pytest.raises(InputError, match="Under --norm flow an attack must return the flow"):
        jaxpure.evaluate(None, linear.logits, X, LABELS, attack=lambda _, keys, x, y, **__: x, norm="flow")


def test_a_run_stores_the_flow_and_attacked_checks_it(cli, toy, tmp_path):
    shared = toy | {"images": 3, "purifier": "none"}
    assert cli("evaluate", *flags(shared), "--attack", "stadv", "--iterations", 3, "--out", tmp_path / "a").status == 0
    stored = dict(np.load(*tmp_path.glob("a/attacked/*/*.npz")))
    clean = jaxpure.load_data(toy["data"])[0][:3]
    assert np.abs(stored["flow"]).max() > 0.02
    np.testing.assert_allclose(stored["images"], scipy_warp(clean, stored["flow"]), atol=1e-6)

    def scored(name, source, *more):
        return cli("evaluate", *flags(shared), "--norm", "flow", "--attacked", source, *more, "--out", tmp_path / name)

    assert scored("b", tmp_path / "a").status == 0
    first, second = (jaxpure.load_run(tmp_path / name).records("evaluate") for name in "ab")
    pd.testing.assert_frame_equal(first[["robust", "distance"]], second[["robust", "distance"]])
    assert "beyond the flow budget" in scored("c", tmp_path / "a", "--budget", 0.01).err
    np.savez(tmp_path / "swapped.npz", images=stored["images"], Flow=stored["flow"][..., ::-1])
    assert "does not reproduce the images stored with it" in " ".join(scored("d", tmp_path / "swapped.npz").err.split())
