"""The weights of LPIPS: VGG-16 from the Hugging Face hub, and the channel weights from the `lpips` package."""

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checkpoints.hub import registered_weights
from jaxpure.checkpoints.reading import read_state_dicts
from jaxpure.errors import InputError
from jaxpure.models.lpips import LPIPS
from jaxpure.models.tuning import tuned

VGG16 = "timm/vgg16.tv_in1k"
_CONVOLUTIONS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
"""The indices of the convolutions among VGG-16's `features`."""


def _channel_weights() -> list[np.ndarray]:
    """Read the package's file without importing the package, which would need PyTorch and torchvision."""
    if not (package := importlib.util.find_spec("lpips")) or not package.origin:
        raise InputError(
            "LPIPS needs the linear weights in the lpips package, which is not installed. Install jaxpure's 'lpips' "
            "extra, or install only that package with: pip install --no-deps lpips"
        )
    tensors = read_state_dicts(Path(package.origin).parent / "weights/v0.1/vgg.pth")[""]
    return [tensors[name].ravel() for name in sorted(tensors)]


@functools.cache
def load_lpips() -> LPIPS:
    """The network with the weights of `lpips.LPIPS(net="vgg")`. The first call downloads VGG-16."""
    from safetensors import safe_open

    network, channel_weights = LPIPS(), _channel_weights()
    advice = (
        "Download it on a machine with internet access. Then copy that machine's Hugging Face cache to the same "
        "place on this machine, or set HF_HOME to a copy of it."
    )
    # A user's attack may make the first call while it is being traced.
    with (
        jax.ensure_compile_time_eval(),
        safe_open(registered_weights(VGG16, "model.safetensors", advice), "numpy") as vgg,
    ):
        for conv, place in zip(network.convs, _CONVOLUTIONS, strict=True):
            assert conv.bias is not None
            conv.kernel.set_value(jnp.asarray(vgg.get_tensor(f"features.{place}.weight").transpose(2, 3, 1, 0)))
            conv.bias.set_value(jnp.asarray(vgg.get_tensor(f"features.{place}.bias")))
        for scale, weights in zip(network.scales, channel_weights, strict=True):
            scale.set_value(jnp.asarray(np.sqrt(weights)))
        return tuned(network)
