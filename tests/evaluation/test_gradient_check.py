"""The cosine between an approximate gradient and the exact one."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.evaluation import gradient_check
from tests import support
from tests.support import flags

pytestmark = pytest.mark.usefixtures("without_checks")
X, LABELS = support.images(6) + np.float32([0.1, 0, 0]), np.zeros(6, int)  # Reddish, so that the labels are right.
QUICK = {"gradient": "bpda", "iterations": 1}


def darkening(rows):
    """Only so many of the 8 rows pass, so BPDA's gradient has a cosine of √(rows / 8)."""
    return lambda keys, x: x * (jnp.arange(8) < rows)[:, None, None]


@pytest.mark.parametrize("confidence", [1, 400], ids=["unsure", "too sure to square"])
def test_the_cosine_has_its_closed_form_and_a_poor_one_a_warning(confidence):
    def logits(x):
        return support.logits(x) + jnp.array([confidence / 5, 0, 0])

    result = jaxpure.evaluate({"five": darkening(5), "six": darkening(6)}, logits, X, LABELS, **QUICK)
    assert result.gradient.values.tolist() == [
        ["five", "bpda", 4, pytest.approx((5 / 8) ** 0.5)],
        ["six", "bpda", 4, pytest.approx((6 / 8) ** 0.5)],
    ]
    (warning,) = result.warnings
    expected = "For the purifier five, the bpda gradient has a cosine similarity of 0.791 to the exact gradient"
    assert warning.startswith(expected)


def on_the_host(keys, x):
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("purify", [darkening(0), on_the_host, lambda keys, x: x + jnp.sqrt(0 * x)])
def test_it_is_empty_where_the_exact_gradient_is_zero_or_does_not_exist(purify):
    result = jaxpure.evaluate(purify, support.logits, X, LABELS, **QUICK)
    assert result.gradient.cosine.isna().tolist() == [True]
    assert result.warnings == []


def test_an_exact_gradient_that_does_not_fit_does_not_stop_the_run(monkeypatch, caplog):
    def full(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(gradient_check, "_loss_gradient", full)
    assert jaxpure.evaluate(darkening(0), support.logits, X, LABELS, **QUICK).gradient.cosine.isna().all()
    assert "does not fit in the device's memory" in caplog.text


@pytest.mark.slow
def test_the_command_stores_it_once_for_each_approximate_mode(cli, toy, tmp_path):
    settings = {"horizons": 20, "iterations": 1, "eot": 1, "draws": 1, "out": tmp_path, "gradient": "strided,exact"}
    for images in (2, 6):
        result = cli("evaluate", *flags(toy | settings), "--images", images, "--batch", 2)
        assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "evaluate_gradient.csv")
    assert list(table) == ["purifier", "gradient", "images", "cosine"]
    assert table.values.tolist() == [["diffusion", "strided", 4, pytest.approx(1, abs=1e-4)]]
    assert "median cosine" in (tmp_path / "report.html").read_text()
    assert list(pd.read_csv(tmp_path / "evaluate_cost.csv").attack_calls) == [20 + 10, 2 * 20]
