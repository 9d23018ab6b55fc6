"""A user's attack, and images that were attacked elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import jaxpure
from jaxpure.errors import RunError
from jaxpure.evaluation import job
from tests import support
from tests.evaluation.stopping import interrupted_when
from tests.support import curved_logits, flags

pytestmark = pytest.mark.usefixtures("without_checks")
X = support.images(6)
LABELS = np.asarray(curved_logits(X).argmax(-1))
HERE, NOISY = "tests.evaluation.test_outside_attacks", "tests.support:noisy"


def fgsm(logits, keys, x, labels, *, norm, budget, scale=1.0):
    gradient = jax.grad(lambda x: -jax.nn.log_softmax(logits(keys, x))[jnp.arange(len(x)), labels].sum())(x)
    return np.asarray(x + scale * budget * jnp.sign(gradient))


def evaluate(purifier=None, **options):
    return jaxpure.evaluate(purifier, curved_logits, X, LABELS, **{"budget": 0.01} | options)


def test_a_users_attack_sees_the_defended_model_and_is_scored_as_ours_is():
    result = evaluate(lambda keys, x: x[:, ::-1] ** 2, attack=[fgsm, "pgd"], iterations=1, step=0.01, batch=4)
    np.testing.assert_allclose(*(result.attacked["purifier", name, "exact"] for name in ("fgsm", "pgd")), atol=1e-7)
    table = result.table.set_index("attack")
    assert list(table.robust["fgsm"]) == list(table.robust["pgd"])
    assert table.iterations["fgsm"].isna().all()
    assert result.cost.set_index("attack").classifier_calls.isna().to_dict() == {"fgsm": True, "pgd": False}


def test_its_keys_are_not_those_of_the_scoring():
    def cancels_the_noise(logits, keys, x, labels, *, norm, budget):
        """Right for one purifier under its own keys alone."""
        wrong = np.eye(3, dtype=np.float32)[(labels + 1) % 3][:, None, None]
        return x + 0.01 * wrong - shift(keys)

    def shift(keys):
        return jax.vmap(lambda key: jax.random.uniform(key, (1, 1, 3), minval=-0.2, maxval=0.2))(keys)

    grey, options = np.full((64, 2, 2, 3), 0.5, np.float32), {"attack": cancels_the_noise, "budget": 0.3, "draws": 1}
    result = jaxpure.evaluate(lambda keys, x: x + shift(keys), support.logits, grey, [0] * 64, **options)
    assert result.table.robust[0] > 0.15


def test_what_it_returns_is_brought_within_the_budget_with_a_warning():
    result = evaluate(attack=[f"{HERE}:fgsm:scale=30", f"{HERE}:fgsm"])
    np.testing.assert_allclose(*result.attacked.values(), atol=1e-7)
    (warning,) = result.warnings
    assert "scale=30 (exact) on the purifier none: 6 of the attacked images exceeded the budget" in warning


@pytest.mark.parametrize(
    ("attack", "options", "error", "message"),
    [
        (lambda logits, x, labels: x, {}, jaxpure.InputError, r"cannot be called as attack\(logits, keys, x, labels"),
        (fgsm, {"target": 1}, jaxpure.InputError, "norm, budget, target"),
        (lambda f, keys, x, y, **_: x[0], {}, jaxpure.InputError, r"returned float32 of shape \(8, 8, 3\)"),
        (lambda f, keys, x, y, **_: x.at[2, 0].set(jnp.nan), {}, RunError, "not finite for image 2"),
    ],
)
def test_bad_attacks(attack, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(attack=attack, **options)


def test_a_function_named_as_one_of_ours_does_not_give_way_to_it():
    def pgd(logits, keys, x, labels, *, norm, budget):
        return x

    result = evaluate(attack=pgd)
    np.testing.assert_array_equal(result.attacked["none", "own-pgd", "exact"], X)
    assert "every attacked image equals its clean image" in result.warnings[0]


@pytest.fixture(scope="module")
def saved(toy, tmp_path_factory):
    """The first six toy images, of which the first, third and fifth are broken, as each program saves them."""
    folder, (x, y) = tmp_path_factory.mktemp("saved"), jaxpure.load_data(toy["data"], 6)
    attacked = np.where((np.arange(6) % 2 == 0)[:, None, None, None], jaxpure.pgd(support.logits, x, y), x)
    nchw = torch.tensor(attacked).permute(0, 3, 1, 2)
    torch.save({"adv_complete": nchw}, folder / "aa.pth")
    torch.save([nchw, torch.tensor(y)], folder / "pair.pt")
    np.savez(folder / "both.npz", x=x, x_adv=attacked)
    np.savez(folder / "reversed.npz", attacked[::-1])
    np.savez(folder / "labelled.npz", images=attacked, labels=y[::-1])
    np.savez(folder / "small.npz", attacked[:, :4, :4])
    torch.save({"apgd-ce": nchw}, folder / "single.pth")
    return folder


def test_files_replace_the_default_attack(saved, cli, toy, tmp_path):
    files = [saved / name for name in ("aa.pth", "pair.pt", "both.npz")]
    attacked = [word for file in files for word in ("--attacked", file)]
    result = cli("evaluate", *flags(toy), "--purifier", "none", *attacked, "--budget", "1/255,8/255", "--out", tmp_path)
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "evaluate.csv").query("scoring == 'mean'")
    assert list(table.attack) == [*map(str, files), "worst-case"]
    assert table[["images", "clean", "robust"]].drop_duplicates().values.tolist() == [[6, 1, 0.5]]
    assert result.err.count("Skipping a budget that the attacked images exceed.") == 3
    assert list(table.budget) == pytest.approx([8 / 255] * 4)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (
            "aa.pth",
            {"budget": "4/255"},
            "3 of 6 images beyond the linf budget of 0.01569, at distances of up to 0.03137",
        ),
        ("aa.pth", {"norm": "l2", "budget": 0.1}, "beyond the l2 budget"),
        ("aa.pth", {"images": 7}, "holds only 6 attacked images, but 7 are selected"),
        ("reversed.npz", {}, "6 of 6 images beyond"),
        ("labelled.npz", {}, "has the label 2, but the selected clean image in that row has the label 0"),
        ("small.npz", {}, "shape (4, 4, 3)"),
        ("single.pth", {}, "'adv_complete'. Its arrays are: apgd-ce"),
        ("absent.npz", {}, "is not an .npz"),
        (".", {}, "holds neither the attacked images of a jaxpure run nor"),
    ],
)
def test_files_that_cannot_be_the_attacked_images(file, options, message, saved, cli, toy, tmp_path):
    result = cli("evaluate", *flags(toy | options), "--attacked", saved / file, "--out", tmp_path / "run")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_runs_own_images_transfer(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_CHUNK_PIXELS", 0)
    settings = toy | {"purifier": NOISY, "subset_seed": 3, "draws": 3, "batch": 16}
    source = jaxpure.run("evaluate", tmp_path / "source", **settings, attack="pgd", images=20, iterations=2, eot=1)
    assert len(list(tmp_path.glob("source/attacked/*/*.npz"))) == 2
    scored = jaxpure.run("evaluate", tmp_path / "scored", **settings, attacked=tmp_path / "source")
    np.testing.assert_array_equal(*(np.stack(run.records("evaluate").robust) for run in (source, scored)))
    assert f"no attack on “{NOISY}” had access to the purifier in this run" in scored.findings[-1]
    with pytest.raises(jaxpure.InputError, match="has the id"):
        jaxpure.run("evaluate", tmp_path / "other", **settings | {"subset_seed": 4}, attacked=tmp_path / "source")


@pytest.mark.parametrize("inside_a_stage", [True, False])
def test_an_unfinished_attack_is_not_scored(inside_a_stage, toy, tmp_path):
    settings = toy | {"purifier": "none", "images": 2, "budget": 1e-3}
    with interrupted_when(lambda saved: (saved.search is not None) == inside_a_stage), pytest.raises(KeyboardInterrupt):
        jaxpure.run("evaluate", tmp_path / "source", **settings, attack="autoattack-rand", iterations=2)
    with pytest.raises(jaxpure.InputError, match="is not finished"):
        jaxpure.run("evaluate", tmp_path / "scored", **settings, attacked=tmp_path / "source")


def test_a_file_is_rounded_within_the_budget():
    """Plain rounding would take 1.6 pixel steps to 2."""
    x = np.full((2, 4, 4, 3), 128, np.uint8)
    options = {"attacked": {"file": (x + np.float32(1.6)) / 255}, "budget": 1.6 / 255, "quantize": True}
    (images,) = jaxpure.evaluate(None, support.logits, x, [0, 0], **options).attacked.values()
    np.testing.assert_array_equal(images, (x + 1) / np.float32(255))
