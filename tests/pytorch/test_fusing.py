"""Transformers' and ConvNeXts' layers take the CPU kernel, and what only resembles them is left as it is."""

import collections
import re

import jax
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import jaxpure
from jaxpure.pytorch import translated
from jaxpure.pytorch.comparison import Agreement
from tests.pytorch.modules import Of, errors, shaken
from tests.pytorch.test_libraries import timm  # noqa: F401

BIAS = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
VISIBLE = BIAS > -0.5
VISIBLE[:, 1] = False


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The tests compare by themselves."""
    monkeypatch.setattr(translated, "compare", lambda *_: Agreement(0, 0))


def kernels_taken(module, side):
    """How many calls of each kernel the module's forward pass makes, once it is seen to equal PyTorch's."""
    x = np.random.default_rng(0).random((2, side, side, 3), np.float32)
    logits = jaxpure.load_classifier(module)
    assert max(errors(logits, module, x)) < 2e-5
    program = jax.jit(lambda logits: logits(x)).lower(logits).compile().as_text()
    return collections.Counter(re.findall(r'custom_call_target="jaxpure_(\w+)"', program))


def as_timm_packs(qkv):
    return qkv.reshape(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)


def windows(qkv):
    q, k, v = as_timm_packs(qkv)
    logits = ((q * 0.3) @ k.mT + BIAS).reshape(-1, 2, 2, 4, 4) + BIAS.mT[:, None]
    return logits.reshape(-1, 2, 4, 4).softmax(-1) @ v


def of_parts(attention):
    return lambda qkv: attention(*as_timm_packs(qkv))


ATTENTIONS = {
    "in windows, with a bias and a mask": windows,
    "the operator": of_parts(F.scaled_dot_product_attention),
    "a boolean mask": of_parts(lambda *qkv: F.scaled_dot_product_attention(*qkv, VISIBLE, scale=-0.7)),
    "in another order": of_parts(lambda q, k, v: (k @ q.mT / 2).softmax(3) @ v),
    "scaled values": of_parts(lambda q, k, v: F.scaled_dot_product_attention(q, k / 2, 3 * v)),
    "packed by heads": lambda qkv: F.scaled_dot_product_attention(*qkv.reshape(-1, 4, 2, 3, 4).permute(3, 0, 2, 1, 4)),
}
LOOKALIKES = {
    "a softmax over the queries": of_parts(lambda q, k, v: (q @ k.mT).softmax(-2) @ v),
    "a softmax over all pairs": of_parts(lambda q, k, v: (q @ k.mT).flatten(2).softmax(-1).unflatten(2, (4, 4)) @ v),
    "transposed weights": of_parts(lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v),
    "a scaled bias": of_parts(lambda q, k, v: ((q @ k.mT + BIAS) / 2).softmax(-1) @ v),
    "a multiple of the logits": of_parts(lambda q, k, v: torch.add(BIAS, q @ k.mT, alpha=2).softmax(-1) @ v),
    "detached weights": of_parts(lambda q, k, v: (q @ k.mT).softmax(-1).detach() @ v),
    "causal": of_parts(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
    "fewer queries": of_parts(lambda q, k, v: F.scaled_dot_product_attention(q[:, :, :1], k, v)),
    "a bias of the image's own": of_parts(lambda q, k, v: (q @ k.mT + v).softmax(-1) @ v),
}


@pytest.mark.parametrize(
    ("attentions", "fused"), [(ATTENTIONS, len(ATTENTIONS)), (LOOKALIKES, 0)], ids=["is", "is not"]
)
def test_what_is_attention(attentions, fused):
    def forward(self, x):
        qkv = self.qkv(x.reshape(2 * len(x), 4, 6))
        return torch.cat([attention(qkv).reshape(len(x), -1) for attention in attentions.values()], 1)

    torch.manual_seed(0)
    assert kernels_taken(Of(forward, qkv=nn.Linear(6, 24)), 4) == collections.Counter(forward=1, attention=fused)


def test_the_layers_of_a_convnext_and_their_lookalikes():
    def forward(self, x):
        tokens = self.norm(self.depthwise(self.patches(x)).permute(0, 2, 3, 1))
        hidden = self.up(tokens)
        parts = [self.down(F.gelu(hidden)), self.down(F.gelu(hidden, approximate="tanh")), self.over_two_axes(tokens)]
        parts += [self.uneven(x), self.doubling(x), F.layer_norm(hidden, (7,))]
        return torch.cat([part.flatten(1) for part in parts], 1)

    torch.manual_seed(0)
    layers = {"patches": nn.Conv2d(3, 5, (2, 4), (2, 4)), "depthwise": nn.Conv2d(5, 5, 3, padding=1, groups=5)}
    layers |= {"norm": nn.LayerNorm(5), "up": nn.Linear(5, 7), "down": nn.Linear(7, 5, bias=False)}
    layers |= {"over_two_axes": nn.LayerNorm((2, 5)), "uneven": nn.Conv2d(3, 2, 5, 5)}
    module = shaken(Of(forward, **layers, doubling=nn.Conv2d(3, 6, 3, groups=3)))
    assert kernels_taken(module, 8) == {"forward": 4, "depthwise": 1, "layer_norm": 2}


STAGES = {"depths": [2, 1], "image_size": 32, "num_labels": 3, "initializer_range": 0.2}
OF_TRANSFORMERS = {
    "ViT": ({"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}, "attention", 2),
    "Swin": ({"embed_dim": 8, "num_heads": [2, 2], "window_size": 4}, "attention", 3),
    "ConvNext": ({"hidden_sizes": [8, 16], "num_stages": 2, "layer_scale_init_value": 0.5}, "depthwise", 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", OF_TRANSFORMERS)
def test_every_block_of_transformers_models(family):
    sizes, kernel, blocks = OF_TRANSFORMERS[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**STAGES, **sizes)
    assert kernels_taken(getattr(transformers, f"{family}ForImageClassification")(config), 32)[kernel] == blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "kernel", "blocks"),
    [
        ("vit_tiny_patch16_224", {"depth": 2}, "attention", 2),
        ("swin_tiny_patch4_window7_224", {"depths": (2, 1), "num_heads": (2, 2), "embed_dim": 16}, "attention", 3),
        ("convnext_atto", {"depths": (1, 1, 1, 1)}, "depthwise", 4),
    ],
)
def test_every_block_of_timms_models(name, sizes, kernel, blocks, timm):  # noqa: F811
    torch.manual_seed(0)
    assert kernels_taken(shaken(timm.create_model(name, num_classes=3, **sizes)), 224)[kernel] == blocks
