"""A plain PyTorch NCSN++/DDPM++, the default reference for that family. Importing this module imports torch.

It shares no code with the Flax port, and loads score_sde's state dict unchanged.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxpure.models.ncsnpp import NCSNppConfig

_HALF = math.sqrt(0.5)


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(width // 4, 32), width, eps=1e-6)


def _taps(x: Tensor) -> Tensor:
    row = x.new_tensor([1, 3, 3, 1])
    return (row.outer(row) / 64).expand(x.shape[1], 1, 4, 4)


def _resample(x: Tensor, scale: float, fir: bool) -> Tensor:
    if scale > 1 and fir:
        return functional.conv_transpose2d(x, 4 * _taps(x), stride=2, padding=1, groups=x.shape[1])
    if scale < 1 and fir:
        return functional.conv2d(x, _taps(x), stride=2, padding=1, groups=x.shape[1])
    return functional.interpolate(x, scale_factor=2.0) if scale > 1 else functional.avg_pool2d(x, 2) if scale < 1 else x


class _Residual(nn.Module):
    def __init__(self, cin: int, cout: int, config: NCSNppConfig, scale: float = 1) -> None:
        super().__init__()
        self.GroupNorm_0, self.Conv_0 = _norm(cin), nn.Conv2d(cin, cout, 3, padding=1)
        self.Dense_0 = nn.Linear(4 * config.widths[0], cout)
        self.GroupNorm_1, self.Conv_1 = _norm(cout), nn.Conv2d(cout, cout, 3, padding=1)
        self.Conv_2 = nn.Conv2d(cin, cout, 1) if cin != cout or scale != 1 else nn.Identity()
        self.scale, self.fir = scale, config.fir

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.Conv_0(_resample(functional.silu(self.GroupNorm_0(x)), self.scale, self.fir))
        h = self.Conv_1(functional.silu(self.GroupNorm_1(h + self.Dense_0(time)[:, :, None, None])))
        return _HALF * (h + self.Conv_2(_resample(x, self.scale, self.fir)))


class _Projection(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.W, self.b = nn.Parameter(torch.empty(width, width)), nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, self.W.T, self.b)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.GroupNorm_0 = _norm(width)
        self.NIN_0, self.NIN_1, self.NIN_2, self.NIN_3 = (_Projection(width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.GroupNorm_0(x).flatten(2).mT[:, None]
        mixed = functional.scaled_dot_product_attention(self.NIN_0(tokens), self.NIN_1(tokens), self.NIN_2(tokens))
        return _HALF * (x + self.NIN_3(mixed)[:, 0].mT.reshape(x.shape))


class _Pyramid(nn.Module):
    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        self.Conv2d_0 = nn.Conv2d(cin, cout, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.Conv2d_0(functional.conv2d(x, _taps(x), padding=2, groups=x.shape[1]))


class _Fourier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.W = nn.Parameter(torch.empty(width))

    def forward(self, sigma: Tensor) -> Tensor:
        angles = 2 * math.pi * sigma.log().outer(self.W)
        return torch.cat([angles.sin(), angles.cos()], 1)


class Twin(nn.Module):
    """`model(x, t)` on NCHW tensors. `program` says what to do with each module after the time embedding."""

    def __init__(self, config: NCSNppConfig) -> None:
        super().__init__()
        self.config, base, last = config, config.widths[0], len(config.widths) - 1
        head: list[nn.Module] = [_Fourier(base)] if config.fourier else []
        head += [nn.Linear(base * (1 + config.fourier), 4 * base), nn.Linear(4 * base, 4 * base)]
        body: list[tuple[nn.Module, str]] = [(nn.Conv2d(config.channels, base, 3, padding=1), "push")]
        stack, side = [base], config.channels
        for level, width in enumerate(config.widths):
            attends = level in config.attention_levels
            for _ in range(config.blocks):
                body.append((_Residual(stack[-1], width, config), "" if attends else "push"))
                body += [(_Attention(width), "push")] if attends else []
                stack.append(width)
            if level < last:
                body.append((_Residual(width, width, config, 0.5), "" if config.pyramid else "push"))
                body += [(_Pyramid(side, width), "push")] if config.pyramid else []
                stack.append(width)
                side = width
        now = stack[-1]
        body += [(_Residual(now, now, config), ""), (_Attention(now), ""), (_Residual(now, now, config), "")]
        for level in range(last, -1, -1):
            for _ in range(config.blocks + 1):
                body.append((_Residual(now + stack.pop(), config.widths[level], config), "pop"))
                now = config.widths[level]
            body += [(_Attention(now), "")] if level in config.attention_levels else []
            body += [(_Residual(now, now, config, 2), "")] if level else []
        body += [(_norm(now), "silu"), (nn.Conv2d(now, config.channels, 3, padding=1), "")]
        self.all_modules = nn.ModuleList(head + [module for module, _ in body])
        self.program = list(enumerate((action for _, action in body), len(head)))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        modules, fourier = self.all_modules, self.config.fourier
        if fourier:
            features, x = modules[0](t), 2 * x - 1
        else:
            half = self.config.widths[0] // 2
            angles = t.outer(torch.exp(torch.arange(half, device=t.device) * (-math.log(10000) / (half - 1))))
            features = torch.cat([angles.sin(), angles.cos()], 1)
        time = functional.silu(modules[fourier + 1](functional.silu(modules[int(fourier)](features.to(x.dtype)))))
        h = side = x
        stack: list[Tensor] = []
        for index, action in self.program:
            module = modules[index]
            if isinstance(module, _Residual):
                h = module(torch.cat([h, stack.pop()], 1) if action == "pop" else h, time)
            elif isinstance(module, _Pyramid):
                h = side = _HALF * (h + module(side))
            else:
                h = functional.silu(module(h)) if action == "silu" else module(h)
            if action == "push":
                stack.append(h)
        return h / t[:, None, None, None] if fourier else h
