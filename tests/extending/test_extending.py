"""The recipes of docs/architecture.md. Each example is one file of this folder, and gets one row in one table."""

import numpy as np
import pandas as pd
import pytest
import torch

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS, Attack, Component
from jaxpure.checkpoints.families import FAMILIES, CheckpointFormat, Family
from jaxpure.diffusion.sampler import SAMPLERS
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.threats.norms import NORMS, Norm
from tests import support
from tests.extending import flow, linear, momentum, quantizing
from tests.support import flags


def test_a_new_purifier(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(PURIFIERS, "quantize", quantizing.QuantizingOptions)
    assert "Fewer bits for each channel (bits)" in cli("list").out
    x = support.images(2)
    np.testing.assert_array_equal(jaxpure.load_purifier("quantize", bits=1)(None, x), x > 0.5)
    settings = toy | {"images": 6, "iterations": 4, "gradient": "exact,bpda", "out": tmp_path / "run"}
    assert "bits must be from 1 to 8" in cli("evaluate", *flags(settings), "--purifier", "quantize:bits=9").err
    assert cli("evaluate", *flags(settings), "--purifier", "quantize:bits=8").status == 0
    assert list(pd.read_csv(tmp_path / "run/evaluate.csv").query("scoring == 'mean'").robust) == [1, 0, 0]


def test_a_new_attack(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(ATTACKS, "momentum", Attack("PGD with momentum", (Component("momentum", momentum.Momentum),)))
    assert "PGD with momentum" in cli("list").out
    settings = toy | {"images": 6, "iterations": 4, "purifier": "none", "attack": "momentum", "out": tmp_path / "run"}
    assert cli("evaluate", *flags(settings)).status == 0
    row = pd.read_csv(tmp_path / "run/evaluate.csv").iloc[0]
    assert (row.attack, row.clean, row.robust) == ("momentum", 1, 0)


def test_a_new_threat_model(cli, monkeypatch):
    row = Norm(
        "Brightness", "A shift of all values", "tests.extending.brightness:Brightness", 0.1, can_span_all_images=False
    )
    monkeypatch.setitem(NORMS, "brightness", row)
    assert "A shift of all values" in cli("list").out
    x = np.float32([0.55, 0.59, 0.61, 0.7])[:, None, None, None] * np.ones((4, 8, 8, 3), np.float32)

    def is_bright(x):
        return (x.mean((1, 2, 3)) - 0.5)[:, None] * np.float32([1, -1])

    table = jaxpure.evaluate(None, is_bright, x, [0] * 4, norm="brightness", iterations=10).table
    assert (table.attack[0], table.budget[0], table.robust[0]) == ("auto", 0.1, 0.5)


def test_a_new_sampler(cli, toy, tmp_path, monkeypatch):
    """The flow keeps a Gaussian's quantiles, so its gain is the ratio of the two deviations."""
    monkeypatch.setitem(SAMPLERS, "flow", flow.Flow())
    assert "probability flow" in cli("list").out
    settings = {"score": toy["score"], "data": toy["data"], "images": 1, "horizons": 100, "positions": 0}
    assert (
        cli("injection", *flags(settings), "--sampler", "flow", "--method", "tangent", "--out", tmp_path / "run").status
        == 0
    )
    signal = np.exp(-0.1 * 0.1 - 9.95 * 0.1**2)
    expected = (support.VARIANCE / (signal * support.VARIANCE + 1 - signal)) ** 0.5
    assert pd.read_csv(tmp_path / "run/injection.csv").ratio[0] == pytest.approx(expected, rel=0.01)


def test_a_new_model_family(cli, tmp_path, monkeypatch):
    checkpoints = CheckpointFormat("linear classifier", "probe.", linear.empty_model, linear.key_table)
    monkeypatch.setitem(FAMILIES, "linear", Family(linear.LinearClassifier, linear.LinearConfig, checkpoints))
    torch.manual_seed(0)
    module, x = torch.nn.ModuleDict({"probe": torch.nn.Linear(support.N, 4)}), support.images(2)
    torch.save(module.state_dict(), tmp_path / "linear.pth")
    result = cli("convert", tmp_path / "linear.pth", "--out", tmp_path / "model")
    assert result.status == 0, result.err
    expected = module.probe(torch.tensor(x).permute(0, 3, 1, 2).flatten(1)).detach()
    np.testing.assert_allclose(jaxpure.load_classifier(tmp_path / "model")(x), expected, atol=1e-6)
