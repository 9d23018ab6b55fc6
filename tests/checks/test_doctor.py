"""The doctor's verdicts, on a staged GPU whose trials have given outcomes, and on this machine."""

import json

import jax
import numpy as np
import pytest

from jaxpure.checks import doctor, trials
from jaxpure.checks.isolation import ProcessFailed
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.models import tuning
from jaxpure.models.ncsnpp import NCSNppConfig
from jaxpure.storage.download import cache_folder
from tests.hardware import use_gpu

SPLIT, CUDNN, PALLAS = "split-products", "cudnn-attention", "pallas-norm"
EXPECTED = trials.Outputs(*np.random.default_rng(0).standard_normal((3, 2, 4, 4, 3)))


@pytest.fixture
def examine(cli, tmp_path, monkeypatch):
    """An outcome is a speed, a speed with a relative error, or an exception. Others are right, at 100 a second."""
    device = {"platform": "gpu", "kind": "cpu", "count": 1, "memory_bytes": 2**36}  # Winners are kept by this kind.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def run(outcomes):
        def staged(function, *arguments, **limits):
            if function is trials.survey:
                return trials.Survey({"jax": "0.11.2"}, device, "bfloat16", (SPLIT,), None)
            outcome = outcomes.get(arguments and (arguments[1] or arguments[0]), 100)
            if isinstance(outcome, Exception):
                raise outcome
            speed, error = outcome if isinstance(outcome, tuple) else (outcome, 0)
            return EXPECTED._replace(gradient=EXPECTED.gradient * (1 + error)), speed

        monkeypatch.setattr(doctor, "isolated", staged)
        result = cli("doctor", "--out", tmp_path)
        result.report = json.loads((tmp_path / "doctor.json").read_text(), parse_constant=pytest.fail)
        result.verdicts = {(*t["kernels"],) or t["precision"]: t["verdict"] for t in result.report["trials"]}
        return result

    return run


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (ProcessFailed("the subprocess ended with SIGSEGV"), "failed"),
        (TimeoutError("the subprocess did not finish"), "out of time"),
        ((900, 0.06), "wrong"),
        ((900, np.nan), "wrong"),
    ],
)
def test_a_bad_kernel_costs_a_row_and_never_wins(outcome, verdict, examine):
    result = examine({(CUDNN,): outcome, (SPLIT,): 110, (PALLAS,): 120, (PALLAS, SPLIT): 130})
    assert result.status == 0, result.err
    assert result.verdicts.pop((CUDNN,)) == verdict
    assert list(result.verdicts.values()) == ["right"] * 6
    assert chosen_kernels("bfloat16") == (PALLAS, SPLIT)
    assert "1 x cpu, with 64.0 GiB" in result.out


@pytest.mark.parametrize(("default", "winners"), [(99, (SPLIT,)), (90, ()), ((200, 0.06), ())])
def test_the_default_stays_unless_it_is_wrong_or_clearly_slower(default, winners, examine):
    examine({(SPLIT,): default, (CUDNN,): 50, (PALLAS,): 50})
    assert chosen_kernels("bfloat16") == winners


def test_float32_that_is_as_coarse_as_tf32_fails_the_command(examine):
    result = examine({"float32": (100, 2**-11)})
    assert (result.status, result.verdicts["float32"]) == (1, "wrong")
    assert "did not pass the check in float32" in result.err


def test_without_time_nothing_is_claimed_or_kept(examine, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS", 0)
    result = examine({})
    assert (result.status, set(result.verdicts.values()), result.report["winners"]) == (1, {"out of time"}, None)
    assert not list(cache_folder().glob("kernels/*"))


@pytest.mark.slow
def test_a_real_trial_shows_a_kernel_that_is_wrong(monkeypatch):
    monkeypatch.setattr(trials, "CONFIG", NCSNppConfig(widths=(32, 32), blocks=1))
    monkeypatch.setattr(doctor, "isolated", lambda function, *arguments, **limits: function(*arguments))
    expected = trials.run_trial("float32", ())[0]
    assert doctor._trial("float32", ("fused-cpu",), expected, np.inf).verdict == "right"
    monkeypatch.setattr(tuning, "attend_fused", lambda qkv, attend=tuning.attend_fused: 0.9 * attend(qkv))
    assert doctor._trial("float32", ("fused-cpu",), expected, np.inf).verdict == "wrong"


@pytest.mark.slow
def test_this_machine_is_right(cli, tmp_path, monkeypatch):
    """No test is timed, so the limits are lifted."""
    monkeypatch.setattr(doctor, "SECONDS", 1500)
    monkeypatch.setattr(doctor, "_TRIAL_SECONDS", 600)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = cli("doctor", "--out", tmp_path)
    assert result.status == 0, result.out + result.err
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert [trial["verdict"] for trial in report["trials"]] == ["reference"] + ["right"] * 4
    assert report["versions"]["jax"] == jax.__version__
    assert list(chosen_kernels("float32")) == report["winners"]


def test_cudnn_cannot_win_a_trial_in_which_no_layer_takes_it(monkeypatch):
    use_gpu(monkeypatch, "8.0")
    monkeypatch.setattr(trials, "CONFIG", NCSNppConfig(widths=(160,), blocks=1, image_size=8, attention_levels=()))
    with pytest.raises(NotImplementedError, match="does not support any of this network's"):
        trials.run_trial("bfloat16", (CUDNN,))
