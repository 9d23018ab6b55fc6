"""Reading a classifier's architecture from its tensors, and each family's key table."""

from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable, indices
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.bottleneck import BottleneckConfig, BottleneckResNet
from jaxpure.models.resnet import ResNet, ResNetConfig
from jaxpure.models.swin import Swin, SwinConfig
from jaxpure.models.wideresnet import WideResNet, WideResNetConfig

# The (mean, std) that each source trained with; checkpoints do not hold them.
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CHENYAOFO_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
_CHENYAOFO_CIFAR100 = (0.507, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)
_ROBUSTBENCH = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
SWIN_GUESSES = ("mean", "std")
RESNET_GUESSES = ("image_size", *SWIN_GUESSES)


def _classifier(
    network: Any, of_colour: tuple[tuple[float, ...], ...], assumed: tuple[str, ...] = RESNET_GUESSES
) -> Model:
    """The model with the normalisation that its source trained with. A one-channel model is not normalised."""
    mean, std = of_colour if network.config.channels == 3 else ((0.0,), (1.0,))
    return Model(network, mean, std, assumed=assumed)


def resnet_table(config: ResNetConfig) -> KeyTable:
    """The key table with chenyaofo's names for a ResNet with projections, and otherwise akamaster's."""
    return KeyTable(
        outer={} if config.projection else {"fc": "linear"},
        inner={"BasicBlock.shortcut": "downsample.0", "BasicBlock.shortcut_bn": "downsample.1"},
    )


def resnet(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty CIFAR ResNet that fits the tensors."""
    projection = any(".downsample." in key for key in tensors)
    config = ResNetConfig(
        blocks=len(indices(tensors, r"layer1\.(\d+)\.")),
        classes=len(tensors["fc.weight" if projection else "linear.weight"]),
        projection=projection,
        image_size=hints.get("image_size", 32),
        channels=tensors["conv1.weight"].shape[1],
    )
    published = _CHENYAOFO_CIFAR100 if config.classes == 100 else _CHENYAOFO_CIFAR10
    return _classifier(ResNet(config), published if projection else _IMAGENET)


def wideresnet_table(config: WideResNetConfig) -> KeyTable:
    """The key table for RobustBench's WideResNet."""
    return KeyTable(inner={"PreActivationBlock.shortcut": "convShortcut"})


def wideresnet(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty WideResNet that fits the tensors."""
    config = WideResNetConfig(
        blocks=len(indices(tensors, r"block1\.layer\.(\d+)\.")),
        widen=len(tensors["block1.layer.0.conv1.weight"]) // 16,
        classes=len(tensors["fc.weight"]),
        image_size=hints.get("image_size", 32),
        channels=tensors["conv1.weight"].shape[1],
    )
    return _classifier(WideResNet(config), _ROBUSTBENCH)


def bottleneck_table(config: BottleneckConfig) -> KeyTable:
    """The key table for the bottleneck ResNets of torchvision and timm."""
    return KeyTable(inner={"Bottleneck.shortcut": "downsample.0", "Bottleneck.shortcut_bn": "downsample.1"})


def bottleneck(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty ResNet-50, -101 or -152 that fits the tensors."""
    config = BottleneckConfig(
        depths=tuple(len(indices(tensors, rf"layer{stage}\.(\d+)\.")) for stage in indices(tensors, r"layer(\d+)\.")),
        width=len(tensors["conv1.weight"]),
        classes=len(tensors["fc.weight"]),
        image_size=hints.get("image_size", 224),
        channels=tensors["conv1.weight"].shape[1],
    )
    return _classifier(BottleneckResNet(config), _IMAGENET)


def swin_table(config: SwinConfig) -> KeyTable:
    """The key table for the SwinV2 of transformers."""
    outer = {
        "embed": "swinv2.embeddings.patch_embeddings.projection",
        "embed_norm": "swinv2.embeddings.norm",
        "norm": "swinv2.layernorm",
    }
    for index, name in enumerate(Swin(config).names):
        outer[f"blocks.{index}.logit_scale"] = f"{name}.attention.self.logit_scale"
    inner = {
        **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
        "offsets": "attention.self.continuous_position_bias_mlp.0",
        "biases": "attention.self.continuous_position_bias_mlp.2",
        "out": "attention.output.dense",
        "norm1": "layernorm_before",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "norm2": "layernorm_after",
    }
    return KeyTable(outer, {f"SwinBlock.{ours}": theirs for ours, theirs in inner.items()})


def swin(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty SwinV2 that fits the tensors and their config.json."""
    saved = hints.get("saved", {})
    if "window_size" not in saved:
        raise InputError("its window size is recorded only in its config.json. Put that file beside the weights.")
    if (saved.get("hidden_act", "gelu"), saved.get("layer_norm_eps", 1e-5)) != ("gelu", 1e-5):
        raise InputError(
            "its config.json has an unsupported activation or epsilon. Only hidden_act = gelu and layer_norm_eps = "
            "1e-5 are supported."
        )
    stages = [f"swinv2.encoder.layers.{stage}.blocks" for stage in indices(tensors, r"swinv2\.encoder\.layers\.(\d+)")]
    width, channels, patch, _ = tensors["swinv2.embeddings.patch_embeddings.projection.weight"].shape
    config = SwinConfig(
        width=width,
        depths=tuple(len(indices(tensors, rf"{stage}\.(\d+)\.")) for stage in stages),
        heads=tuple(len(tensors[f"{stage}.0.attention.self.logit_scale"]) for stage in stages),
        mlp_ratio=len(tensors[f"{stages[0]}.0.intermediate.dense.weight"]) / width,
        patch=patch,
        window=saved["window_size"],
        trained_windows=tuple(saved.get("pretrained_window_sizes") or [0] * len(stages)),
        classes=len(tensors["classifier.weight"]),
        image_size=hints.get("image_size", saved["image_size"]),
        channels=channels,
    )
    return _classifier(Swin(config), _IMAGENET, assumed=SWIN_GUESSES)
