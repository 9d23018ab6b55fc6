"""Spatial warps of bounded displacement (Xiao et al. 2018).

A flow has a horizontal and a vertical displacement for each pixel, in coordinates in which the image spans [-1, 1].
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Bool, Float

from jaxpure.protocols import Images
from jaxpure.threats.base import Distances, ThreatModel, exceeds_budget

Flows = Float[Array, "batch h w 2"]


def _centres(height: int, width: int) -> Float[np.ndarray, "h w 2"]:
    """The horizontal and the vertical coordinate of each pixel's centre."""
    across, down = ((2 * np.arange(side, dtype=np.float32) + 1) / side - 1 for side in (width, height))
    return np.stack(np.meshgrid(across, down), -1)


@jax.vmap
def _interpolated(image: Array, flow: Array) -> Array:
    """The warp, whose gradient at a kink is the slope to the right and downward."""
    (height, width), (rows, columns) = image.shape[:2], np.indices(image.shape[:2])
    places = [rows + flow[..., 1] * height / 2, columns + flow[..., 0] * width / 2]
    return jax.vmap(lambda channel: map_coordinates(channel, places, order=1), -1, -1)(image)


def warp(images: Images, flow: Flows) -> Images:
    """Warp images by a flow field, as the `flow` threat model does (Xiao et al. 2018).

    Each output pixel is sampled bilinearly at its centre plus its flow, with zeros outside the image. This equals
    PyTorch's `grid_sample` with `align_corners=False`, on the identity grid plus the flow. The interpolation has a kink
    at each pixel's centre, where every attack starts. The gradient there is the mean of the slopes on the two sides.

    Args:
        images: Float images of shape `(batch, h, w, c)`.
        flow: The displacements, of shape `(batch, h, w, 2)`, in coordinates in which the image spans [-1, 1].
            `flow[..., 0]` points to the right and `flow[..., 1]` points down.

    Returns:
        The warped images, with the shape of `images`.

    Examples:
        In an image that is 4 pixels wide, a flow of 0.25 samples half a pixel to the right.

        >>> import jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> ramp = jnp.float32([0, 0.25, 0.5, 0.75]).reshape(1, 1, 4, 1)
        >>> blocks.warp(ramp, jnp.zeros((1, 1, 4, 2)).at[..., 0].set(0.25)).ravel().tolist()
        [0.125, 0.375, 0.625, 0.375]
    """
    turned = _interpolated(images[:, ::-1, ::-1], -flow[:, ::-1, ::-1])
    return (_interpolated(images, flow) + turned[:, ::-1, ::-1]) / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundedFlow(ThreatModel):
    """A point is a flow. Neither of its components exceeds the budget, and no pixel is sampled beyond [-1, 1]."""

    stored_as = "flow"

    def origin(self, clean: Any) -> Any:
        return clean.__array_namespace__().zeros((*clean.shape[:3], 2), clean.dtype)

    def image(self, clean: Images, z: Flows) -> Images:
        warped = warp(clean, z)
        # The interpolation's rounding can leave [0, 1]. A plain clip would halve the gradient at a saturated pixel.
        return warped + jax.lax.stop_gradient(warped.clip(0, 1) - warped)

    def distance(self, clean: Images, z: Flows) -> Distances:
        return jnp.abs(z).max((1, 2, 3))

    def project(self, clean: Images, z: Flows) -> Flows:
        centres = _centres(*clean.shape[1:3])
        return jnp.clip(jnp.clip(z, -1 - centres, 1 - centres), -self.budget, self.budget)

    def direction(self, z: Flows, gradient: Flows) -> Flows:
        return jnp.sign(gradient)

    def is_in_range(self, clean: Images, z: Flows) -> Bool[Array, " batch"]:
        farthest = jnp.abs(_centres(*clean.shape[1:3]) + z).max((1, 2, 3))
        return ~exceeds_budget(farthest, 1) & jnp.isfinite(z).all((1, 2, 3))
