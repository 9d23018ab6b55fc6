"""PyTorch modules as users write them, and comparing one with what jaxpure makes of it."""

import copy
import math

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests import support


def nchw(x):
    return torch.tensor(np.asarray(x)).movedim(-1, 1).contiguous()


def arrays(tensor):
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).detach().numpy()


def l2_error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


def errors(function, module, x, *times):
    """The largest difference of the outputs, and the relative L2 error of the input gradient."""
    leaf = nchw(x).requires_grad_()
    theirs = copy.deepcopy(module).eval()(leaf, *(torch.full((len(x),), s) for s in times))
    theirs = getattr(theirs, "logits", theirs)
    cotangent = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(theirs, leaf, cotangent)

    @jax.jit
    def run(function, x):
        output, pull = jax.vjp(lambda x: function(x, *times), x)
        return output, pull(arrays(cotangent))[0]

    output, ours = run(function, x)
    return np.abs(output - arrays(theirs)).max(), l2_error(ours, arrays(gradient))


def shaken(module, seed=0):
    """With norms that are not the identity, as they are before training."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            low = 0.5 if name.endswith(("weight", "running_var", "gamma")) else -0.5
            tensor.uniform_(low, low + 1, generator=generator)
    return module


class Of(nn.Module):
    """A function as a module, with the given layers as its attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class PreActBlock(nn.Module):
    def __init__(self, cin, cout, stride, activation):
        super().__init__()
        self.norm1, self.norm2, self.activation = nn.BatchNorm2d(cin), nn.BatchNorm2d(cout), activation
        self.conv1, self.conv2 = nn.Conv2d(cin, cout, 3, stride, 1, bias=False), nn.Conv2d(cout, cout, 3, 1, 1)
        self.shortcut = nn.Conv2d(cin, cout, 1, stride, bias=False) if cin != cout else None
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        h = self.activation(self.norm1(x))
        skip = x if self.shortcut is None else self.shortcut(h)
        return skip + self.conv2(self.dropout(self.activation(self.norm2(self.conv1(h)))))


class PreActResNet(nn.Module):
    """With SiLU and wide, it is the WideResNet of most RobustBench entries."""

    def __init__(self, widths=(8, 16), activation=F.relu, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("mean", torch.tensor([0.49, 0.48, 0.45]).view(3, 1, 1))
        self.stem, self.activation = nn.Conv2d(3, widths[0], 3, padding=1), activation
        pairs = zip((widths[0], *widths), widths, strict=False)
        self.blocks = nn.Sequential(*(PreActBlock(a, b, 1 + (a != b), activation) for a, b in pairs))
        self.norm, self.head = nn.BatchNorm2d(widths[-1]), nn.Linear(widths[-1], classes)
        shaken(self)

    def forward(self, x):
        h = self.activation(self.norm(self.blocks(self.stem((x - self.mean) / 0.25))))
        return self.head(F.avg_pool2d(h, h.shape[-1]).view(len(h), -1))


class FilteredUNet(nn.Module):
    """A score from the parts of EDM's U-Net: resampling by a fixed filter, biases added in place, and attention."""

    def __init__(self, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.time, self.stem = nn.Linear(width, 2 * width), nn.Conv2d(3, width, 3, padding=1)
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels, 1e-6) for channels in (width, width, 2 * width))
        self.kernel, self.bias = nn.Parameter(torch.randn(width, width, 3, 3) / 12), nn.Parameter(torch.zeros(width))
        self.qkv, self.head = nn.Conv2d(width, 3 * width, 1), nn.Conv2d(2 * width, 3, 3, padding=1)
        self.register_buffer("taps", torch.tensor([1.0, 3, 3, 1]).outer(torch.tensor([1.0, 3, 3, 1])) / 64)
        shaken(self)

    def forward(self, x, s):
        n, width = len(x), len(self.bias)
        sigma = torch.expm1(0.1 * s + 9.95 * s**2).sqrt()
        angles = (sigma.log() / 4).outer(1e-4 ** (torch.arange(width // 2) / (width // 2)))
        gain, shift = self.time(torch.cat([angles.cos(), angles.sin()], 1))[:, :, None, None].chunk(2, 1)
        skip, taps = self.stem(x), self.taps.tile(width, 1, 1, 1)
        h = F.conv2d(F.silu(self.norms[0](skip)), taps, stride=2, padding=1, groups=width)
        h = F.conv2d(h, self.kernel.to(h.dtype), padding=1).add_(self.bias.view(1, -1, 1, 1))
        h = F.silu(torch.addcmul(shift, self.norms[1](h), gain + 1))
        q, k, v = self.qkv(h).reshape(2 * n, width // 2, 3, -1).unbind(2)
        weights = torch.einsum("ncq,nck->nqk", q, k / math.sqrt(width // 2)).softmax(2)
        h = (h + torch.einsum("nqk,nck->ncq", weights, v).reshape(h.shape)) * math.sqrt(0.5)
        h = F.conv_transpose2d(h, 4 * taps, stride=2, padding=1, groups=width)
        return -self.head(F.silu(self.norms[2](torch.cat([h, skip], 1)))) / sigma[:, None, None, None]


class GaussianScore(nn.Module):
    """`support.score`."""

    def forward(self, x, s):
        signal = torch.exp(-0.1 * s - 9.95 * s**2)
        return -x / (signal * support.VARIANCE + 1 - signal)


class Brightest(nn.Module):
    """`support.logits`."""

    def forward(self, x):
        return 20 * x.mean((2, 3))


class Noising(nn.Module):
    def forward(self, x):
        return (x + 0.1 * x * torch.randn_like(x)).clamp(0, 1)


class Iterating(nn.Module):
    """A loop whose length depends on the image, around a layer."""

    def __init__(self, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.noise = nn.Conv2d(3, 3, 3, padding=1), noise

    def forward(self, x):
        for _ in range(100 if x.mean() > 0.1 else 1):
            x = x + 0.002 * torch.tanh(self.layer(x))
            x = x + self.noise * x * torch.randn_like(x) if self.noise else x
        return x


score, logits = GaussianScore(), Brightest()
