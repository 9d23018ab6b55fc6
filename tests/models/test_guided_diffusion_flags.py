"""Every combination of guided-diffusion's training flags, against a plain PyTorch reading of the state dict."""

import itertools
import math

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from jaxpure.checkpoints.loading import open_model
from tests.support import error, golden, nhwc

pytestmark = pytest.mark.slow


class Reference:
    """The goldens' U-Net of two levels and 32 channels, with `heads` heads."""

    def __init__(self, state, order, heads):
        self.state, self.order, self.heads = state, order, heads

    def layer(self, name, x, stride=1):
        weight, bias = self.state[f"{name}.weight"], self.state[f"{name}.bias"]
        if weight.ndim == 1:
            return functional.group_norm(x, 32, weight, bias)
        if weight.ndim == 4:
            return functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)
        return (functional.linear if weight.ndim == 2 else functional.conv1d)(x, weight, bias)

    def residual(self, name, x, time, resample=lambda x: x):
        h = self.layer(f"{name}.in_layers.2", resample(functional.silu(self.layer(f"{name}.in_layers.0", x))))
        signal = self.layer(f"{name}.emb_layers.1", functional.silu(time))[:, :, None, None]
        if signal.shape[1] == h.shape[1]:
            h = self.layer(f"{name}.out_layers.0", h + signal)
        else:
            h = self.layer(f"{name}.out_layers.0", h) * (1 + signal[:, :32]) + signal[:, 32:]
        shortcut = resample(x) if x.shape[1] == 32 else self.layer(f"{name}.skip_connection", x)
        return shortcut + self.layer(f"{name}.out_layers.3", functional.silu(h))

    def attention(self, name, x):
        qkv = self.layer(f"{name}.qkv", self.layer(f"{name}.norm", x).flatten(2))
        factors, axis = ((3, self.heads, -1), 1) if self.order == "new" else ((self.heads, 3, -1), 2)
        mixed = functional.scaled_dot_product_attention(*qkv.unflatten(1, factors).mT.unbind(axis))
        return x + self.layer(f"{name}.proj_out", mixed.mT.flatten(1, 2)).reshape(x.shape)

    def __call__(self, x, t):
        angles = t * torch.exp(-torch.arange(16) * math.log(10000) / 16)[None]
        time = self.layer("time_embed.0", torch.cat([angles.cos(), angles.sin()], 1))
        time = self.layer("time_embed.2", functional.silu(time))
        by_convolutions = "input_blocks.2.0.op.weight" in self.state
        skips = [self.layer("input_blocks.0.0", x)]
        skips.append(self.residual("input_blocks.1.0", skips[-1], time))
        if by_convolutions:
            skips.append(self.layer("input_blocks.2.0.op", skips[-1], stride=2))
        else:
            skips.append(self.residual("input_blocks.2.0", skips[-1], time, torch.nn.AvgPool2d(2)))
        skips.append(self.attention("input_blocks.3.1", self.residual("input_blocks.3.0", skips[-1], time)))
        h = self.attention("middle_block.1", self.residual("middle_block.0", skips[-1], time))
        h, double = self.residual("middle_block.2", h, time), torch.nn.Upsample(scale_factor=2)
        for index in range(4):
            name = f"output_blocks.{index}"
            h = self.residual(f"{name}.0", torch.cat([h, skips.pop()], 1), time)
            h = self.attention(f"{name}.1", h) if index < 2 else h
            if index == 1 and by_convolutions:
                h = self.layer(f"{name}.2.conv", double(h))
            elif index == 1:
                h = self.residual(f"{name}.2", h, time, double)
        return self.layer("out.2", functional.silu(self.layer("out.0", h)))


def state_of(name):
    return torch.load(golden(f"{name}.pt"), weights_only=True)


@pytest.mark.parametrize(
    ("name", "order", "heads"), [("tiny_adm_new_order", "new", 2), ("tiny_adm_plain", "legacy", 4)]
)
def test_the_reference_reproduces_the_goldens(name, order, heads):
    stored = np.load(golden(f"{name}.npz"))
    noise = Reference(state_of(name), order, heads)(torch.tensor(stored["x"]), 99)[:, :3]
    assert error(-noise.numpy() / np.sqrt(-np.expm1(-0.01 - 0.0995)), stored["score"]) < 1e-4


@pytest.mark.parametrize(("updown", "scale_shift", "learn_sigma"), list(itertools.product((True, False), repeat=3)))
def test_every_combination(updown, scale_shift, learn_sigma, tmp_path):
    state = state_of("tiny_adm_new_order" if updown else "tiny_adm_plain")
    torch.manual_seed(0)
    rows = {".emb_layers.1.": 32 * (1 + scale_shift), "out.2.": 3 * (1 + learn_sigma)}
    for key, part in itertools.product(state, rows):
        if part in key:
            state[key] = 0.1 * torch.randn(rows[part], *state[key].shape[1:])
    torch.save(state, tmp_path / "model.pt")
    x = torch.randn(2, 3, 8, 8)
    for order, (flag, value, heads) in itertools.product(("legacy", "new"), (("heads", 8, 8), ("head_width", 16, 2))):
        model = open_model(tmp_path / "model.pt", attention_order=order, **{flag: value})
        ours = jax.jit(lambda network, x: network(x, np.float32([99])))(model.network, nhwc(x.numpy()))
        assert error(ours, nhwc(Reference(state, order, heads)(x, 99).numpy())) < 5e-5
    assert model.schedule.name == ("cosine" if scale_shift and not updown else "linear")
