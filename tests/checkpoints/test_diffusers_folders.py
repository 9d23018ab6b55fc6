"""Folders as diffusers saves them, against diffusers."""

import inspect
import json
import shutil

import diffusers
import diffusers.training_utils
import huggingface_hub
import jax
import numpy as np
import pytest
import torch

from jaxpure.checkpoints import diffusers_config, schedulers
from jaxpure.checkpoints.attention_options import usual_attention, with_attention
from jaxpure.checkpoints.loading import open_model
from jaxpure.checks.workload import bench_model
from jaxpure.errors import InputError
from jaxpure.models.ddpm import DDPMConfig
from jaxpure.models.schedules import Schedule
from tests.support import error, nhwc

WEIGHTS = "diffusion_pytorch_model.safetensors"
ONE_LEVEL = {"block_out_channels": (32,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
TWO_LEVELS = {
    "block_out_channels": (32, 32),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}


def unet(seed=0, **options):
    torch.manual_seed(seed)
    return diffusers.UNet2DModel(**{"sample_size": 8, "layers_per_block": 1, **ONE_LEVEL, **options}).eval()


def edit(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def assert_matches(model, theirs):
    x, cotangent = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randn(2, 3, 8, 8)
    y = theirs(x, 7).sample
    y.backward(cotangent)

    @jax.jit
    def run(network, x, cotangent):
        y, pullback = jax.vjp(lambda x: network(x, np.float32([7])), x)
        return y, pullback(cotangent)[0]

    output, gradient = run(model.network, nhwc(x.detach().numpy()), nhwc(cotangent.numpy()))
    assert error(output, nhwc(y.detach().numpy())) < 5e-5
    assert error(gradient, nhwc(x.grad.numpy())) < 1e-4


def test_a_missing_key_has_diffusers_default(tmp_path):
    unet(**TWO_LEVELS).save_pretrained(tmp_path)
    whole = open_model(tmp_path)
    parameters = inspect.signature(diffusers.UNet2DModel.__init__).parameters
    saved = json.loads((tmp_path / "config.json").read_text())
    edit(
        tmp_path / "config.json", [key for key in parameters if key != "self" and saved[key] == parameters[key].default]
    )
    sparse = open_model(tmp_path)
    assert "freq_shift" not in (tmp_path / "config.json").read_text()
    assert sparse.identity() == whole.identity()
    assert (sparse.assumed, usual_attention(sparse)) == (("schedule", "prediction"), [])


@pytest.mark.parametrize("name", schedulers._BETA_SCHEDULERS)
def test_a_schedulers_missing_key_has_diffusers_default(name, tmp_path):
    (tmp_path / "scheduler.json").write_text(json.dumps({"_class_name": name}))
    ours = jax.nn.sigmoid(-2 * schedulers.read_scheduler(tmp_path / "scheduler.json").log_ratios())
    np.testing.assert_allclose(ours, getattr(diffusers, name)().alphas_cumprod, rtol=1e-4)


def test_every_setting_of_the_installed_diffusers_is_accounted_for():
    without_effect = {"self", "dropout", "num_train_timesteps"}
    tested_below = {"sample_size", "class_embed_type", "num_class_embeds", "time_embedding_dim"}
    told_by_keys = {"downsample_type", "upsample_type"}
    read = diffusers_config.diffusers_arguments(DDPMConfig()).keys() | diffusers_config._FIXED.keys()
    parameters = inspect.signature(diffusers.UNet2DModel.__init__).parameters
    assert parameters.keys() <= read | without_effect | tested_below | told_by_keys


@pytest.mark.parametrize(
    "options",
    [
        {"resnet_time_scale_shift": "scale_shift"},
        *(
            pytest.param(TWO_LEVELS | options, marks=pytest.mark.slow)
            for options in (
                {"add_attention": False},
                {"resnet_time_scale_shift": "scale_shift"},
                {"resnet_time_scale_shift": "scale_shift", "add_attention": False, "act_fn": "swish"},
                {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 4},
                {"attn_norm_num_groups": 2, "attention_head_dim": None, "time_embedding_dim": 128},
            )
        ),
    ],
    ids=lambda options: ",".join(sorted(options.keys() - TWO_LEVELS.keys())),
)
def test_other_blocks_match_diffusers(options, tmp_path, cli):
    theirs = unet(**options)
    theirs.save_pretrained(tmp_path / "saved")
    assert cli("convert", tmp_path / "saved", "--out", tmp_path / "model").status == 0
    assert_matches(open_model(tmp_path / "model"), theirs)


def test_a_middle_block_may_lack_attention(tmp_path):
    theirs = unet(add_attention=False)
    theirs.save_pretrained(tmp_path)
    assert open_model(tmp_path).parameters == theirs.num_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_class_embeds": 10}, "class-conditional"),
        ({"class_embed_type": "identity"}, "class-conditional"),
        ({"in_channels": 4, "out_channels": 4}, "latent diffusion model: its U-Net has 4 input channels"),
        ({"out_channels": 6}, "out_channels = 6"),
        ({"act_fn": "gelu"}, "act_fn = 'gelu'"),
        ({"center_input_sample": True}, "center_input_sample = True"),
        ({"mid_block_scale_factor": 2}, "mid_block_scale_factor = 2"),
        ({"mid_block_type": None}, "mid_block_type = None"),
        ({"time_embedding_type": "fourier"}, "time_embedding_type = 'fourier'"),
        ({"time_embedding_dim": 64}, "time_embedding_dim = 64"),
        ({"downsample_padding": 2}, "downsample_padding = 2"),
        ({"down_block_types": ("SkipDownBlock2D",)}, "SkipDownBlock2D"),
        (TWO_LEVELS | {"upsample_type": "resnet"}, "resamples with residual blocks"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(options, message, tmp_path):
    unet(**options).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "UNet2DConditionModel"}, "is conditioned on a text or another input"),
        (
            {"layers_per_block": 2},
            "layers_per_block = 2, but the network that jaxpure builds from these weights needs 1",
        ),
        ({"add_attention": False}, "add_attention = False"),
        ({"attention_head_dim": [8]}, "must be a single non-negative number"),
    ],
)
def test_a_configuration_of_another_network_is_refused(changes, message, tmp_path):
    unet().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path)


def test_a_bare_state_dict_is_class_conditional_by_its_keys(tmp_path):
    torch.save(unet(num_class_embeds=10).state_dict(), tmp_path / "unet.pt")
    with pytest.raises(InputError, match="class-conditional"):
        open_model(tmp_path / "unet.pt")


def test_the_heads_of_a_bare_state_dict_can_be_given(tmp_path):
    theirs = unet(norm_eps=1e-6, flip_sin_to_cos=False, freq_shift=1, downsample_padding=0)
    theirs.save_pretrained(tmp_path / "saved")
    torch.save(theirs.state_dict(), tmp_path / "unet.pt")
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    bare, identity = open_model(tmp_path / "unet.pt", image_size=8), open_model(tmp_path / "saved").identity()
    assert "heads" in bare.assumed
    assert usual_attention(bare) == [{"head_width": 8}]
    assert with_attention(bare, None, None, 8).identity() == with_attention(bare, None, 4, None).identity() == identity
    assert bare.identity() != identity
    with pytest.raises(InputError, match="only the U-Nets of guided-diffusion .* a choice of attention order"):
        with_attention(bare, "new", None, None)


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """Its codes have three channels, as pixels do."""
    folder, autoencoder = tmp_path_factory.mktemp("latent"), diffusers.VQModel(block_out_channels=(32,))
    diffusers.LDMPipeline(autoencoder, unet(), diffusers.DDIMScheduler()).save_pretrained(folder)
    shutil.copytree(folder / "unet", folder / "checkpoint-5/unet")
    return folder


@pytest.mark.parametrize("part", ["", "unet", f"unet/{WEIGHTS}", "checkpoint-5"])
def test_a_latent_pipeline_is_refused_at_any_of_its_paths(part, latent):
    with pytest.raises(InputError, match="is a latent diffusion model: its pipeline has the autoencoder vqvae"):
        open_model(latent / part)


def test_a_latent_pipeline_is_refused_without_its_index(latent, tmp_path):
    shutil.copytree(latent, tmp_path / "copy", ignore=shutil.ignore_patterns("model_index.json"))
    with pytest.raises(InputError, match="latent diffusion model"):
        open_model(tmp_path / "copy/unet")


def test_a_latent_hub_id_is_refused_before_its_weights_are_downloaded(latent, monkeypatch):
    asked = []

    def snapshot(repository, revision, allow_patterns):
        asked.extend(allow_patterns)
        return latent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    with pytest.raises(InputError, match="someone/ldm is a latent diffusion model"):
        open_model("someone/ldm")
    assert all(name.endswith(".json") for name in asked)


def test_a_compvis_checkpoint_is_refused_as_latent(tmp_path):
    keys = ("model.diffusion_model.input_blocks.0.0.weight", "first_stage_model.encoder.conv_in.weight")
    torch.save({"state_dict": dict.fromkeys(keys, torch.ones(2))}, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="latent diffusion model"):
        open_model(tmp_path / "model.ckpt")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A training's folder, as diffusers' example script leaves it."""
    folder = tmp_path_factory.mktemp("trained")
    scheduler = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")
    diffusers.DDPMPipeline(unet(0), scheduler).save_pretrained(folder)
    unet(1).save_pretrained(folder / "checkpoint-500/unet")
    average = unet(2)
    classes = {"model_cls": diffusers.UNet2DModel, "model_config": average.config}
    diffusers.training_utils.EMAModel(average.parameters(), **classes).save_pretrained(
        folder / "checkpoint-500/unet_ema"
    )
    return folder


@pytest.mark.parametrize(
    ("part", "ema", "seed"),
    [
        ("", None, 1),
        ("", False, 1),
        ("", True, 2),
        ("unet", True, 2),
        (f"unet/{WEIGHTS}", None, 1),
        ("unet_ema", None, 2),
    ],
)
def test_a_training_checkpoint_has_its_scheduler_and_its_average(part, ema, seed, trained, caplog, monkeypatch):
    caplog.set_level("INFO", "jaxpure")
    monkeypatch.chdir(trained / "checkpoint-500")
    model = open_model(f"./{part}", ema=ema)
    np.testing.assert_array_equal(model.network.blocks[0].bias.get_value(), unet(seed).conv_in.bias.detach())
    assert (model.schedule, model.assumed) == (Schedule("cosine", prediction="x0"), ())
    assert model.origin.get("moving_average", False) == (seed == 2)
    assert ("loaded the moving average" if seed == 2 else "Give --ema or ema=True to load that") in caplog.text


@pytest.mark.slow
def test_a_unet_without_a_sample_size_can_be_checked_and_timed(tmp_path, cli):
    unet(sample_size=None).save_pretrained(tmp_path)
    assert bench_model(str(tmp_path))[0].network.config.image_size == 32
    assert cli("parity", "--score", tmp_path, "--horizon", 2).status == 0


@pytest.mark.slow
def test_parity_compares_the_average_with_the_average(trained, cli):
    result = cli("parity", "--score", trained / "checkpoint-500", "--ema", "--horizon", 2)
    assert result.status == 0, result.out + result.err
