"""A CIFAR ResNet with padded shortcuts in PyTorch, at its fastest on a CPU: batch norms folded, channels last."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.weights import read_weights


class FoldedResNet(nn.Module):
    """Logits of NCHW images in [0, 1], from one of akamaster's checkpoints."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = open_model(path)
        self.names = model.network.names
        self.mean, self.std = (torch.tensor(values)[:, None, None] for values in (model.mean, model.std))
        self.weights = weights = {key: torch.tensor(value) for key, value in read_weights(path).tensors.items()}
        self.folded = {}
        for conv in [key.removesuffix(".weight") for key in weights if "conv" in key]:
            norm = conv.replace("conv", "bn")
            gain = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5).sqrt()
            kernel = (weights[f"{conv}.weight"] * gain[:, None, None, None]).to(memory_format=torch.channels_last)
            self.folded[conv] = kernel, weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]

    def _conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        return functional.conv2d(x, *self.folded[name], stride=stride, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self._conv("conv1", ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)).relu_()
        for name in self.names:
            stride = 2 if name in ("layer2.0", "layer3.0") else 1
            h = self._conv(f"{name}.conv2", self._conv(f"{name}.conv1", x, stride).relu_())
            if stride == 2:
                x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, h.shape[1] // 4, h.shape[1] // 4))
            x = h.add_(x).relu_()
        return functional.linear(x.mean((2, 3)), self.weights["linear.weight"], self.weights["linear.bias"])
