"""Every row of the table against PyTorch, on images with ties and with pixels that are exactly 0 and 1."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jaxpure
from jaxpure.pytorch import translated
from jaxpure.pytorch.comparison import Agreement
from jaxpure.pytorch.operators import elementwise, fourier, indexing, layers, reductions, sampling, shapes, spatial
from jaxpure.pytorch.operators.table import OPERATORS
from tests.pytorch.modules import Of, arrays, nchw, shaken

aten = torch.ops.aten
SHAPE = (7, 10, 3)


def of_layers(*layers):
    return shaken(nn.Sequential(*layers))


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def centred(function):
    return lambda x: function(8 * x - 4)


def whole(x):
    return (8 * x).long()


def elementwise_cases():
    inside = (
        "acos asin atan atanh asinh cos cosh exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sin sinh sqrt tan"
    )
    kinked = "abs ceil floor round trunc sign neg erf erfc tanh sigmoid sinc isinf isnan logical_not square"
    activations = "ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish Softplus Softsign Hardswish "
    activations += "Hardsigmoid Hardtanh LogSigmoid Tanhshrink Softshrink Hardshrink"
    compare = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
    bitwise = [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor]
    logical = [torch.logical_and, torch.logical_or, torch.logical_xor]
    return [
        *(lambda x, name=name: getattr(torch, name)(0.1 + 0.8 * x) for name in inside.split()),
        *(centred(getattr(torch, name)) for name in kinked.split()),
        *(nn.Sequential(Of(lambda _, x: 8 * x - 4), getattr(nn, name)()) for name in activations.split()),
        *(lambda x, f=f: f(x, 0.5) + 2 * f(x, x.flip(1)) for f in compare),
        *(lambda x, f=f: f(whole(x), 5) + f(whole(x), whole(x).flip(2)) for f in bitwise),
        *(lambda x, f=f: f(x, x.flip(3)) for f in (*logical, torch.maximum, torch.minimum)),
        *(centred(lambda x, f=f: f(x, 1.5) + f(x, x.flip(2) + 5)) for f in (torch.fmod, torch.remainder)),
        *(centred(lambda x, m=m: x.div(x.flip(1) + 5, rounding_mode=m)) for m in (None, "floor", "trunc")),
        centred(lambda x: aten.div.Scalar_mode(x, 1.5, rounding_mode="floor") + aten.div.Scalar(x, 3)),
        lambda x: aten.add.Scalar(x, 2, 3) * aten.sub.Scalar(x, 2, 3) * aten.mul.Scalar(x, 2),
        lambda x: x.add(x.flip(1), alpha=3) * x.sub(x[:, :1], alpha=2) * (1 - x),
        lambda x: x**2 + (x + 1) ** -1.5 + 2**x + (x + 1) ** x + (x - 2) ** 3,
        lambda x: torch.atan2(x, 1 + x.flip(1)) + torch.acosh(x + 2) + ~whole(x) + whole(x) / 3,
        lambda x: torch.atan2(x - 0.5, x.flip(1) - 0.5) + torch.atan2(0.5 - x, -(x.flip(1) - 0.5)),
        lambda x: (x - 0.5).abs() ** (8 * (x.flip(1) - 0.5).abs()) + torch.maximum(x - 0.55, torch.zeros(())).sqrt(),
        lambda x: (256 * x).byte().float() + (256 * x).char(),
        lambda x: x.clamp(0, 1) + x.clamp(min=0.5) * x.clamp(x.flip(1) - 0.01, x.flip(1) + 0.26),
        lambda x: x.clamp(min=x.flip(1)) + 2 * x.clamp(max=x.flip(2)) + whole(x).clamp(2, 5),
        lambda x: torch.where(x > 0.5, x, 2 * x.detach()) + x.data,
        centred(lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 3) + F.softplus(50 * x) + F.celu(x, 0.5)),
        lambda x: F.glu(x) * F.threshold(x, 0.5, 2)[..., :5] + F.elu(100 * x)[..., 5:] / 100,
    ]


def shapes_cases():
    return [
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.permute(0, 2, 3, 1).sin().permute(0, 3, 1, 2) * x,
        lambda x: x.flatten(2).transpose(1, 2).reshape(len(x), 10, -1),
        lambda x: x.view(len(x), 3, 10, 7) + x[:, :1].mT.expand(-1, 3, -1, -1),
        lambda x: x[:, :1].squeeze(1).unsqueeze(-1).squeeze((1, 3)).repeat(1, 2, 3),
        lambda x: aten.squeeze.dim(x[:, :, :1], -2) + aten.alias(x)[:, :, 0],
        lambda x: torch.cat([x, torch.empty(0), x[:, :, :2] ** 2], -2),
        lambda x: torch.cat([x, torch.ones_like(x), x.new_full(x.shape, 2)], 1),
        lambda x: torch.stack([x, x.flip(1, 3)], 2),
        lambda x: x.roll((1, -2), (1, 3)) + x.diagonal(1, 2, 3)[..., None],
        lambda x: x * torch.arange(1, 3, 0.2) + torch.linspace(0, 1, 7)[:, None] + torch.eye(10)[3],
        lambda x: torch.empty(x.shape).copy_(x[:, :1]) + torch.empty_like(x).fill_(2) + x.double().float(),
        lambda x: x + torch.empty_strided((10,), (1,)).zero_() + torch.where(x > 0.5, 1.0, 3.0),
        lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[:, :, 1:], 2).flip(1), 2),
        lambda x: F.channel_shuffle(torch.cat([x, x**2], 1), 2).triu(1),
    ]


def fourier_cases():
    def z(x):
        return torch.complex(x - 0.5, x.flip(2) - 0.5)

    def parts(function):
        return lambda x: torch.view_as_real(function(x).resolve_conj())

    fft, norms = torch.fft, ("backward", "ortho", "forward")
    complex_valued = [
        *(lambda x, norm=norm: fft.fft2(x, norm=norm) / 8 + fft.ifft(z(x), dim=1, norm=norm) for norm in norms),
        *(lambda x, norm=norm: fft.rfftn(x, dim=(3, 2), norm=norm) / 8 for norm in norms),
        lambda x: fft.fftshift(fft.fftn(z(x), (4, 6, 12), (1, 2, 3), "ortho"), (2, 3)),
        lambda x: fft.ihfft(x) * fft.rfftfreq(10) + fft.fftfreq(6, 0.5),
        lambda x: torch.polar(x + 0.1, 6 * x.flip(1)) * torch.exp(2j * x) / (z(x) + 2 - 1j),
        lambda x: z(x).conj() * z(x).sgn() + torch.conj_physical(z(x)) ** 2 + z(x).mean((2, 3), keepdim=True),
        lambda x: (
            torch.where(x > 0.5, z(x), 0) + torch.view_as_complex(torch.stack([x, x**2], -1)) + x.to(torch.cfloat)
        ),
    ]
    return [
        *map(parts, complex_valued),
        Of(lambda self, x: (z(x) @ self.weight).imag, weight=nn.Parameter(torch.randn(10, 2, dtype=torch.cfloat))),
        *(lambda x, norm=norm: fft.irfft2(z(x), norm=norm) / 8 for norm in norms),
        lambda x: fft.irfft2(z(x), (6, 9), (3, 2)) + fft.hfft(z(x), 9, 2)[..., :6] / 8,
        lambda x: z(x).abs() * z(x).angle() + z(x).real * z(x).conj().imag + (x - 0.5).angle() + (x - 0.5).sgn(),
        lambda x: torch.linalg.vector_norm(z(x), dim=1) + z(x).var(1),
    ]


def indexing_cases():
    rows, columns = torch.tensor([4, 0, -1]), torch.tensor([2, 2, 9])
    return [
        lambda x: x[:, 1:, -5::2, :100],
        lambda x: x[:, -1] * x.select(3, 2).sum(1)[..., None],
        lambda x: x.split([1, 2], 1)[1] * x.chunk(2, -1)[1].repeat(1, 1, 1, 2)[:, 1:],
        lambda x: x[:, :, rows, columns] + x[:, rows % 3, :, columns].movedim(0, -1)[:, :3],
        lambda x: x.index_select(3, columns),
        lambda x: x.gather(2, (6 * x[:, :2, :3]).long()),
        Of(lambda self, x: self.table(whole(x)) * x[..., None], table=nn.Embedding(9, 2)),
        lambda x: x.unfold(2, 3, 2),
        lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        lambda x: assigned(x, x > 0.5, 2.0) + assigned(x, (..., rows), x[..., :3] ** 2),
        lambda x: assigned(x, (..., slice(1, 7, 2)), x[..., :3] * 3) + assigned(x, (slice(None), 1), x[:, 0] ** 2),
        lambda x: x.scatter(3, x.argmax(3, True), 5.0) + x.scatter(2, x.argmin(2, True), x[:, :, :1] ** 2),
        lambda x: x.scatter_add(3, whole(x), x**2) + x.masked_fill(x < 0.5, 1),
        lambda x: F.fold(F.unfold(x, 3, padding=1) ** 2, (7, 10), 3, padding=1),
    ]


def reductions_cases():
    orders = (0, 1, 2, 3, float("inf"), -float("inf"))
    each = [torch.mean, torch.prod, torch.max, torch.min, torch.any, torch.sum]
    return [
        lambda x: x.sum((1, 3)) * x.mean((-1, 1), keepdim=True)[:, 0, :, 0],
        lambda x: x.prod(1) + x.amax(1) + 2 * x.amin(1) + x.any(1) + x.any((1, 2))[:, None] + x.all(1),
        *(lambda x, f=f: torch.stack([f(image[0, :2, :3]) for image in x]) for f in each),
        lambda x: x.var((2, 3)) + x.var((2, 3), correction=0),
        lambda x: x.std(1, keepdim=True),
        lambda x: torch.mul(*torch.std_mean(x, 1)) + (x[:, :1] / 7).expand(-1, 3, -1, -1).std(1),
        lambda x: torch.add(*x.sort(dim=2, descending=True, stable=True)),
        lambda x: torch.mul(*torch.var_mean(x, (1, 2), keepdim=True)),
        *(centred(lambda x, p=p: torch.linalg.vector_norm(x, p, 1)) for p in orders),
        lambda x: F.normalize(x + 0.1, dim=1) + x.logsumexp(1, True),
        lambda x: x.max(1)[0] + x.min(1, True)[0][:, 0] + x.max(1)[1] + x.argmax(1) + x.argmin(1),
        lambda x: (x + 1e-3 * torch.arange(10)).sort(descending=True)[0],
        lambda x: (x + 1e-3 * torch.arange(10)).topk(3, largest=False)[0],
        lambda x: x.cumsum(1) + x.cumprod(2) + x.softmax(1) + x.log_softmax(-1),
    ]


def layers_cases():
    conv, tokens = functools.partial(nn.Conv2d, 3, 6), Of(lambda _, x: x.flatten(1, 2)[..., :8])
    mask = torch.rand(7, 7) < 0.7
    residual = Of(lambda s, x: s.b(s.a(x)).add(x[:, :1]).relu() + s.a(x), a=conv(1), b=nn.BatchNorm2d(6))
    attend = F.scaled_dot_product_attention
    return [
        *(conv(size, stride, padding) for size, stride, padding in [(1, 1, 1), (2, 2, 0), (3, 2, 1), (5, 1, 2)]),
        conv((3, 2), (2, 1), (1, 0)),
        conv(3, padding="same", dilation=2),
        *(conv(3, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
        of_layers(conv(3, groups=3), nn.Conv2d(6, 6, 3, 2, 2, 2, groups=6), nn.Conv2d(6, 4, 3, 2, 1, groups=2)),
        of_layers(conv(1), nn.ConvTranspose2d(6, 4, (3, 4), 2, 1, (1, 0), groups=2, dilation=(1, 2))),
        nn.ConvTranspose2d(3, 3, 3, 2, 3, groups=3),
        of_layers(nn.Flatten(2), nn.Conv1d(3, 4, 3, 2), nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.GroupNorm(2, 4)),
        of_layers(nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 2, 2)),
        of_layers(conv(3), nn.BatchNorm2d(6), nn.BatchNorm2d(6, affine=False), nn.ReLU(), nn.BatchNorm2d(6)),
        of_layers(conv(3), nn.ReLU(), nn.BatchNorm2d(6), nn.SiLU(), nn.ReLU(), nn.Conv2d(6, 2, 1)),
        of_layers(conv(3), nn.GroupNorm(2, 6), nn.SiLU(), nn.Conv2d(6, 2, 3, padding=1)),
        of_layers(nn.utils.parametrizations.weight_norm(conv(3)), nn.InstanceNorm2d(6, affine=True)),
        of_layers(nn.InstanceNorm2d(3, track_running_stats=True), nn.GroupNorm(1, 3, affine=False)),
        of_layers(nn.LayerNorm((7, 10)), nn.RMSNorm(10), nn.LocalResponseNorm(2), nn.Linear(10, 2)),
        of_layers(nn.Flatten(), nn.Linear(210, 4, bias=False), nn.BatchNorm1d(4)),
        shaken(residual),
        lambda x: x @ x.mT,
        lambda x: torch.addmm(torch.ones(2), x[:, 0, 0], torch.eye(10, 2), beta=2, alpha=3).mm(torch.ones(2, 3)),
        lambda x: attend(x, x.flip(2), x**2, scale=2) + attend(x, x, x, is_causal=True) + attend(x, x, x, mask),
        lambda x: attend(x, x[:, :1], x[:, :1], mask.float().log() + x[..., :7], enable_gqa=True),
        of_layers(tokens, nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)),
    ]


def spatial_cases():
    modes = [("nearest", {}), ("nearest-exact", {}), ("area", {}), ("lanczos", {"antialias": True})]
    modes += [(m, {k: True}) for m in ("bilinear", "bicubic") for k in ("align_corners", "antialias")]
    resize = F.interpolate
    return [
        lambda x: F.pad(x, (2, -1, 0, 3, 1, 0), value=0.5),
        *(lambda x, m=m: F.pad(x, (2, 1, -1, 3), m) for m in ("reflect", "replicate", "circular")),
        *(lambda x, m=m: F.pad(x.flatten(2), (2, 1), m) for m in ("reflect", "replicate")),
        *(nn.MaxPool2d(*window) for window in [(2,), (3, 2, 1), ((2, 3), 1, 0, 2), (3, 2, 1, 1, False, True)]),
        *(nn.AvgPool2d(3, 2, 1, *more) for more in [(), (True,), (True, False), (False, True, 5)]),
        nn.AvgPool2d(2, 2, 1, ceil_mode=True),
        nn.LPPool2d(1, 2),
        lambda x: F.max_pool1d(x.flatten(2), 3) + F.avg_pool1d(x.flatten(2), 3),
        lambda x: F.max_pool3d(x[:, None], 2) + F.avg_pool3d(x[:, None], 2),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_max_pool2d(x, (3, 4)) + F.adaptive_max_pool2d(x, 1),
        lambda x: F.adaptive_avg_pool3d(x[:, None], 2) + F.adaptive_max_pool3d(x[:, None], 2),
        *(functools.partial(resize, size=(12, 4), mode=mode, **more) for mode, more in modes),
        *(functools.partial(resize, scale_factor=(2, 0.75), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        lambda x: resize(x.flatten(2), 30, mode="linear"),
        lambda x: F.grid_sample(x, F.affine_grid(x[:, :2, 0, :3] + 0.013, x.shape, False), align_corners=False),
    ]


class Together(nn.Module):
    """One export serves all cases. Their outputs lie side by side."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleList(c if isinstance(c, nn.Module) else Of(lambda _, x, c=c: c(x)) for c in cases)

    def parts(self, x):
        return [case(x).reshape(len(x), -1).float() for case in self.cases]

    def forward(self, x):
        return torch.cat(self.parts(x), 1)


def exported(function):
    return {call.operator for call in function.network.translator.unchecked(SHAPE).program.calls}


def rows_of(kind):
    return {name if "." in name else f"{name}.default" for names in kind.ROWS for name in names.split()}


@pytest.mark.parametrize(
    "kind", [elementwise, shapes, indexing, reductions, layers, spatial, fourier], ids=lambda k: k.__name__
)
def test_outputs_and_gradients(kind, monkeypatch):
    monkeypatch.setattr(translated, "compare", lambda *_: Agreement(0, 0))  # The comparison here names the case.
    torch.manual_seed(0)
    module = Together(globals()[f"{kind.__name__.split('.')[-1]}_cases"]()).eval()
    x = np.random.default_rng(0).integers(0, 9, (2, *SHAPE)).astype(np.float32) / 8
    x[:, 0, :2] = [[0.5], [1]]
    leaf = nchw(x).requires_grad_()
    parts = module.parts(leaf)
    case_of = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    cotangents = np.random.default_rng(1).standard_normal((2, len(case_of)), np.float32)

    function = jaxpure.load_classifier(module)
    output, pull = jax.vjp(function, x)
    wrong = []
    for index, part in enumerate(parts):
        own = torch.from_numpy(cotangents[:, case_of == index])
        (theirs,) = torch.autograd.grad((part * own).sum() + 0 * leaf.sum(), leaf)
        if not np.allclose(np.asarray(output)[:, case_of == index], arrays(part), rtol=1e-5, atol=1e-5):
            wrong.append((index, "output"))
        if not np.allclose(pull(cotangents * (case_of == index))[0], arrays(theirs), rtol=1e-4, atol=1e-4):
            wrong.append((index, "gradient"))
    assert wrong == []
    assert rows_of(kind) - exported(function) == set()


DRAWS = [
    # The draw, and its mean and variance.
    (lambda x: torch.randn(x.shape), 0, 1),
    (torch.randn_like, 0, 1),
    (lambda x: torch.empty_like(x).normal_(2, 3), 2, 9),
    (lambda x: torch.normal(2, 3, x.shape), 2, 9),
    (lambda x: torch.normal(x, 3), 0.25, 9),
    (lambda x: torch.normal(3, x), 3, 1 / 16),
    (lambda x: torch.normal(x, 2 * x), 0.25, 0.25),
    (lambda x: torch.rand(x.shape), 0.5, 1 / 12),
    (torch.rand_like, 0.5, 1 / 12),
    (lambda x: torch.empty_like(x).uniform_(-1, 5), 2, 3),
    (torch.bernoulli, 0.25, 3 / 16),
    (lambda x: torch.empty_like(x).bernoulli_(0.8), 0.8, 0.16),
    (lambda x: torch.empty_like(x).bernoulli_(x), 0.25, 3 / 16),
    (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.25),
    (lambda x: torch.randint(3, x.shape), 1, 2 / 3),
    (lambda x: torch.randint(2, 4, x.shape), 2.5, 0.25),
    (lambda x: torch.randint_like(x, 3), 1, 2 / 3),
    (lambda x: torch.randint_like(x, 2, 4), 2.5, 0.25),
    # diffusers names the global generator as None, which selects other operators.
    (lambda x: torch.randn(x.shape, generator=None) + torch.randn_like(x, generator=None), 0, 2),
    (lambda x: torch.rand(x.shape, generator=None), 0.5, 1 / 12),
    (lambda x: torch.randint(3, x.shape, generator=None) + torch.randint(2, 4, x.shape, generator=None), 3.5, 11 / 12),
    (lambda x: torch.randperm(x.numel(), generator=None).view(x.shape) < x.numel() // 2, 0.5, 0.25),
    (lambda x: F.dropout(4 * x, 0.2), 1, 0.25),
    (lambda x: torch.randperm(x.numel()).view(x.shape) < x.numel() // 2, 0.5, 0.25),
]


@pytest.mark.slow
def test_each_draw_has_its_distribution_and_is_independent_of_the_others():
    def all_draws(_, x):
        torch.randn_like(x)  # A draw that nothing reads.
        return torch.cat([draw(x[:, :, row : row + 1]).float() for row, (draw, _, _) in enumerate(DRAWS)], 2) + 0 * x

    purify, count = jaxpure.load_purifier(Of(all_draws)), 1000
    x = np.full((count, len(DRAWS), 10, 3), 0.25, np.float32)
    drawn = np.asarray(purify(jaxpure.image_keys(0, np.arange(count)), x)).swapaxes(0, 1).reshape(len(DRAWS), -1)
    _, means, variances = map(np.array, zip(*DRAWS, strict=True))
    assert (abs(drawn.mean(1) - means) < 4 * np.sqrt(variances / drawn.shape[1])).all()
    np.testing.assert_allclose(drawn.var(1), variances, rtol=0.05)
    np.testing.assert_allclose(np.corrcoef(drawn), np.eye(len(DRAWS)), atol=0.025)
    calls = purify.network.translator.checked(x.shape[1:]).program.calls
    assert rows_of(sampling) - {call.operator for call in calls} == set()


def test_each_row_is_an_operator_and_has_one_function():
    kinds = [elementwise, shapes, indexing, reductions, layers, spatial, fourier, sampling]
    assert sum(len(rows_of(kind)) for kind in kinds) == len(OPERATORS)
    for name in OPERATORS:
        assert str(functools.reduce(getattr, name.split("."), aten)) == f"aten.{name}"
