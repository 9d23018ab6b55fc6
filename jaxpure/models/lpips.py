"""LPIPS on VGG-16's features (Zhang et al. 2018)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.models.layers import Conv, Rngs, random_weight
from jaxpure.protocols import Images

VGG16_BLOCKS = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3)
"""The widths of the convolutions between two poolings. The distance uses each block's last features."""
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def _pooled(x: Images) -> Images:
    batch, rows, columns, channels = len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
    return x[:, : 2 * rows, : 2 * columns].reshape(batch, rows, 2, columns, 2, channels).max((2, 4))


class LPIPS(nnx.Module):
    """The squared Euclidean distance between two images' `features`. Images lie in [0, 1], and may be grey."""

    def __init__(self, blocks: tuple[tuple[int, ...], ...] = VGG16_BLOCKS, rngs: Rngs = None) -> None:
        widths = [width for block in blocks for width in block]
        self.depths = tuple(map(len, blocks))
        self.convs = nnx.List([Conv(cin, cout, rngs) for cin, cout in zip([3, *widths], widths, strict=False)])
        self.scales = nnx.List([random_weight((block[-1],), rngs) for block in blocks])
        """The square roots of the learned weights of each block's channels."""

    @property
    def smallest_side(self) -> int:
        """The smallest image side that leaves at least one pixel after all the poolings."""
        return 2 ** (len(self.depths) - 1)

    def features(self, x: Images) -> list[Images]:
        """Each block's output, at unit length over the channels, weighted, and scaled so that a sum is a mean."""
        h, convs = (x - _MEAN) / _DEVIATION, iter(self.convs)
        found: list[Images] = []
        for depth, scale in zip(self.depths, self.scales, strict=True):
            h = _pooled(h) if found else h
            for _ in range(depth):
                h = next(convs).fused(h, relu=True).values
            normalised = h * jax.lax.rsqrt(jnp.square(h).sum(-1, keepdims=True) + 1e-20)
            found.append(normalised * scale.get_value() / (h.shape[1] * h.shape[2]) ** 0.5)
        return found

    def distance_from(self, reference: Images) -> Callable[[Images], Float[Array, " batch"]]:
        """A function that gives each image's distance from its reference, whose features are computed once."""
        fixed = self.features(reference)

        def distance(x: Images) -> Float[Array, " batch"]:
            pairs = zip(self.features(x), fixed, strict=True)
            return jnp.stack([jnp.square(own - other).sum((1, 2, 3)) for own, other in pairs]).sum(0)

        return distance
