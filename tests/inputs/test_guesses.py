"""A setting that no file tells is tested on the images: a wrong guess stops, and a wrong statement warns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxpure
from jaxpure.checkpoints.attention_options import with_attention
from jaxpure.checkpoints.loading import read_model
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import save_model
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.schedule import ALPHA_BAR
from jaxpure.input_warnings import collecting_input_warnings
from jaxpure.inputs.opening import open_inputs
from jaxpure.inputs.score_guesses import contest_score
from jaxpure.inputs.settings import InputSettings
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.adm import ADM, ADMConfig
from jaxpure.models.ddpm import DDPMConfig
from jaxpure.models.schedules import Schedule
from jaxpure.models.unet import UNet
from jaxpure.names import Named
from tests import support
from tests.inputs.test_class_orders import Settings

SCORE_SETTINGS = ("schedule", "prediction", "attention_order", "heads")
GAUSSIAN = 0.5 + np.random.default_rng(0).normal(0, support.VARIANCE**0.5 / 2, (4, 16, 16, 3))
COSINE = np.cos((np.arange(1001) / 1000 + 0.008) / 1.008 * np.pi / 2) ** 2


class IdealNetwork(UNet):
    """The best possible network for `GAUSSIAN`, trained on the signal variances `table` to predict that."""

    architecture, config = "ideal", DDPMConfig(16, widths=(4,))

    def __init__(self, table, prediction, gain=1):
        self.table, self.prediction, self.gain = tuple(table[1:] / table[0]), prediction, gain

    def __call__(self, x, t):
        signal = jnp.interp(t, jnp.arange(len(self.table)), jnp.asarray(self.table))[:, None, None, None]
        whitened = x / (signal * support.VARIANCE + 1 - signal)
        noise, clean = jnp.sqrt(1 - signal) * whitened, jnp.sqrt(signal) * support.VARIANCE * whitened
        v = jnp.sqrt(signal) * noise - jnp.sqrt(1 - signal) * clean
        return self.gain * {"noise": noise, "x0": clean, "v": v}[self.prediction]


def warnings_of(score, images=GAUSSIAN):
    with collecting_input_warnings() as warnings:
        contest_score("net", score, images)
    return warnings


def test_a_wrong_schedule_or_prediction_stops_if_guessed_and_warns_if_stated():
    network, cosine = IdealNetwork(COSINE, "noise"), Schedule("cosine")
    with pytest.raises(jaxpure.InputError, match="with --schedule cosine:steps=1000\\. The checkpoint does not record"):
        warnings_of(ScoreModel(network, guessed=SCORE_SETTINGS))
    assert "--schedule cosine:steps=1000" in warnings_of(ScoreModel(network, None, ("prediction",), ("schedule",)))[0]
    assert warnings_of(ScoreModel(network, cosine, SCORE_SETTINGS)) == []
    assert warnings_of(ScoreModel(network)) == []  # A scheduler told the schedule.


@pytest.mark.parametrize("gain", [0, 0.1, 0.3, 0.6])
def test_an_undertrained_network_is_not_taken_for_another_kind(gain):
    assert warnings_of(ScoreModel(IdealNetwork(ALPHA_BAR, "noise", gain), guessed=("prediction",))) == []


@pytest.fixture(scope="module")
def cifar():
    return np.load(support.shared("data/cifar10_test.npz"))["images"] / np.float32(255)


@pytest.fixture(scope="module")
def bare_weights(hub_weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("bare") / "unet.safetensors"
    save_file(load_file(hub_weights), path)
    return path


@pytest.mark.slow
@pytest.mark.optimised
def test_the_published_score_model_passes_on_unusual_images_too(bare_weights, cifar):
    random, score = np.random.default_rng(0), jaxpure.load_score(bare_weights)
    strokes = np.zeros((4, 32, 32, 3))
    strokes[:, 6:26, 14:17] = 1
    noisy = (cifar[:4] + 0.08 * random.normal(size=strokes.shape)).clip(0, 1)
    for images in (cifar[:4], cifar[4:5], strokes, 0 * strokes + 0.3, noisy, random.random(strokes.shape)):
        assert warnings_of(score, images) == []


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ({"schedule": "cosine:steps=4000"}, "--schedule linear"),
        ({"prediction": "v"}, "--prediction noise"),
        ({"head_width": 64}, "--heads 1"),
        ({"head_width": 8, "schedule": "cosine", "prediction": "x0"}, "--heads 1 --schedule linear --prediction noise"),
    ],
)
def test_the_published_score_model_contradicts_wrong_settings(wrong, remedy, bare_weights, cifar):
    score = jaxpure.load_score(bare_weights, **wrong)
    assert f"with {remedy}. The run continues with" in warnings_of(score, cifar[:4])[0]
    guessing = ScoreModel(score.network, score.schedule, (*score.guessed, *score.stated))
    with pytest.raises(jaxpure.InputError, match=f"with {remedy}\\. "):
        warnings_of(guessing, cifar[:4])


@pytest.mark.slow
@pytest.mark.optimised
def test_a_run_on_a_misread_score_is_stopped_or_warned_and_a_resumed_one_is_not_tested(cli, hub_weights, tmp_path):
    misread = dataclasses.replace(read_model("ddpm-cifar10"), schedule=Schedule("cosine"), assumed=("schedule",))
    save_model(dataclasses.replace(misread, origin={}), tmp_path / "model")
    flags = ("--data", "demo-images", "--classifier", "demo-classifier", "--images", 1, "--sigmas", 0.25)
    flags += ("--samples", 16, "--selection-samples", 1, "--score", tmp_path / "model", "--out", tmp_path / "run")
    stopped = cli("certify", *flags)
    assert (stopped.status, "--schedule linear" in stopped.err, (tmp_path / "run").exists()) == (2, True, False)
    assert "continues with the setting that you gave" in cli("certify", *flags, "--schedule", "cosine").out
    assert "continues with the setting that you gave" in cli("certify", *flags).out
    with pytest.raises(jaxpure.InputError, match="The score model of purifier .* --schedule linear"):
        purifier = jaxpure.load_purifier("diffusion", tmp_path / "model")
        jaxpure.evaluate(purifier, jaxpure.load_classifier("demo-classifier"), *jaxpure.load_data("demo-images", 4))


def training_stages(images, prediction, stages):
    """Yield a small ADM with the new attention order, after each of those numbers of steps."""
    network, optimizer = ADM(ADMConfig(8, 3, (32, 32), 1, (0, 1), 16, False, 4, "new"), nnx.Rngs(0)), optax.adam(2e-3)
    state, random = optimizer.init(network), np.random.default_rng(0)

    @jax.jit
    def step(network, state, x, t, target):
        gradient = jax.grad(lambda network: jnp.square(network(x, t) - target).mean())(network)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(network, updates), state

    for index in range(max(stages) + 1):
        if index in stages:
            yield network
        clean, levels = 2 * random.choice(images, 16) - 1, random.integers(1, 1001, 16)
        noise, signal = random.normal(size=clean.shape), ALPHA_BAR[levels][:, None, None, None]
        target = {"noise": noise, "x0": clean, "v": signal**0.5 * noise - (1 - signal) ** 0.5 * clean}[prediction]
        arrays = (signal**0.5 * clean + (1 - signal) ** 0.5 * noise, levels - 1, target)
        network, state = step(network, state, *(np.float32(array) for array in arrays))


@pytest.fixture(scope="module")
def small_images(cifar):
    return cifar[:4000].reshape(-1, 8, 4, 8, 4, 3).mean((2, 4))


@pytest.mark.slow
@pytest.mark.optimised
def test_no_stage_of_a_training_is_refused_but_its_end_is_in_the_other_attention_order(small_images):
    for network in training_stages(small_images, "noise", (0, 5, 15, 40, 150, 800)):
        assert warnings_of(ScoreModel(network, guessed=SCORE_SETTINGS), small_images[:4]) == []
    misread = with_attention(Model(network), "legacy", None, None).network
    with pytest.raises(jaxpure.InputError, match="with --attention-order new\\. "):
        warnings_of(ScoreModel(misread, guessed=SCORE_SETTINGS), small_images[:4])


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("prediction", ["v", "x0"])
def test_a_short_training_shows_what_the_network_predicts(prediction, small_images):
    (network,) = training_stages(small_images, prediction, (150,))
    with pytest.raises(jaxpure.InputError, match=f"--prediction {prediction}\\. "):
        warnings_of(ScoreModel(network, guessed=SCORE_SETTINGS), small_images[:4])


@pytest.fixture(scope="module")
def demo():
    return read_model("demo-classifier")


def opened(classifier, **flags):
    return open_inputs(Settings(classifier=classifier, **{"data": "demo-images", **flags}), ["classifier"])


def test_a_wrong_normalisation_stops_if_guessed_and_warns_if_stated(demo, tmp_path):
    """The images to test on come from the whole data set, however few the run takes."""
    raw = Model(demo.network, (0.0,) * 3, (1.0,) * 3, assumed=("mean", "std"))
    save_model(raw, tmp_path / "model")
    flags = {"classifier": tmp_path / "model", "data": "demo-images", "images": 1, "purifier": "none", "samples": 20}
    with pytest.raises(
        jaxpure.InputError, match="on 36 images .* with --mean 0 --std 1, and .* module that normalises its own input"
    ):
        jaxpure.run("certify", tmp_path / "run", **flags)
    assert "continues with the setting" in opened(str(tmp_path / "model"), mean=[0], std=[1]).warnings[0]
    assert opened(str(tmp_path / "model"), mean=demo.mean, std=demo.std).warnings == []
    stored = {"settings": {}, "inputs": {"classifier": {}, "data": {"sha256": ""}}}
    settings = Settings(classifier=str(tmp_path / "model"), data="demo-images")
    assert open_inputs(settings, ["classifier"], stored=stored).warnings == []


class Brightness(torch.nn.Module):
    """The classes of `by_brightness`, for images on the [-1, 1] scale."""

    def forward(self, x):
        return -((255 / 20 * (x.mean((1, 2, 3))[:, None] + 1) / 2 - torch.arange(10)) ** 2)


@pytest.mark.parametrize(("shuffled", "expected"), [(False, ["--mean 0.5 --std 0.5"]), (True, [])])
def test_a_module_is_only_warned_of_and_labels_that_fit_nothing_are_let_through(shuffled, expected):
    labels = np.arange(40) % 10
    images = np.broadcast_to((20 * labels).astype(np.uint8)[:, None, None, None], (40, 4, 4, 3))
    data = Dataset.from_arrays("data", images, np.random.default_rng(0).permutation(labels) if shuffled else labels)
    settings = InputSettings(classifier=Named("net", Brightness()), in_torch=True)
    warnings = open_inputs(settings, ["classifier"], images=data).warnings
    assert len(warnings) == len(expected) and all(flags in text for flags, text in zip(expected, warnings, strict=True))


@pytest.mark.slow
@pytest.mark.optimised
def test_published_classifiers_pass_and_one_that_normalises_in_its_code_is_stopped(tmp_path):
    data, file = str(support.shared("data/cifar10_test.npz")), support.shared("data/resnet20-12fca82f.th")
    assert opened(str(file), data=data).warnings == []
    assert "--mean 0.5 --std 0.5, and of" in opened(str(file), data=data, mean=[0.5], std=[0.5]).warnings[0]
    save_model(dataclasses.replace(read_model(file), mean=(0.0,) * 3, std=(1.0,) * 3), tmp_path / "raw")
    with pytest.raises(jaxpure.InputError, match="--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"):
        opened(str(tmp_path / "raw"), data=data)
    cifar100 = str(support.shared("data/cifar100_test_2k.npz"))
    assert opened(str(support.shared("data/cifar100_resnet56-f2eff4c8.pt")), data=cifar100).warnings == []
    assert opened(str(support.golden("tiny_wrn.pt")), data=data).warnings == []


@pytest.mark.slow
@pytest.mark.optimised
def test_weights_that_were_trained_under_diffusers_defaults_need_their_configuration(small_images, tmp_path):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    # With one channel in each of the 32 groups, the norm would remove the time embedding.
    unet = diffusers.UNet2DModel(8, block_out_channels=(64, 64), layers_per_block=1, **blocks)
    scheduler, optimizer = diffusers.DDPMScheduler(), torch.optim.Adam(unet.parameters(), 2e-3)
    images = torch.tensor(2 * small_images - 1).movedim(3, 1)
    for _ in range(200):
        clean, noise, t = (
            images[torch.randint(len(images), (16,))],
            torch.randn(16, 3, 8, 8),
            torch.randint(1000, (16,)),
        )
        optimizer.zero_grad()
        (unet(scheduler.add_noise(clean, noise, t), t).sample - noise).square().mean().backward()
        optimizer.step()
    torch.save(unet.state_dict(), tmp_path / "unet.pt")
    with pytest.raises(jaxpure.InputError, match="diffusers' default config.json"):
        warnings_of(jaxpure.load_score(tmp_path / "unet.pt", image_size=8), small_images[:4])


@pytest.mark.slow
def test_images_are_not_scaled_to_a_guessed_size_that_they_contradict(demo, tmp_path):
    network = nnx.clone(demo.network)
    network.config = dataclasses.replace(network.config, image_size=8)
    save_model(Model(network, demo.mean, demo.std, assumed=("image_size",)), tmp_path / "model")
    settings = Settings(classifier=str(tmp_path / "model"), data="demo-images")
    with pytest.raises(jaxpure.InputError, match="with --image-size 32"):
        open_inputs(settings, ["classifier"], scales=True)
