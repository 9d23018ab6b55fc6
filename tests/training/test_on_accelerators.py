"""Half precision, and a device that does not wait for the host."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

from jaxpure.errors import RunError
from jaxpure.models.layers import Conv
from jaxpure.training import update
from jaxpure.training.loop import fit
from tests import support
from tests.runs.jobs import command


def descend(folder, batch_at, on_step=lambda step, loss: None):
    """The loss is the weight times the batch, and the weight falls by the batch a step."""
    network, options = nnx.Dict(weight=nnx.Param(jnp.zeros(()))), {"steps": 6, "save_every": 3, "on_step": on_step}
    return fit(network, lambda n, batch: n["weight"][...] * batch[0], optax.sgd(1), batch_at, folder=folder, **options)


def test_a_loss_is_read_after_the_next_step_is_sent(tmp_path, monkeypatch):
    events, send = [], update.Updates._in

    class Loss:
        def __init__(self, value, step):
            self.value, self.step = value, step

        def __float__(self):
            events.append(f"read {self.step}")
            return float(self.value)

    def watched(self, parts, state, batch, step):
        events.append(f"send {step}")
        return Loss(send(self, parts, state, batch, step), step)

    monkeypatch.setattr(update.Updates, "_in", watched)
    descend(tmp_path, lambda step: np.ones(1))
    assert events[:6] == ["send 1", "send 2", "read 1", "send 3", "read 2", "read 3"]
    assert pd.read_csv(tmp_path / "loss.csv").values.tolist() == [[step + 1, -step] for step in range(6)]


@pytest.mark.parametrize("bad", [5, 6])
def test_a_loss_that_is_not_finite_names_its_own_step_and_is_never_saved(bad, tmp_path):
    with pytest.raises(RunError, match=f"not finite at step {bad}"):
        descend(tmp_path, lambda step: np.full(1, np.nan if step + 1 == bad else 1))
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["3"]


def test_bfloat16_rounds_the_gradient_and_not_the_weights(tmp_path):
    """A step of 1e-4 is below bfloat16's resolution of these weights."""
    first, moves = np.asarray(Conv(3, 8, nnx.Rngs(0)).kernel[...]), {}
    for precision in ("float32", "bfloat16"):
        (folder := tmp_path / precision).mkdir()
        options = {"steps": 1, "folder": folder, "save_every": 1, "on_step": lambda *_: None, "precision": precision}
        trained = fit(
            Conv(3, 8, nnx.Rngs(0)),
            lambda conv, x: jnp.square(conv(x).astype(jnp.float32) - 1).mean(),
            optax.sgd(1e-3),
            lambda step: support.images(4),
            **options,
        )
        assert trained.kernel[...].dtype == jnp.float32
        moves[precision] = np.asarray(trained.kernel[...]) - first
    assert 5e-4 < support.error(moves["bfloat16"], moves["float32"]) < 2e-2


@pytest.mark.slow
def test_a_folder_keeps_the_precision_of_its_first_device(cli, toy, tmp_path, monkeypatch):
    job = [*command("training", toy, tmp_path), "--steps", 2, "--out", tmp_path / "out"]
    taken, cast = set(), update.cast_layers
    monkeypatch.setattr(update, "cast_layers", lambda network, to: taken.add(to) or cast(network, to))
    with monkeypatch.context() as accelerator:
        accelerator.setattr(jax, "default_backend", lambda: "gpu")
        assert cli(*job).status == 0
    assert json.loads((tmp_path / "out/training.json").read_text())["precision"] == "bfloat16"
    for finished in ("model", "checkpoints/2"):
        shutil.rmtree(tmp_path / "out" / finished)
    assert "precision was bfloat16 and is now float32" in cli(*job, "--precision", "float32").err
    assert cli(*job).status == 0
    assert taken == {"bfloat16"}
