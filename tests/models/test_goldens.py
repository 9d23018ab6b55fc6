import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxpure
from jaxpure.checkpoints.foreign import from_tensors, key_table
from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import Model
from jaxpure.checks.parity import compare, read_golden
from jaxpure.kernels import choice
from jaxpure.models import tuning
from jaxpure.models.adapters import predict_all
from jaxpure.models.adm import ADM, ADMConfig, IDDPMConfig
from jaxpure.models.edm import EDMConfig
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.wideresnet import WideResNet, WideResNetConfig
from tests.support import error, golden, nhwc, recipe_tensors, shared, tiny_score_file


def assert_passes(model, name):
    stored = read_golden(golden(name))
    checks, layers = compare(model, stored)
    assert [check for check in checks if not check.passed] == []
    compared = {f"act/{layer.quantity}" for layer in layers}
    # The Fourier features are no layer of ours; they have a test of their own.
    assert {key for key in stored if key.startswith("act/")} - compared <= {"act/all_modules.0"}


@pytest.mark.parametrize(
    ("file", "overrides", "parameters"),
    [
        ("tiny_ddpmpp.pth", {}, 112139),
        pytest.param("tiny_ddpmpp_bare_legacy.pth", {}, 112139, marks=pytest.mark.slow),
        ("tiny_ncsnpp.pth", {}, 82099),
        pytest.param("tiny_ncsnpp_fourier.pth", {}, 82363, marks=pytest.mark.slow),
        ("tiny_adm.pt", {"head_width": 16}, 828358),
        ("tiny_wrn.pt", {}, 691674),
        ("tiny_edm.pkl", {}, 264979),
        ("tiny_iddpm.pt", {}, 319558),
        ("tiny_ddpmpp_flax", {}, 48275),
        ("tiny_adm_new_order.pt", {"attention_order": "new", "head_width": 16}, 354822),
        ("tiny_adm_plain.pt", {}, 285667),
        ("tiny_ddim.pt", {}, 285667),
    ],
)
def test_tiny_checkpoints(file, overrides, parameters):
    model = open_model(golden(file), **overrides)
    assert model.parameters == parameters
    assert_passes(model, f"{file.split('.')[0]}.npz")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tiny_ddpmpp.pth", "tiny_wrn.pt"])
def test_the_path_without_the_cpu_kernel(file, monkeypatch):
    monkeypatch.setattr(choice, "_best_on_the_cpu", lambda: "winograd")
    assert_passes(open_model(golden(file)), f"{file.split('.')[0]}.npz")


@pytest.mark.slow
@pytest.mark.parametrize(("file", "overrides"), [("tiny_ddpmpp.pth", {}), ("tiny_adm.pt", {"head_width": 16})])
def test_split_products(file, overrides, monkeypatch):
    monkeypatch.setattr(tuning, "chosen_kernels", lambda precision: ("split-products",))
    model = open_model(golden(file), **overrides)
    assert tuning.kernels_in(tuning.tuned(model.network)) == ["split-products"]
    assert_passes(model, f"{file.split('.')[0]}.npz")


def test_fourier_features():
    stored, network = np.load(golden("tiny_ncsnpp_fourier.npz")), open_model(golden("tiny_ncsnpp_fourier.pth")).network
    assert error(network.features(stored["t"])[0], stored["act/all_modules.0"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters"), [("ddpmpp_deep", 106_632_579), ("wrn_28_10", 36_479_194)])
def test_full_size_models(name, parameters, tmp_path):
    save_file(recipe_tensors(f"{name}_manifest.json"), tmp_path / "weights.safetensors")
    model = open_model(tmp_path / "weights.safetensors")
    assert model.parameters == parameters
    assert name != "ddpmpp_deep" or model.network.config == NCSNppConfig()
    assert_passes(model, f"{name}.npz")


@pytest.mark.parametrize(
    ("name", "kind", "config"),
    [("adm_256", ADM, ADMConfig), ("ddpmpp_deep", NCSNpp, NCSNppConfig), ("wrn_28_10", WideResNet, WideResNetConfig)],
)
def test_full_size_models_have_the_published_shapes(name, kind, config):
    model = Model(kind(config()))
    shapes = {key: list(entry.shape) for entry in key_table(model).entries(model.network) for key in entry.keys}
    published = json.loads(golden(f"{name}_manifest.json").read_text())["tensors"]
    assert shapes == {t["key"]: t["shape"] for t in published if not t["key"].endswith(("sigmas", "batches_tracked"))}


@pytest.mark.parametrize(("name", "config"), [("edm_cifar10", EDMConfig()), ("iddpm_cifar10", IDDPMConfig())])
def test_the_published_shapes_tell_the_architecture(name, config):
    manifest = json.loads(golden(f"{name}_manifest.json").read_text())
    tensors = {
        t["key"].removeprefix("model."): np.broadcast_to(np.float32(0.25), t["shape"]) for t in manifest["tensors"]
    }
    model = from_tensors(name, tensors, {})
    assert model.network.config == config
    assert model.parameters == manifest["num_parameters"]


def test_published_ddpm(hub_weights):
    model = open_model("ddpm-cifar10")
    assert model.parameters == 35_746_307
    assert model.origin["revision"] == hub_weights.parent.name
    assert_passes(model, "ddpm_cifar10_32.npz")


@pytest.mark.parametrize("name", ["tiny_ddpmpp", "tiny_ncsnpp"])
def test_load_score_returns_the_score(name):
    stored, score = np.load(golden(f"{name}.npz")), jaxpure.load_score(golden(f"{name}.pth"))
    call = jax.jit(lambda score, x, s: score(x, s))
    ours = np.concatenate([call(score, x[None], s) for x, s in zip(nhwc(stored["x"]), stored["s"], strict=True)])
    # The reference takes σ² = 1 - exp(-B) in float32, which is 2e-4 off at s = 0.001. Ours is exact, so undo that.
    b = 0.1 * stored["s"].astype(float) + 9.95 * stored["s"].astype(float) ** 2
    rounding = np.sqrt((1 - np.exp(-b).astype(np.float32)) / -np.expm1(-b))
    assert max(map(error, ours, nhwc(stored["score"]) * rounding[:, None, None, None])) < 5e-5


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.1), ("float16", 0.01)])
def test_half_precision_networks_keep_float32_at_their_edges(precision, bound):
    stored = np.load(golden("tiny_ddpmpp_bare_legacy.npz"))
    score, s = jaxpure.load_score(tiny_score_file(), precision=precision), float(stored["t"][0]) / 999
    x = nhwc(stored["x"])
    y, tangent = jax.jit(lambda score: jax.jvp(lambda x: score(x, s), (x,), (x,)))(score)
    assert y.dtype == tangent.dtype == np.float32
    assert 1e-5 < error(-y * np.sqrt(-np.expm1(-0.1 * s - 9.95 * s * s)), nhwc(stored["y"])) < bound


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_float32_is_never_left_to_the_devices_default_precision(platform):
    traced = jax.jit(lambda score, x: score(x, 0.1)).trace(
        jaxpure.load_score(tiny_score_file()), np.zeros((1, 32, 32, 3))
    )
    lowered = traced.lower(lowering_platforms=(platform,))
    products = [
        line for line in lowered.as_text().splitlines() if "stablehlo.convolution" in line or "dot_general" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("file", "data", "published"),
    [
        pytest.param("resnet20-12fca82f.th", "cifar10_test.npz", 0.9173, marks=pytest.mark.slow),
        ("resnet56-4bfd9763.th", "cifar10_test.npz", None),
        pytest.param("resnet56-4bfd9763.th", "cifar10_test.npz", 0.9339, marks=pytest.mark.slow),
        ("cifar100_resnet56-f2eff4c8.pt", "cifar100_test_2k.npz", None),
    ],
)
def test_real_resnets(file, data, published):
    logits, stored = jaxpure.load_classifier(shared(f"data/{file}")), np.load(shared(f"data/{data}"))
    images = stored["images"] / np.float32(255)
    expected = np.load(shared(f"data/{file.split('-')[0]}_logits_first64.npy"))
    assert error(jax.jit(lambda f, x: f(x))(logits, images[:64]), expected) < 1e-5
    if published:
        assert (predict_all(logits, images) == stored["labels"]).mean() == pytest.approx(published, abs=0.001)


@pytest.mark.slow
def test_the_demo_classifier_is_small_and_accurate():
    from jaxpure.checkpoints.registry import ASSETS

    assert sum(path.stat().st_size for path in (ASSETS / "demo_classifier").rglob("*") if path.is_file()) < 2e6
    stored = np.load(shared("data/cifar10_test.npz"))
    predicted = predict_all(jaxpure.load_classifier("demo-classifier"), stored["images"] / np.float32(255))
    assert (predicted == stored["labels"]).mean() >= 0.85
