"""An example of a model family: a linear classifier whose PyTorch layer is called `probe`."""

import dataclasses
import math

from flax import nnx

from jaxpure.checkpoints.keys import KeyTable
from jaxpure.checkpoints.model import Model
from jaxpure.models.layers import Dense


@dataclasses.dataclass(frozen=True)
class LinearConfig:
    image_size: int
    classes: int


class LinearClassifier(nnx.Module):
    architecture = "linear"

    def __init__(self, config, rngs=None):
        self.config = config
        self.fc = Dense(3 * config.image_size**2, config.classes, rngs)

    def __call__(self, x):
        return self.fc(x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def empty_model(tensors, hints):
    classes, inputs = tensors["probe.weight"].shape
    return Model(LinearClassifier(LinearConfig(math.isqrt(inputs // 3), classes)), mean=(0, 0, 0), std=(1, 1, 1))


def key_table(config):
    return KeyTable(outer={"fc": "probe"})
