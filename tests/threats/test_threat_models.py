"""What holds under every norm."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.errors import InputError, RunError
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.threats.host import on_host
from jaxpure.threats.norms import NORMS, threat_model
from tests import support
from tests.evaluation import linear
from tests.support import flags

pytestmark = pytest.mark.usefixtures("small_lpips")
X, LABELS = linear.X[:6], linear.LABELS[:6]
BUDGETS = {"linf": 0.02, "l2": 0.2, "l1": 0.4, "flow": 0.01, "lpips": 0.003}
NEW_NORMS = ["l1", "flow", "lpips"]


def slow_but(first, values):
    return [value if value == first else pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("norm", NORMS)
def test_a_projection_is_allowed_and_keeps_what_is_allowed(norm):
    clean = np.clip(3 * X - 1, 0, 1)
    for budget in (0.0, BUDGETS[norm]):
        threat = threat_model(norm, budget)
        far = threat.origin(clean) + np.random.default_rng(0).normal(size=threat.origin(clean).shape).astype(np.float32)
        near = on_host(threat.project, clean, far)
        assert not on_host(threat.allows, clean, far).any() and on_host(threat.allows, clean, near).all()
        # Under L2 the clip to [0, 1] follows the projection, as in the published attacks.
        assert (on_host(threat.distance, clean, near) >= (0.7 if norm == "l2" else 0.98) * budget).all()
        np.testing.assert_allclose(on_host(threat.project, clean, near), near, atol=1e-6)
        images = on_host(threat.image, clean, near)
        assert images.min() >= 0 and images.max() <= 1
    np.testing.assert_array_equal(on_host(threat.image, clean, threat.origin(clean)), clean)
    assert not on_host(threat.allows, clean, np.nan * far).any()


@pytest.mark.parametrize("norm", slow_but("flow", NEW_NORMS))
def test_auto_passes_a_masked_gradient_and_pgd_fails_the_checks(norm):
    """Under LPIPS the usual budget breaks every image, and an accuracy of 0 would leave nothing to check."""
    settings = {"norm": norm, "budget": (BUDGETS | {"lpips": 0.0015})[norm], "iterations": 30}
    (bare,) = linear.robust(jaxpure.evaluate(None, linear.logits, X, LABELS, attack="pgd", **settings))
    result = jaxpure.evaluate(linear.rounded, linear.logits, X, LABELS, attack="auto,pgd", **settings)
    auto, pgd, _ = linear.robust(result)
    assert 0 < auto <= bare < pgd == 1
    failed = result.checks.query("result == 'failed'")
    assert set(failed.attack) == {"pgd"} and "gradient" in set(failed.check)
    assert ("unbounded" in set(result.checks.check)) == (norm != "flow")


@pytest.mark.slow
@pytest.mark.parametrize("norm", NEW_NORMS)
def test_every_attack_and_gradient_mode_lowers_the_margin_through_a_chain(norm, without_checks):
    purify, x, labels = jaxpure.diffusion_purifier(support.score, 8, stride=2), X[:2], LABELS[:2]
    settings = {"norm": norm, "budget": BUDGETS[norm], "iterations": 6, "eot": 2, "draws": 2}
    attacks = [name for name, attack in ATTACKS.items() if norm in (attack.norms or NORMS)]
    modes = "classifier,bpda,straight-through,spsa,strided,surrogate,adjoint"
    attacked = jaxpure.evaluate(purify, linear.logits, x, labels, attack=attacks, **settings).attacked
    attacked |= jaxpure.evaluate(purify, linear.logits, x, labels, gradient=modes, **settings).attacked
    assert len(attacked) == len(attacks) + 7

    def margin(images):
        logits = linear.logits(images)
        return (logits[np.arange(2), labels] - np.where(np.eye(5)[labels], -np.inf, logits).max(1)).mean()

    assert [key for key, images in attacked.items() if margin(images) > margin(x) - 0.05] == []


@pytest.mark.parametrize(
    "case", slow_but("l1 auto", ["l1 auto", "flow auto", "flow stadv", "lpips auto", "lpips low-frequency"])
)
def test_targets_and_rising_budgets(case, without_checks):
    norm, attack = case.split()
    settings = {"norm": norm, "attack": attack, "budget": [BUDGETS[norm] / 10, BUDGETS[norm] * 30]}
    result = jaxpure.evaluate(None, linear.logits, X, LABELS, target=2, iterations=20, **settings)
    small, large = result.table.query("scoring == 'mean'").success
    assert small < 0.5 and large == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack": "fab-t", "norm": "l1"}, "fab-t supports the norm linf or l2, but this run's norm is l1"),
        (
            {"attack": "apgd-ce:eot=2", "norm": "LPIPS"},
            "supports the norm linf or l2 or l1, but this run's norm is lpips",
        ),
        ({"attack": "stadv", "norm": "linf"}, "stadv supports the norm flow, but this run's norm is linf"),
        ({"attack": "stadv,low-frequency"}, "low-frequency supports the norm lpips, but this run's norm is flow"),
        ({"norm": "l1", "quantize": True}, "--quantize supports only the norm linf or l2, but this run's norm is l1"),
        (
            {"norm": "flow", "protocol": "standard"},
            "--protocol standard supports only the norm linf or l2, but this run's norm is flow",
        ),
        ({"norm": "flow", "budget": 2}, "one pixel of a 32-pixel side is 1/16"),
        ({"norm": "lpips", "budget": 5}, "The usual budget is 0.05"),
        ({"norm": "flow", "attacked": X}, "bounds the flow, but .* holds only images"),
    ],
)
def test_what_a_norm_cannot_do_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        jaxpure.evaluate(None, linear.logits, X, LABELS, **settings)


@pytest.mark.parametrize("norm", slow_but("lpips", ["l1", "lpips"]))
def test_images_from_outside_are_held_to_the_budget(norm, without_checks, small_lpips):
    far, budget = np.clip(X + 0.3 * np.sign(X - 0.5), 0, 1).astype(np.float32), BUDGETS[norm]
    with pytest.raises(InputError, match=f"6 of 6 images beyond the {norm} budget"):
        jaxpure.evaluate(None, linear.logits, X, LABELS, attacked=far, norm=norm, budget=budget)

    def too_far(logits, keys, x, labels, *, norm, budget):
        return jnp.asarray(far)

    result = jaxpure.evaluate(None, linear.logits, X, LABELS, attack=too_far, norm=norm, budget=budget)
    (images,) = result.attacked.values()
    distances = np.abs(images - X).sum((1, 2, 3)) if norm == "l1" else jaxpure.blocks.lpips(X, images)
    assert (0.98 * budget < distances).all() and (distances < 1.001 * budget).all()
    assert "were projected back" in result.warnings[0]
    again = jaxpure.evaluate(None, linear.logits, X, LABELS, attacked=images, norm=norm, budget=budget)
    assert linear.robust(again) == linear.robust(result)


def test_the_judge_scores_nothing_that_the_threat_model_does_not_allow(monkeypatch):
    monkeypatch.setattr(AttackLoop, "allowed", lambda self, points, rows: np.asarray(points) + np.float32(0.1))
    with pytest.raises(RunError, match="beyond the flow budget for image 0"):
        jaxpure.evaluate(None, linear.logits, X, LABELS, attack="stadv", iterations=1)


@pytest.mark.slow
def test_one_table_has_a_group_of_columns_for_each_threat_model(cli, toy, tmp_path):
    shared = toy | {"images": 2, "purifier": "tests.support:noisy", "iterations": 2, "eot": 1, "draws": 2}
    runs = [["--attack", "low-frequency"], ["--attack", "stadv"], ["--norm", "l1", "--attack", "pgd"]]
    for index, own in enumerate(runs):
        result = cli("evaluate", *flags(shared), *own, "--out", tmp_path / str(index))
        assert result.status == 0, result.err
    assert cli("report", *(tmp_path / str(index) for index in range(3)), "--out", tmp_path / "all").status == 0
    table = pd.read_csv(tmp_path / "all/evaluate_paper.csv").query("attack == 'worst-case'")
    assert list(zip(table.norm, table.budget, strict=True)) == [("l1", 12), ("flow", 0.05), ("lpips", 0.05)]
    assert all(title in (tmp_path / "all/latex/evaluate_paper.tex").read_text() for title in ("L1 12", "LPIPS 0.05"))
