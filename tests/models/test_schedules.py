"""Networks that were trained on other schedules, against the closed form for Gaussian data and against diffusers."""

import json
import types

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.checkpoints import schedulers
from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.schedulers import read_scheduler
from jaxpure.checks.torch_chain import TorchChain
from jaxpure.errors import InputError
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.schedules import Schedule
from tests import support
from tests.support import VARIANCE, error, golden, nhwc, tiny_score_file

X = 2 * support.images(2) - 1
TIMES = (0.03, 0.1, 0.4, 0.8)
TABLES = {
    "linear": {},
    "linear in 300 steps": {"num_train_timesteps": 300, "beta_start": 0.001, "beta_end": 0.06},
    "scaled linear": {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.02},
    "cosine": {"beta_schedule": "squaredcos_cap_v2", "num_train_timesteps": 4000},
    "sigmoid": {"beta_schedule": "sigmoid"},
    "zero terminal SNR": {"rescale_betas_zero_snr": True},
    "written out": {"trained_betas": np.geomspace(0.001, 0.06, 500).tolist(), "num_train_timesteps": 500},
}
PREDICTIONS = ("epsilon", "v_prediction", "sample")


def saved(scheduler, folder):
    scheduler.save_pretrained(folder)
    return read_scheduler(folder / "scheduler_config.json")


class Optimal:
    """Stands in for a network that has learned N(0, VARIANCE) perfectly."""

    def __init__(self, function, fourier=False):
        self.function = function
        self.config = types.SimpleNamespace(image_size=8, channels=3, widths=(1,), fourier=fourier)

    def __call__(self, x, t):
        return self.function(x, t[:, None, None, None])

    def timestep(self, s):
        return 999 * s

    def time_per_index(self, steps):
        return 1


def assert_is_the_gaussian_score(network, schedule):
    for s in TIMES:
        assert error(ScoreModel(network, schedule)(X, s), support.score(X, s)) < 1e-4


def optimal(prediction, x, signal, noise):
    """Of x = √signal · x₀ + √noise · ε."""
    clean, epsilon = (x * share / (signal * VARIANCE + noise) for share in (signal**0.5 * VARIANCE, noise**0.5))
    return {"epsilon": epsilon, "sample": clean, "v_prediction": signal**0.5 * epsilon - noise**0.5 * clean}[prediction]


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_gaussian_score(table, prediction, tmp_path):
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction, **TABLES[table])
    signal = np.cumprod(1 - scheduler.betas.double().numpy())[:-1]
    log_snr = np.log(signal / (1 - signal))

    def network(x, t):
        if table == "linear":  # As a continuous DDPM++ was trained.
            log_signal = -0.1 * t / 999 - 9.95 * (t / 999) ** 2
            return optimal(prediction, x, jnp.exp(log_signal), -jnp.expm1(log_signal))
        level = jnp.interp(t, np.arange(len(signal)), log_snr)
        return optimal(prediction, x, jax.nn.sigmoid(level), jax.nn.sigmoid(-level))

    assert_is_the_gaussian_score(Optimal(network), saved(scheduler, tmp_path))


def sub_vp(x, t):
    signal = jnp.exp(-0.1 * t / 999 - 9.95 * (t / 999) ** 2)
    return optimal("epsilon", x, signal, (1 - signal) ** 2)


def ve(x, level):
    """Images in [0, 1] have the mean 1/2 and a quarter of the variance."""
    return -(x - 0.5) / (VARIANCE / 4 + level**2)


def ve_by_index(centred, index):
    level = 50 * (0.01 / 50) ** (index / 999)
    return level * ve((centred + 1) / 2, level)


@pytest.mark.parametrize(
    ("name", "network"), [("sub-vp", Optimal(sub_vp)), ("ve", Optimal(ve, fourier=True)), ("ve", Optimal(ve_by_index))]
)
def test_a_continuous_schedule_gives_the_gaussian_score(name, network):
    assert_is_the_gaussian_score(network, Schedule(name))


def test_a_silent_edm_network_is_the_score_of_its_data_deviation():
    """With F = 0, D is the best denoiser of N(0, sigma_data²)."""
    score = jaxpure.load_score(golden("tiny_edm.pkl"))
    score = jax.tree.map(jnp.zeros_like, score)
    for s in (0.001, *TIMES):
        assert error(jax.jit(lambda f, s: f(X, s))(score, s), support.gaussian_score(0.25)(X, s)) < 1e-5


def test_an_index_stops_at_the_ends_of_its_table():
    assert Schedule("cosine", 50).index_at(jnp.array([1e-6, 1e9])).tolist() == [0, 49]


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    kinds = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": True}
    return diffusers.UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **kinds).eval()


@pytest.mark.parametrize(
    ("table", "prediction"), [("cosine", "v_prediction"), ("scaled linear", "sample"), ("written out", "epsilon")]
)
def test_a_pipeline_denoises_as_its_own_scheduler_does(unet, table, prediction, tmp_path, cli):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False, **TABLES[table])
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path / "saved")
    assert cli("convert", tmp_path / "saved", "--out", tmp_path / "converted").status == 0
    score, x = jaxpure.load_score(tmp_path / "converted"), torch.randn(2, 3, 8, 8)
    scheduler.set_timesteps(10)
    for index in (40, 200):
        with torch.no_grad():
            theirs = scheduler.step(unet(x, index).sample, index, x).pred_original_sample
        signal = float(scheduler.alphas_cumprod[index])
        s = max(np.roots([9.95, 0.1, np.log(signal)]))
        state = nhwc(x.numpy())
        ours = (state + (1 - signal) * jax.jit(lambda f, x, s: f(x, s))(score, state, s)) / signal**0.5
        assert error(ours, nhwc(theirs.numpy())) < 1e-4


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule("cosine", 4000, prediction="v"),
        Schedule("scaled-linear", 200, prediction="x0"),
        Schedule("sub-vp"),
        Schedule("ve"),
    ],
    ids=str,
)
def test_the_pytorch_chain_asks_a_network_as_the_adapter_does(schedule):
    model = open_model(tiny_score_file(), schedule=str(schedule), prediction=schedule.prediction)
    score = ScoreModel(Optimal(lambda x, t: jnp.sin(x + t / 100)), schedule)
    for s in (0.001, *TIMES):
        beta, x = 0.1 + 19.9 * s, torch.tensor(X).permute(0, 3, 1, 2)
        moved = TorchChain(model).step(lambda x, t: (x + t[0] / 100).sin(), x, torch.tensor(s), 0 * x)
        assert error(nhwc(moved.numpy()), X + beta * (X / 2 + score(X, s)) / 1000) < 1e-5


def test_a_learned_variance_holds_on_its_own_levels_alone():
    def code(file, **options):
        score = jaxpure.load_score(golden(file), **options)
        return jax.eval_shape(lambda f: f.with_variance(X, 0.1)[1], score)

    assert code("tiny_iddpm.pt") is None
    assert code("tiny_iddpm.pt", schedule="linear").shape == X.shape


@pytest.mark.parametrize("name", schedulers._BETA_SCHEDULERS)
def test_each_accepted_scheduler_has_the_noise_levels_that_we_read(name, tmp_path):
    for kind in ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "exp", "laplace"):
        try:
            scheduler = getattr(diffusers, name)(beta_schedule=kind)
        except NotImplementedError:
            assert kind != "linear"
            continue
        ours = jax.nn.sigmoid(-2 * saved(scheduler, tmp_path).log_ratios())
        np.testing.assert_allclose(ours, scheduler.alphas_cumprod, rtol=1e-4, err_msg=kind)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("EDMEulerScheduler", {}, "class EDMEulerScheduler"),
        ("ScoreSdeVeScheduler", {}, "class ScoreSdeVeScheduler"),
        ("FlowMatchEulerDiscreteScheduler", {}, "class FlowMatch"),
        ("DPMSolverMultistepScheduler", {"use_flow_sigmas": True}, "use_flow_sigmas"),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous"}, "timestep_type"),
        ("DDPMScheduler", {"prediction_type": "flow_prediction"}, "prediction_type"),
        ("DDPMScheduler", {"trained_betas": [0.01, -0.01]}, "trained_betas must be"),
    ],
)
def test_a_scheduler_of_unknown_meaning_is_refused(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        saved(getattr(diffusers, name)(**options), tmp_path)


def test_the_linear_betas_may_be_written_out(tmp_path):
    written = {"_class_name": "DDPMScheduler", "trained_betas": torch.linspace(1e-4, 0.02, 1000).tolist()}
    (tmp_path / "scheduler.json").write_text(json.dumps(written))
    assert read_scheduler(tmp_path / "scheduler.json") == Schedule()


def test_the_schedule_is_among_the_assumptions_unless_it_is_given(caplog):
    given = open_model(tiny_score_file(), schedule="Cosine:Steps=500", prediction="V")
    assert given.schedule == Schedule("cosine", 500, prediction="v")
    assert "schedule" not in caplog.text
    open_model(tiny_score_file())
    assert "schedule = noise prediction under linear β from 0.0001 to 0.02" in caplog.text


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("tiny_ddpmpp.pth", {"schedule": "cosin"}, "cosine"),
        ("tiny_ddpmpp.pth", {"schedule": "linear:steps=4000"}, "needs both beta_start and beta_end"),
        ("tiny_ddpmpp.pth", {"schedule": "cosine:steps=1"}, "steps"),
        ("tiny_ddpmpp.pth", {"schedule": "edm"}, "cannot be set"),
        ("tiny_ddpmpp.pth", {"schedule": "sub-vp", "prediction": "v"}, "Leave out --prediction"),
        ("tiny_edm.pkl", {"schedule": "cosine"}, "its schedule must be edm"),
        ("tiny_ncsnpp_fourier.pth", {"schedule": "linear"}, "its schedule must be ve"),
        ("tests.support:score", {"schedule": "cosine"}, "Leave out --schedule"),
    ],
)
def test_a_schedule_that_cannot_hold_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        jaxpure.load_score(source if ":" in source else golden(source), **options)


@pytest.mark.slow
def test_a_run_does_not_go_on_under_another_schedule(cli, toy, tmp_path):
    settings = toy | {"score": tiny_score_file(), "image-size": 8, "images": 1, "purifier": "diffusion:horizon=1"}
    arguments = ["evaluate", *support.flags(settings), "--attack", "pgd", "--gradient", "classifier", "--out", tmp_path]
    assert cli(*arguments, "--schedule", "sub-vp").status == 0
    refused = cli(*arguments)
    assert refused.status == 2
    assert "sub-vp" in refused.err
