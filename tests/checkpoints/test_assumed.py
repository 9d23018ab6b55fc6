"""A model lists exactly the settings that were guessed, and the flags for attention heads settle theirs."""

import json
import shutil

import pytest

import jaxpure
from jaxpure.checkpoints.assumptions import describe_assumptions
from jaxpure.checkpoints.attention_options import usual_attention, with_attention
from jaxpure.checkpoints.loading import convert, open_model
from jaxpure.checkpoints.registry import MODELS
from jaxpure.checkpoints.settings import Overrides
from jaxpure.errors import InputError
from jaxpure.inputs.models import open_source
from tests.support import ROOT, flags, golden, tiny_score_file

ADM_FILE = "tiny_adm_new_order.pt"


@pytest.mark.parametrize(
    ("file", "given", "assumed"),
    [
        ("tiny_ddpmpp_bare_legacy.pth", {}, "image_size fir schedule prediction"),
        ("tiny_ddpmpp_bare_legacy.pth", {"schedule": "cosine"}, "image_size fir prediction"),
        ("tiny_ddpmpp_bare_legacy.pth", {"prediction": "noise", "fir": False}, "image_size schedule"),
        ("tiny_ddpmpp_bare_legacy.pth", {"schedule": "sub-vp"}, "image_size fir"),
        ("tiny_adm_plain.pt", {}, "image_size attention_order heads schedule prediction"),
        (ADM_FILE, {"head_width": 16, "image_size": 16}, "attention_order schedule prediction"),
        (ADM_FILE, {"attention_order": "legacy"}, "image_size heads schedule prediction"),
        ("tiny_ddim.pt", {}, "image_size schedule prediction"),
        ("tiny_edm.pkl", {}, ""),
        ("tiny_wrn.pt", {"mean": (0.5,)}, "image_size std"),
    ],
)
def test_what_is_guessed(file, given, assumed):
    assert open_source(golden(file), **given).assumed == tuple(assumed.split())


def test_a_registered_model_has_no_guesses(monkeypatch):
    monkeypatch.setattr("jaxpure.checkpoints.registry.fetch", lambda url, prefix: golden("tiny_wrn.pt"))
    assert open_source("cifar10-resnet56").assumed == open_source("demo-classifier").assumed == ()


def test_loading_warns_of_guesses_and_opening_for_a_job_does_not(caplog):
    model = open_source(golden(ADM_FILE), schedule="linear", image_size=16)
    assert caplog.text == ""
    assert describe_assumptions(model) == "attention_order = legacy, heads = 4, prediction = noise"
    jaxpure.load_score(golden(ADM_FILE), schedule="linear", image_size=16)
    assert f"jaxpure assumes {describe_assumptions(model)}." in caplog.text
    jaxpure.load_classifier(golden("tiny_wrn.pt"))
    assert "jaxpure assumes image_size = 32, mean = (0.0, 0.0, 0.0)" in caplog.text


def test_a_converted_folder_keeps_its_flags_and_its_guesses(cli, tmp_path):
    options = {"attention-order": "new", "head-width": 16}
    assert cli("convert", golden(ADM_FILE), *flags(options), "--out", tmp_path / "m").status == 0
    stored = open_source(tmp_path / "m")
    assert stored.identity() == open_source(golden(ADM_FILE), attention_order="new", head_width=16).identity()
    assert stored.assumed == ("image_size", "schedule", "prediction")

    others = {"attention_order": "legacy", "heads": 4, "image_size": 32, "prediction": "noise"}
    changed = open_source(tmp_path / "m", **others)
    assert (changed.identity(), changed.assumed) == (open_source(golden(ADM_FILE), **others).identity(), ("schedule",))

    convert(golden(ADM_FILE), tmp_path / "m", Overrides(attention_order="new", head_width=16, schedule="linear"))
    assert open_source(tmp_path / "m").assumed == ("image_size", "prediction")


@pytest.mark.parametrize(
    ("origin", "assumed"),
    [
        ({}, ("image_size", "fir", "schedule", "prediction")),
        ({"repository": MODELS["ddpm-cifar10"].repository}, ()),
        ({"url": MODELS["cifar10-resnet56"].url}, ()),
    ],
)
def test_an_older_folder_has_its_familys_guesses_unless_it_is_registered(origin, assumed, tmp_path):
    path = shutil.copytree(ROOT / "tests/formats/model-1", tmp_path / "m") / "model.json"
    description = json.loads(path.read_text())
    path.write_text(json.dumps(description | {"origin": description["origin"] | origin}))
    assert open_source(tmp_path / "m").assumed == assumed


@pytest.mark.parametrize(
    ("file", "given", "fields"),
    [
        ("tiny_adm.pt", {"head_width": 16}, {"head_width": 16}),
        ("tiny_adm.pt", {}, {"head_width": 64}),
        ("tiny_iddpm.pt", {"heads": 4, "attention_order": "legacy"}, {"head_width": None, "learned_variance": True}),
    ],
)
def test_an_identity_that_run_folders_store_has_no_new_key(file, given, fields):
    identity = open_model(golden(file), **given).identity()
    always = {"sha256", "architecture", "image_size", "channels", "widths", "blocks", "attention_levels", "mean", "std"}
    assert {key: identity[key] for key in identity.keys() - always - {"schedule", "prediction"}} == fields


def test_each_usual_alternative_is_another_function_and_leads_back():
    model = open_source(golden(ADM_FILE), head_width=16)
    identity, alternatives = model.identity(), usual_attention(model)
    counts = [(each["attention_order"], each.get("heads") or 32 // each["head_width"]) for each in alternatives]
    assert sorted(counts) == [("legacy", 1), ("legacy", 4), ("legacy", 8), ("new", 2), ("new", 4), ("new", 8)]
    for each in alternatives:
        other = with_attention(model, each["attention_order"], each.get("heads"), each.get("head_width"))
        assert with_attention(other, "legacy", None, 16).identity() == identity == model.identity() != other.identity()
    assert usual_attention(open_source(tiny_score_file())) == usual_attention(open_source("demo-classifier")) == []


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ADM_FILE, {"heads": 3}, "--heads 3 does not fit .* 32 channels. The value must divide"),
        (ADM_FILE, {"head_width": 64}, "--head-width 64 does not fit .* The value must divide"),
        (ADM_FILE, {"heads": 2, "head_width": 16}, "Give either --heads or --head-width"),
        (ADM_FILE, {"heads": 0}, "heads"),
        (ADM_FILE, {"attention_order": "old"}, "legacy, new"),
        ("tiny_ddpmpp_bare_legacy.pth", {"heads": 2}, "has a fixed number of attention heads"),
        ("tests.support:score", {"head_width": 8}, "Leave out --head-width"),
    ],
)
def test_heads_that_cannot_hold_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        jaxpure.load_score(source if ":" in source else golden(source), **options)


@pytest.mark.slow
def test_a_run_takes_the_flags_and_does_not_go_on_under_others(cli, toy, tmp_path):
    settings = toy | {"score": golden(ADM_FILE), "image-size": 8, "images": 1, "purifier": "diffusion:horizon=1"}
    arguments = ["evaluate", *flags(settings), "--attack", "pgd", "--gradient", "classifier", "--out", tmp_path]
    assert cli(*arguments, "--attention-order", "new", "--head-width", 16).status == 0
    refused = cli(*arguments, "--head-width", 16)
    assert (refused.status, "attention_order was new and is now" in " ".join(refused.err.split())) == (2, True)
