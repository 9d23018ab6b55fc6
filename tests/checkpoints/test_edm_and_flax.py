"""The two kinds of file that `torch.save` did not write."""

import pickle
import re
import sys
import types

import numpy as np
import pytest
import torch
from flax import serialization, traverse_util

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.weights import read_weights
from jaxpure.errors import InputError
from tests.support import golden


class Persistent:
    """One of EDM's objects, as data that pickles as it came."""

    def __init__(self, meta):
        self.meta, self.state = meta, meta["state"]

    def __reduce__(self):
        return _reconstruct_persistent_obj, (self.meta,)

    def __getitem__(self, name):
        return self.state["_modules"][name]


def _reconstruct_persistent_obj(meta):
    return Persistent(meta)


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


@pytest.fixture
def edited(monkeypatch, tmp_path):
    """Opens the golden EDM file after a change to its denoiser."""
    persistence = types.SimpleNamespace(_reconstruct_persistent_obj=_reconstruct_persistent_obj)
    monkeypatch.setitem(sys.modules, "torch_utils", types.SimpleNamespace(persistence=persistence))
    monkeypatch.setitem(sys.modules, "torch_utils.persistence", persistence)

    def reopen(change):
        content = pickle.loads(golden("tiny_edm.pkl").read_bytes())
        change(content["ema"])
        (tmp_path / "edm.pkl").write_bytes(pickle.dumps(content))
        monkeypatch.setattr(persistence, "_reconstruct_persistent_obj", pytest.fail)
        return open_model(tmp_path / "edm.pkl")

    return reopen


def test_the_source_in_a_pickle_never_runs(edited, tmp_path):
    model = edited(lambda top: top.meta.update(module_src=f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert model.identity() == open_model(golden("tiny_edm.pkl")).identity()
    assert not (tmp_path / "ran").exists()


def test_the_data_deviation_is_the_files(edited):
    assert edited(lambda top: top.state.update(sigma_data=0.25)).network.config.sigma_data == 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda top: top.state.update(label_dim=10), "class-conditional"),
        (lambda top: top.meta.update(class_name="VPPrecond"), "holds a VPPrecond"),
        (lambda top: top["model"].meta.update(class_name="DhariwalUNet"), "unsupported layer, DhariwalUNet"),
        (
            lambda top: top["model"]["map_noise"].meta.update(class_name="FourierEmbedding"),
            "unsupported layer, FourierEmbedding",
        ),
        (lambda top: top["model"]["enc"]["16x16_block0"].state.update(num_heads=2), "num_heads = 2"),
        (
            lambda top: top["model"]["enc"]["16x16_down"]["conv0"].state["_buffers"]["resample_filter"].mul_(2),
            "resample_filter is not the mean",
        ),
    ],
)
def test_other_models_of_edm_are_refused_by_name(edited, change, message):
    with pytest.raises(InputError, match=message):
        edited(change)


def test_a_state_dict_of_edm_gives_the_same_model(tmp_path, caplog):
    tensors = read_weights(golden("tiny_edm.pkl")).tensors
    torch.save({f"model.{k}": torch.tensor(v) for k, v in tensors.items() if k != "sigma_data"}, tmp_path / "edm.pt")
    assert open_model(tmp_path / "edm.pt").identity() == open_model(golden("tiny_edm.pkl")).identity()
    assert "jaxpure assumes sigma_data = 0.5" in caplog.text


def test_the_average_of_a_flax_file_is_taken_unless_refused(tmp_path):
    content = serialization.msgpack_restore(golden("tiny_ddpmpp_flax").read_bytes())
    for name, parameters in {"average": content["params_ema"], "plain": content["optimizer"]["target"]}.items():
        (tmp_path / name).write_bytes(serialization.msgpack_serialize({"params": parameters}))
    average, plain = (open_model(golden("tiny_ddpmpp_flax"), ema=ema).digest() for ema in (None, False))
    assert average == open_model(tmp_path / "average").digest() != plain == open_model(tmp_path / "plain").digest()


def as_old_flax_saves(tensors):
    """The PyTorch port's weights, each module named by its kind and numbered among its kind."""
    modules = {}
    for key, value in tensors.items():
        index, rest = re.fullmatch(r"all_modules\.(\d+)\.(.*)", key).groups()
        modules.setdefault(int(index), {})[rest] = value
    counts, flat = {}, {}
    for _, own in sorted(modules.items()):
        signs = {"W": "GaussianFourierProjection", "NIN_0.W": "AttnBlockpp", "Conv2d_0.weight": "Downsample"}
        kind = next(
            (name for key, name in (signs | {"Dense_0.bias": "ResnetBlockBigGANpp"}).items() if key in own), None
        )
        kind = kind or {1: "GroupNorm", 2: "Dense", 4: "Conv"}[own["weight"].ndim]
        counts[kind] = counts.get(kind, -1) + 1
        for key, value in own.items():
            path = f"{kind}_{counts[kind]}.{key}"
            if "GroupNorm" in path:
                flat[path.replace("weight", "scale")] = value.reshape(1, 1, 1, -1)
            elif key.endswith("weight"):
                moved = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
                flat[path if kind == "Downsample" else path.replace("weight", "kernel")] = moved
            else:
                flat[path] = value
    return serialization.msgpack_serialize({"params_ema": traverse_util.unflatten_dict(flat, sep=".")})


@pytest.mark.parametrize("name", ["tiny_ddpmpp.pth", "tiny_ncsnpp.pth", "tiny_ncsnpp_fourier.pth"])
def test_a_flax_file_gives_the_model_of_its_pytorch_port(name, tmp_path):
    (tmp_path / "checkpoint_1").write_bytes(as_old_flax_saves(read_weights(golden(name)).tensors))
    assert open_model(tmp_path / "checkpoint_1").identity() == open_model(golden(name)).identity()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: golden("tiny_ddpmpp_flax").read_bytes()[:100_000], "truncated"),
        (lambda: golden("tiny_edm.pkl").read_bytes()[:100_000], "truncated"),
        (lambda: serialization.msgpack_serialize({"params": {"Dense_0": np.ones(2)}}), "not have score_sde's layout"),
        (lambda: serialization.msgpack_serialize({"params": {"Conv_0": {"kernel": "text"}}}), "not an array of floats"),
    ],
)
def test_a_broken_file_is_called_what_it_is(content, message, tmp_path):
    (tmp_path / "checkpoint_1").write_bytes(content())
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "checkpoint_1")
