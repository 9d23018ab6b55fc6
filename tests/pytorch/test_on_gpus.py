"""What PyTorch and JAX need in order to share a GPU, staged on a CPU."""

import threading

import jax
import numpy as np
import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

import jaxpure
from jaxpure.devices.memory import with_first_that_fits
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.pytorch import defended
from jaxpure.pytorch.precision import without_tf32
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from tests import support
from tests.hardware import use_gpu
from tests.pytorch.modules import Of

X, KEYS = support.images(4), jaxpure.image_keys(0, range(4))


def switches():
    return tuple(each.fp32_precision for each in (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul))


@pytest.fixture(autouse=True)
def _pytorchs_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = True


def test_both_passes_of_a_module_run_without_tf32():
    torch.set_float32_matmul_precision("high")  # As many training scripts begin.
    seen = set()

    def watch(_, x):
        seen.add(("forward", cudnn.allow_tf32, cuda.matmul.allow_tf32, *switches()))
        if x.requires_grad:
            x.register_hook(lambda _: seen.add(("backward", cudnn.allow_tf32, cuda.matmul.allow_tf32, *switches())))
        return 2 * x

    purify = jaxpure.load_purifier(Of(watch), in_torch=True)
    jax.grad(lambda x: purify(KEYS, x).sum())(X).block_until_ready()
    assert seen == {(which, False, False, *["ieee"] * 4) for which in ("forward", "backward")}
    assert (switches(), cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (("tf32",) * 4, True, "high")


def test_settings_of_the_newer_interface_come_back():
    cudnn.rnn.fp32_precision, cuda.matmul.fp32_precision = "ieee", "tf32"
    before = switches()
    with without_tf32():
        assert switches() == ("ieee",) * 4
    assert switches() == before


def test_a_callback_that_ends_leaves_tf32_off_for_another_devices():
    entered, leave = threading.Event(), threading.Event()

    def first():
        with without_tf32():
            entered.set()
            leave.wait(60)

    (thread := threading.Thread(target=first)).start()
    entered.wait(60)
    with without_tf32():
        leave.set()
        thread.join()
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_run_records_the_precision_that_its_module_has(precision, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    weight = torch.nn.Parameter(torch.ones((), dtype=getattr(torch, precision)))
    monkeypatch.setattr(support, "module", Of(lambda self, x, s: -self.weight * x, weight=weight), raising=False)
    content = toy | {"score": "tests.support:module", "in_torch": True, "images": 1, "batch": 1, "injection": {}}
    stored = open_study(parse_study(content, {}), tmp_path).description.as_json()
    assert stored["precision"] == {"chains": precision, "shared injection": precision}
    is_warned = "too coarse for the injection experiment with shared noise" in str(stored["warnings"])
    assert is_warned == (precision == "bfloat16")


def test_the_batch_is_halved_when_pytorch_runs_out_of_memory():
    def small_device(_, x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x.mean((2, 3))

    logits = jaxpure.load_classifier(Of(small_device), in_torch=True)
    assert len(with_first_that_fits(lambda batch: np.asarray(logits(X[:batch])), [4, 2])) == 2


@pytest.mark.parametrize(
    ("has_cuda", "library", "moves"), [(True, True, ["cuda:1"]), (False, True, ["cpu"]), (True, False, [])]
)
def test_a_hub_classifier_moves_to_the_gpu_that_jax_has(has_cuda, library, moves, monkeypatch, caplog):
    asked = []
    use_gpu(monkeypatch, "9.0", number=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, device: asked.append(str(device)) or self)
    TorchModel.of("owner/name", torch.nn.Linear(2, 2), True, origin={"library": "timm"} if library else {})
    assert asked == moves
    assert ("owner/name runs on the CPU" in caplog.text) != has_cuda


class OnSecondGpu(torch.Tensor):
    """It says that it is on cuda:1, and goes through PyTorch's own checks for an export."""

    device, is_cuda = torch.device("cuda", 1), True

    def get_device(self):
        return 1

    def is_pinned(self):
        return False

    def __dlpack_device__(self):
        return torch.empty(0).__dlpack_device__()

    def __dlpack__(self, stream):
        return super().__dlpack__(stream=-1)


@pytest.mark.parametrize(("jax_has", "is_shared"), [(1, True), (0, False)])
def test_a_tensor_on_the_second_gpu_is_shared_if_jax_has_that_gpu(jax_has, is_shared, monkeypatch):
    current = [0]

    def exchange(index):
        before, current[0] = current[0], index
        return before

    use_gpu(monkeypatch, "9.0", number=jax_has)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    tensor = torch.arange(64.0).as_subclass(OnSecondGpu)
    with pytest.raises(BufferError, match="different CUDA device"):
        jax.dlpack.from_dlpack(tensor)
    array = defended.to_jax(tensor)
    np.testing.assert_array_equal(array, np.arange(64))
    assert (array.committed, current) == (is_shared, [0])
