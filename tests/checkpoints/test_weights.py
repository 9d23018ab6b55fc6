"""Weights as users save them. The tensors are those of a small WideResNet, whose golden logits are the oracle."""

import argparse
import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.errors import InputError
from tests.support import ROOT, error, golden, nhwc, shared, tiny_score_file

MEAN, STD = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 0.25, 0.125])


def state(prefix="", scale=1):
    saved = torch.load(golden("tiny_wrn.pt"), weights_only=True)["state_dict"]
    return {prefix + key.removeprefix("module."): scale * value for key, value in saved.items()}


def as_module(tensors):
    root = torch.nn.Module()
    for key, tensor in tensors.items():
        module, (*path, leaf) = root, key.split(".")
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, torch.nn.Module())
            module = getattr(module, name)
        module.register_buffer(leaf, tensor)
    root.register_buffer("scratch", torch.ones(4), persistent=False)
    return root


@pytest.fixture
def opened(tmp_path):
    def save_and_open(content, **keywords):
        torch.save(content, tmp_path / "saved.pt")
        return open_model(tmp_path / "saved.pt", **keywords)

    return save_and_open


@pytest.fixture(scope="module")
def digest():
    return open_model(golden("tiny_wrn.pt")).digest()


@pytest.mark.parametrize(
    "content",
    [
        lambda: {"state_dict": state(), "args": argparse.Namespace(data=Path("data")), "losses": np.ones(3)},
        lambda: {"checkpoint": {"weights": state("net.")}, "best": torch.tensor(0.9)},
        lambda: [state("module._orig_mod.1."), {"epoch": 3}],
        lambda: state() | {"epoch": 3},
        lambda: collections.defaultdict(list, model=state("a.") | state("b.")),
        lambda: {"model": as_module(state())},
    ],
    ids=["beside objects", "other wrappers", "in a list", "beside a number", "twice", "a whole module"],
)
def test_any_wrapper_and_prefix(content, opened, digest):
    assert opened(content()).digest() == digest


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (lambda: {"state_dict": state(scale=2), "state_dict_ema": state()}, ("'state_dict'", "'state_dict_ema'")),
        (lambda: state("model.", 2) | state("ema_model.") | {"step": torch.tensor(3)}, ("'model'", "'ema_model'")),
        (lambda: {"net": state(scale=2), "b": state("module.") | {"n_averaged": torch.tensor(3)}}, ("'net'", "'b.mod")),
    ],
)
def test_a_moving_average_is_named_and_taken_on_request(content, names, opened, digest, caplog):
    assert opened(content()).digest() != digest
    assert f"the weights under {names[0]}. The file also holds their moving average, {names[1]}" in caplog.text
    assert opened(content(), ema=True).digest() == digest


def test_the_flag_takes_the_average_and_is_not_refused_without_one(cli, digest, tmp_path):
    torch.save({"state_dict": state(scale=2), "EMA": state()}, tmp_path / "both.pt")
    assert cli("convert", tmp_path / "both.pt", "--ema", "--out", tmp_path / "m").status == 0
    assert open_model(tmp_path / "m").digest() == digest
    assert "ema has no effect" in cli("convert", golden("tiny_wrn.pt"), "--ema", "--out", tmp_path / "m").err


def test_score_sdes_average_can_be_declined():
    assert open_model(golden("tiny_ddpmpp.pth"), ema=False).digest() != open_model(tiny_score_file()).digest()


@pytest.mark.parametrize(
    "content",
    [
        lambda: state("1.") | {"0.mean": MEAN.view(1, 3, 1, 1), "0.std": STD.view(1, 3, 1, 1)},
        lambda: state() | {"mu": MEAN, "sigma": STD},
        lambda: {
            "model": state("module.model.")
            | state("module.attacker.model.")
            | {f"module.{name}.new_mean": MEAN for name in ("normalizer", "attacker.normalize")}
            | {f"module.{name}.new_std": STD for name in ("normalizer", "attacker.normalize")}
        },
    ],
    ids=["a layer before", "its own buffers", "robustness package"],
)
def test_buffers_replace_the_familys_normalisation(content, opened, digest):
    model = opened(content())
    assert (model.digest(), model.mean, model.std) == (digest, (0.1, 0.2, 0.3), (0.5, 0.25, 0.125))
    assert opened(content(), mean=[0.4]).mean == (0.4, 0.4, 0.4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda: {"teacher": state(), "student": state(scale=2)},
            "several different networks, 'teacher' and 'student'",
        ),
        (lambda: state("0.") | {"1.weight": torch.eye(10)}, "also the tensor 1.weight outside it"),
        (lambda: state() | {"mean": MEAN}, "needs both a mean and a standard deviation"),
        (lambda: state() | {"mean": 255 * MEAN, "std": 255 * STD}, "pixel scale"),
        (lambda: state() | {"mean": MEAN, "std": STD, "other.std": MEAN}, "two different values of the std"),
        (lambda: state() | {"fc.bias": torch.zeros(1).expand(2**20, 2**20)}, "the limit is 16 GiB"),
    ],
)
def test_what_is_ambiguous_is_named(content, message, opened):
    with pytest.raises(InputError, match=message):
        opened(content())


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda module, x, file: torch.jit.save(torch.jit.trace(module, x), file), "a TorchScript program"),
        pytest.param(
            lambda module, x, file: torch.export.save(torch.export.export(module, (x,)), file),
            "a torch.export program",
            marks=pytest.mark.slow,
        ),
        (lambda module, x, file: np.savez(file, x=x), "a NumPy .npz archive"),
        (lambda module, x, file: np.save(file, x), "a NumPy .npy array"),
        (lambda module, x, file: file.write(b"some text"), "is not a PyTorch file: it starts with"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_another_kind_of_file_is_called_what_it_is(save, message, tmp_path):
    with (tmp_path / "weights.pt").open("wb") as file:
        save(torch.nn.Linear(2, 2), torch.zeros(1, 2), file)
    with pytest.raises(InputError, match=message) as refused:
        open_model(tmp_path / "weights.pt")
    assert "truncated" not in str(refused.value)


@pytest.mark.slow
def test_a_published_legacy_file_is_read_without_torch(tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; import jaxpure, numpy as np;"
        "x = np.load(sys.argv[2])['images'][:8] / np.float32(255);"
        "np.save(sys.argv[3], jaxpure.load_classifier(sys.argv[1])(x))"
    )
    files = [shared("data/resnet20-12fca82f.th"), shared("data/cifar10_test.npz"), tmp_path / "logits.npy"]
    subprocess.run([sys.executable, "-c", program, *files], check=True, cwd=ROOT, capture_output=True)
    assert error(np.load(files[2]), np.load(shared("data/resnet20_logits_first64.npy"))[:8]) < 1e-5


def test_a_normalising_layer_gives_the_golden_logits(tmp_path):
    torch.save(state("1.") | {"0.mean": MEAN, "0.std": STD}, tmp_path / "saved.pt")
    stored = np.load(golden("tiny_wrn.npz"))
    pixels = nhwc(stored["x"]) * STD.numpy() + MEAN.numpy()
    assert error(jaxpure.load_classifier(tmp_path / "saved.pt")(pixels), stored["y"]) < 1e-5
