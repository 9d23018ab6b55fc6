"""The families of networks: how each is built, and how other libraries lay out its checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpure.checkpoints import classifier_families as classifiers
from jaxpure.checkpoints import ddim, diffusers_unet, edm, guided_diffusion, score_sde
from jaxpure.checkpoints.keys import KeyTable
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.models.adm import ADM, IDDPM, ADMConfig, IDDPMConfig
from jaxpure.models.bottleneck import BottleneckConfig, BottleneckResNet
from jaxpure.models.convnet import ConvNet, ConvNetConfig
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.edm import EDM, EDMConfig
from jaxpure.models.energy import Energy, EnergyConfig
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.resnet import ResNet, ResNetConfig
from jaxpure.models.restorer import Restorer, RestorerConfig
from jaxpure.models.swin import Swin, SwinConfig
from jaxpure.models.wideresnet import WideResNet, WideResNetConfig


class CheckpointFormat(NamedTuple):
    """How to recognise and read one layout of checkpoints.

    `marker` is a key prefix that identifies the layout. If a later family has the same prefix, one of the keys with
    that prefix must also contain `sign`. `empty_model` infers the architecture from the shapes of the tensors, and
    `table` returns the key table.
    """

    title: str
    marker: str
    empty_model: Callable[[Tensors, Mapping[str, Any]], Model]
    table: Callable[[Any], KeyTable]
    sign: str = ""


class Family(NamedTuple):
    """A network class, its configuration class and its checkpoint formats. `network(config(...))` builds a network.

    `checkpoints` is the PyTorch format, and is None for a family that only jaxpure trains. `other_layout` is a second
    format with different layer names. `guessable` lists the settings that a flag can give and that the family's
    checkpoints may not record.
    """

    network: Any
    config: Any
    checkpoints: CheckpointFormat | None = None
    other_layout: CheckpointFormat | None = None
    guessable: tuple[str, ...] = ()

    @property
    def formats(self) -> list[CheckpointFormat]:
        """The formats in which the family's checkpoints come."""
        return [each for each in (self.checkpoints, self.other_layout) if each]


_ROWS = (
    Family(
        NCSNpp,
        NCSNppConfig,
        CheckpointFormat("score_sde NCSN++/DDPM++", "all_modules.", score_sde.ncsnpp, score_sde.ncsnpp_table),
        CheckpointFormat("score_sde Flax model", score_sde.FLAX_MARKER, score_sde.flax_ncsnpp, score_sde.flax_table),
        guessable=score_sde.NCSNPP_GUESSES,
    ),
    Family(
        DDPM,
        DDPMConfig,
        CheckpointFormat(
            "diffusers UNet2DModel", diffusers_unet.DIFFUSERS_MARKER, diffusers_unet.ddpm, diffusers_unet.ddpm_table
        ),
        CheckpointFormat("U-Net of DDIM or SDEdit", "temb.dense.", ddim.ddim, ddim.ddim_table),
        guessable=("image_size", "heads", "schedule", "prediction"),
    ),
    Family(
        IDDPM,
        IDDPMConfig,
        CheckpointFormat(
            "U-Net of improved-diffusion", "input_blocks.", guided_diffusion.iddpm, guided_diffusion.adm_table, ".op."
        ),
        guessable=guided_diffusion.ADM_GUESSES,
    ),
    Family(
        ADM,
        ADMConfig,
        CheckpointFormat("guided-diffusion ADM", "input_blocks.", guided_diffusion.adm, guided_diffusion.adm_table),
        guessable=guided_diffusion.ADM_GUESSES,
    ),
    Family(EDM, EDMConfig, CheckpointFormat("U-Net of EDM", "map_layer0.", edm.edm, edm.edm_table)),
    Family(
        BottleneckResNet,
        BottleneckConfig,
        CheckpointFormat("ResNet-50", "layer1.0.conv3.", classifiers.bottleneck, classifiers.bottleneck_table),
        guessable=classifiers.RESNET_GUESSES,
    ),
    Family(
        Swin,
        SwinConfig,
        CheckpointFormat("transformers SwinV2", "swinv2.", classifiers.swin, classifiers.swin_table),
        guessable=classifiers.SWIN_GUESSES,
    ),
    Family(
        ResNet,
        ResNetConfig,
        CheckpointFormat("CIFAR ResNet", "layer1.", classifiers.resnet, classifiers.resnet_table),
        guessable=classifiers.RESNET_GUESSES,
    ),
    Family(
        WideResNet,
        WideResNetConfig,
        CheckpointFormat("WideResNet", "block1.", classifiers.wideresnet, classifiers.wideresnet_table),
        guessable=classifiers.RESNET_GUESSES,
    ),
    Family(ConvNet, ConvNetConfig),
    Family(Restorer, RestorerConfig),
    Family(Energy, EnergyConfig),
)
FAMILIES: dict[str, Family] = {family.network.architecture: family for family in _ROWS}
"""The families, by the architecture name that a model folder stores."""


def checkpoint_formats() -> list[CheckpointFormat]:
    """The checkpoint formats of all families, in the order in which to try them."""
    return [each for family in FAMILIES.values() for each in family.formats]
