"""That the benchmark runs and counts its work rightly. No test looks at how fast anything is."""

import io
import json
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import torch

from jaxpure import diffusion_purifier
from jaxpure.checks import bench, time_jax, time_torch
from jaxpure.checks.settings import TASKS, BenchSettings
from jaxpure.checks.workload import Workload
from jaxpure.errors import InputError
from jaxpure.inputs.environment import environment
from jaxpure.kernels.attention import attend_fused
from jaxpure.kernels.fused import fused_convolve
from jaxpure.report.bench import bench_display
from tests.kernels.test_fused import case
from tests.support import CountedScore, flags, tiny_score_file


@pytest.mark.parametrize("task", TASKS)
def test_pytorch_does_the_work_that_it_is_credited_with(task):
    calls = []
    workload = Workload("torch-eager", "model", task, "float32", (2,), 20)
    time_torch.chain_task(workload, lambda x, s, z: calls.append(len(x)) or x + z, torch.rand(2, 3, 4, 4))()
    assert workload.evaluations(2) == (220 if task == "injection" else 40)
    assert sum(calls) == workload.evaluations(2) * (2 if task == "gradient" else 1)


@pytest.mark.parametrize("keeps", [False, True])
def test_both_sides_of_the_gradient_recompute_or_neither(keeps, monkeypatch):
    calls, score = [], CountedScore()
    workload = Workload("torch-eager", "model", "gradient", "float32", (2,), 3, keeps=keeps)
    time_torch.chain_task(workload, lambda x, s, z: calls.append(len(x)) or x + z, torch.rand(2, 3, 4, 4))()
    monkeypatch.setattr(time_jax, "_image_shape", lambda score: (4, 4, 3))
    monkeypatch.setattr(time_jax, "_purifier", lambda workload, score: diffusion_purifier(score, workload.steps))
    time_jax._program(workload, score, 2)[1]()
    assert score.take()[0] == sum(calls) == (6 if keeps else 12)


@pytest.mark.draws
def test_the_table_and_plot_of_given_timings(cli, tmp_path, monkeypatch):
    rates = {"jaxpure": (6, 12), "torch-eager": (4, 3), "torch-best": (8,)}
    facts = environment(()) | {"flops_per_evaluation": 5, "matrix_flops_per_s": 100, "copy_bytes_per_s": 48}
    facts |= {"reference": "twin", "torch_eager_precision": "float32", "torch_best_precision": "bfloat16"}
    facts |= {"image_size": 32, "matrix_precision": "float32"}
    row = {"compile_s": 1, "cached_compile_s": 1, "peak_bytes": 2**30, "bytes_per_evaluation": 2}

    def given(function, workload, *platform):
        if function is bench.survey:
            return facts
        timed = zip(workload.batches, rates[workload.implementation], strict=True)
        counted = {"matrix_flops_per_evaluation": 2} if workload.implementation == "jaxpure" else {}
        return [row | counted | {"batch": batch, "evals_per_s": rate} for batch, rate in timed], None

    monkeypatch.setattr(bench, "isolated", given)
    result = cli("bench", "--tasks", "sample", "--batch", "2,4", "--against", "torch", "--out", tmp_path)
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "bench.csv")
    assert (list(table.batch), list(table.jaxpure_speedup)) == ([4, 2, 2], [1, 3, 1.5])
    np.testing.assert_array_equal(table.matrix_share, [0.24, 0.2, np.nan])  # bfloat16 has another ceiling.
    assert table.copy_share[0] == 0.5
    assert (tmp_path / "bench.png").exists()


@pytest.mark.parametrize(("keeps", "passes"), [(True, 2), (False, 3)])
def test_pytorchs_gradient_is_credited_with_the_passes_that_it_makes(keeps, passes):
    table = bench.BenchTable({"flops_per_evaluation": 5})
    table.add(Workload("torch-eager", "model", "gradient", "float32", (2,), 3, keeps=keeps), [{"evals_per_s": 1}])
    assert table.rows[0]["matrix_flops_per_evaluation"] == 5 * passes


@pytest.mark.parametrize(("precision", "theirs"), [("auto", "bfloat16"), ("float32", "float32")])
def test_on_a_cpu_a_stated_float32_holds_for_pytorch_too(precision, theirs, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(time_jax, "survey", lambda *_: {"versions": {}})
    monkeypatch.setattr(bench, "start", lambda **_: None)
    settings = BenchSettings(score=str(tiny_score_file()), against="torch", precision=precision)
    assert bench.survey(settings)["torch_best_precision"] == theirs


def test_a_table_of_an_earlier_release_opens_and_says_what_its_shares_count():
    stored = (
        "implementation,model,task,precision,batch,devices,evals_per_s,images_per_s,compile_s,cached_compile_s,"
        "peak_bytes,bytes_per_evaluation,steps,jaxpure_speedup,matrix_share,copy_share\n"
        "jaxpure,ddpm-cifar10,sample,float32,16,1,34.55,17.27,3.048,0.776,1377423360,1.000962e+08,2,1,1.844,0.179"
    )
    display = bench_display(pd.read_csv(io.StringIO(stored)))
    assert dict(zip(display.header, display.rows[0], strict=True))["of matrix ceiling, as if direct"] == "184.4%"


def test_runtimes_take_no_gradient_and_large_images_take_small_batches():
    facts = {"device": {"platform": "cpu"}, "image_size": 256}
    settings = BenchSettings(against="openvino,onnxruntime", tasks="sample,gradient")
    assert [(w.task, w.implementation, w.batches) for w in bench.workloads(settings, facts)] == [
        ("sample", "jaxpure", (1,)),
        ("sample", "onnxruntime", (1,)),
        ("sample", "openvino", (1,)),
        ("gradient", "jaxpure", (1,)),
    ]
    with pytest.raises(InputError, match="openvino does not compute gradients"):
        BenchSettings(against="openvino", tasks="gradient")


def test_a_missing_runtime_is_refused_before_the_model_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(InputError, match="needs openvino: install jaxpure's 'runtimes' extra"):
        bench.survey(BenchSettings(score="absent.pth", against="openvino"))


class MixesInFloat32(torch.nn.Module):
    """A reference whose own float32 tensor meets its weights."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 3, 1)

    def forward(self, x, t):
        y = self.layer(x + torch.zeros(1))
        SEEN.add((self.layer.weight.dtype, y.dtype))
        return y


SEEN = set()


def test_a_users_reference_keeps_float32_weights_under_autocast(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, **options: step)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setattr(torch._inductor.config, "freezing", False)
    reference = "tests.checks.test_bench:MixesInFloat32"
    workload = Workload("torch-best", str(tiny_score_file()), "sample", "bfloat16", (1,), 1, reference)
    list(time_torch.measure(workload, "cpu"))
    assert {(torch.float32, torch.bfloat16)} == SEEN


@pytest.mark.slow
def test_the_command_writes_its_table_and_plot(cli, tmp_path, monkeypatch):
    workloads = bench.workloads
    # Compiling PyTorch takes minutes and a C++ compiler.
    monkeypatch.setattr(bench, "workloads", lambda *a: [w for w in workloads(*a) if w.implementation != "torch-best"])
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    options = ("--tasks", "injection", "--batch", 2, "--steps", 2, "--against", "torch", "--out", tmp_path)
    result = cli("bench", "--score", tiny_score_file(), *options)
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "bench.csv").set_index("implementation")
    assert list(table.index) == ["jaxpure", "torch-eager"]
    assert {"model", "task", "precision", "batch", "evals_per_s", "compile_s", "peak_bytes"} <= set(table)
    ratio = table.evals_per_s["jaxpure"] / table.evals_per_s["torch-eager"]
    assert table.jaxpure_speedup["torch-eager"] == pytest.approx(ratio, rel=1e-5)
    assert (tmp_path / "bench.png").exists()
    assert json.loads((tmp_path / "bench.json").read_text())["device"]["count"] == 2
    assert list(table.devices) == [1, 1]
    assert table.matrix_share.notna().all()


def test_on_a_gpu_tf32_is_named_and_the_gradient_tries_several_batches():
    facts = {"device": {"platform": "gpu"}, "torch_eager_precision": "tf32", "torch_best_precision": "bfloat16"}
    facts |= {"kernels": ["split-products"], "image_size": 32}
    rows = {(w.task, w.implementation): w for w in bench.workloads(BenchSettings(against="torch"), facts)}
    assert [rows["sample", name].precision for name in ("torch-eager", "torch-eager-float32")] == ["tf32", "float32"]
    assert len(rows["gradient", "jaxpure"].batches) > 1
    ours = {name.removeprefix("jaxpure") for task, name in rows if task == "sample" and name.startswith("jaxpure")}
    assert ours == {"", "+cudnn-attention", "+pallas-norm", "-plain", "-float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("jaxpure", ["split-products"]),
        ("jaxpure+pallas-norm", ["pallas-norm", "split-products"]),
        ("jaxpure-plain", []),
    ],
)
def test_a_candidate_is_timed_on_top_of_the_chosen_kernels(name, kernels, monkeypatch):
    def stop(workload, score, batch):
        raise LookupError(environment(score)["kernels"])

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.config, "update", lambda *option: None)
    monkeypatch.setattr(time_jax, "_program", stop)
    with pytest.raises(LookupError) as taken:
        next(time_jax.measure(Workload(name, str(tiny_score_file()), "sample", "bfloat16", (1,), 1)))
    assert taken.value.args == (kernels,)


def test_the_bytes_of_our_own_kernels_are_counted():
    qkv = np.zeros((2, 64, 1, 3, 32), np.float32)
    assert time_jax.bytes_touched(jax.jit(attend_fused).lower(qkv).compile()) == pytest.approx(
        4 / 3 * qkv.nbytes, abs=9
    )
    operands, weights = case((2, 8, 8, 16), 16, bare=True)
    expected = 2 * operands.input.x.nbytes + weights.kernel.nbytes + 2 * 2 * 16 * 4
    assert time_jax.bytes_touched(fused_convolve.lower(operands, weights).compile()) == pytest.approx(expected, abs=99)


@pytest.mark.slow
def test_bench_times_a_purifier(cli, tmp_path):
    options = {"score": tiny_score_file(), "purifier": "blur", "tasks": "sample", "batch": 2, "out": tmp_path}
    result = cli("bench", *flags(options))
    assert result.status == 0, result.err
    assert list(pd.read_csv(tmp_path / "bench.csv").batch) == [2]
