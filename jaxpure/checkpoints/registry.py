"""The built-in models, which can be loaded by name."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.hub import registered_weights
from jaxpure.storage.download import fetch

ASSETS = Path(__file__).parent.parent / "assets"


@dataclasses.dataclass(frozen=True)
class HubModel:
    """A repository on the Hugging Face hub."""

    summary: str
    repository: str
    weights: str = "diffusion_pytorch_model.safetensors"

    def locate(self) -> tuple[Path, dict[str, str]]:
        """The weights, downloaded if need be, and the revision that they came from."""
        path = registered_weights(self.repository, self.weights)
        return path, {"repository": self.repository, "revision": path.parent.name}


@dataclasses.dataclass(frozen=True)
class PublishedFile:
    """A checkpoint at a fixed address."""

    summary: str
    url: str
    sha256_prefix: str

    def locate(self) -> tuple[Path, dict[str, str]]:
        """The checkpoint, downloaded if need be."""
        return fetch(self.url, self.sha256_prefix), {"url": self.url}


@dataclasses.dataclass(frozen=True)
class Bundled:
    """A model folder inside the package."""

    summary: str
    folder: str

    def locate(self) -> tuple[Path, dict[str, str]]:
        """The model folder, which has no download origin."""
        return ASSETS / self.folder, {}


MODELS: dict[str, HubModel | PublishedFile | Bundled] = {
    "ddpm-cifar10": HubModel("Score model: the CIFAR-10 U-Net of Ho et al. 2020", "google/ddpm-cifar10-32"),
    "cifar10-resnet56": PublishedFile(
        "Classifier: chenyaofo's CIFAR-10 ResNet-56, with a published accuracy of 94.37%",
        "https://github.com/chenyaofo/pytorch-cifar-models/releases/download/resnet/cifar10_resnet56-187c023a.pt",
        "187c023a",
    ),
    "imagenet-resnet50": HubModel(
        "Classifier: timm's ImageNet ResNet-50, trained with the A1 recipe",
        "timm/resnet50.a1_in1k",
        "model.safetensors",
    ),
    "demo-score": Bundled("Score model: a very small CIFAR-10 denoiser, meant only for the demo", "demo_score"),
    "demo-classifier": Bundled("Classifier: a small CIFAR-10 network, meant only for the demo", "demo_classifier"),
}
CLASSES = {"cifar10-resnet56": "cifar10", "imagenet-resnet50": "imagenet", "demo-classifier": "cifar10"}
"""The data set that each registered classifier was trained on."""


def is_registered(origin: Mapping[str, Any]) -> bool:
    """Whether a model was downloaded from the address of a built-in model, so that its family's defaults are right."""
    repositories = [entry.repository for entry in MODELS.values() if isinstance(entry, HubModel)]
    addresses = [entry.url for entry in MODELS.values() if isinstance(entry, PublishedFile)]
    return origin.get("repository") in repositories or origin.get("url") in addresses
