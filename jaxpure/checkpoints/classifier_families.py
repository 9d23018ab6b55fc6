"""Reading a classifier's architecture from its tensors, and each family's key table."""

from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable
from jaxpure.checkpoints.reading import Tensors
from jaxpure.checkpoints.score_families import indices
from jaxpure.checkpoints.store import Model
from jaxpure.models.resnet import ResNet, ResNetConfig
from jaxpure.models.wideresnet import WideResNet, WideResNetConfig

# The (mean, std) that each source trained with; checkpoints do not hold them.
_AKAMASTER = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CHENYAOFO_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
_CHENYAOFO_CIFAR100 = (0.507, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)
_ROBUSTBENCH = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
_ASSUMED = ("image_size", "mean", "std")


def resnet_table(config: ResNetConfig) -> KeyTable:
    """chenyaofo's names for a ResNet with projections, akamaster's for one without."""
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
    )
    published = _CHENYAOFO_CIFAR100 if config.classes == 100 else _CHENYAOFO_CIFAR10
    return Model(ResNet(config), *(published if projection else _AKAMASTER), assumed=_ASSUMED)


def wideresnet_table(config: WideResNetConfig) -> KeyTable:
    """RobustBench's names."""
    return KeyTable(inner={"PreActivationBlock.shortcut": "convShortcut"})


def wideresnet(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty WideResNet that fits the tensors."""
    config = WideResNetConfig(
        blocks=len(indices(tensors, r"block1\.layer\.(\d+)\.")),
        widen=len(tensors["block1.layer.0.conv1.weight"]) // 16,
        classes=len(tensors["fc.weight"]),
        image_size=hints.get("image_size", 32),
    )
    return Model(WideResNet(config), *_ROBUSTBENCH, assumed=_ASSUMED)
