"""Which kernels a run takes: the doctor's winners, and after that its own."""

import json

import jax
import pytest

import jaxpure
from jaxpure.errors import InputError
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.kernels.choice import default_kernels
from jaxpure.kernels.winners import chosen_kernels, keep_winners
from jaxpure.models.precisions import PRECISIONS
from jaxpure.models.tuning import kernels_in
from jaxpure.runs.older_formats import upgraded_run
from jaxpure.storage.download import cache_folder
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from tests.support import ROOT, tiny_score_file

DEFAULT = ("fused-cpu",)


def test_the_default_follows_from_the_platform_alone():
    found = {(p, f): default_kernels(p, f) for p in ("cpu", "gpu", "tpu") for f in PRECISIONS}
    assert {key: kernels for key, kernels in found.items() if kernels} == {
        ("cpu", "float32"): DEFAULT,
        ("gpu", "bfloat16"): ("split-products",),
        ("gpu", "float16"): ("split-products",),
    }


def test_winners_hold_for_their_device_jax_version_and_default(monkeypatch):
    keep_winners("NVIDIA H100 80GB HBM3", "float32", (), DEFAULT)
    assert chosen_kernels("float32") == DEFAULT
    keep_winners("cpu", "float32", (), ("winograd",))
    assert chosen_kernels("float32") == DEFAULT
    keep_winners("cpu", "float32", (), DEFAULT)
    assert kernels_in(jaxpure.load_score(tiny_score_file())) == []
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    assert chosen_kernels("float32") == DEFAULT


@pytest.mark.parametrize("content", ["{", '{"format": 2}', '{"format": 1, "float32": {"winners": []}}'])
def test_a_damaged_file_of_winners_is_named(content):
    keep_winners("cpu", "float32", (), DEFAULT)
    (path,) = cache_folder().glob("kernels/*.json")
    path.write_text(content)
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        chosen_kernels("float32")


@pytest.mark.slow
def test_a_run_records_the_winners_and_keeps_them_when_others_win(tmp_path):
    content = {"score": str(tiny_score_file()), "data": "demo-images", "horizons": 2, "control_images": 0}
    content |= {"images": 1, "injection": {"epsilons": 0.01, "positions": 0.5}, "coupling": "shared"}
    keep_winners("cpu", "float32", (), DEFAULT)
    open_study(parse_study(content, {}), tmp_path / "run").execute(lambda total: lambda done: None)
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert (stored["chosen_kernels"], stored["kernels"]) == ({"float32": []}, [])
    keep_winners("cpu", "float32", DEFAULT, DEFAULT)
    for folder, expected in (("run", []), ("new", ["fused-cpu"])):
        job = open_study(parse_study(content, {"images": 2}), tmp_path / folder).job
        assert [name.split()[0] for name in kernels_in(job.scores)] == expected


def test_a_released_folder_keeps_the_kernels_that_it_lists():
    stored = json.loads((ROOT / "tests/formats/run-1/run.json").read_text()) | {"kernels": ["winograd"]}
    assert kernels_by_precision([], upgraded_run(stored)) == {"float32": ("winograd",)}


def test_another_devices_kernels_are_left_with_a_warning(caplog):
    stored = {"device": {"kind": "NVIDIA H100"}, "chosen_kernels": {"bfloat16": ["cudnn-attention"]}}
    assert kernels_by_precision(["bfloat16"], stored) == {"bfloat16": (), "float32": DEFAULT}
    assert "started with the bfloat16 kernels cudnn-attention" in caplog.text
