"""A new purifier: each step is pulled toward the input's coarse picture, noised to the same level."""

import jax

from jaxpure import blocks


def coarse(x):
    small = jax.image.resize(x, (len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3]), "linear")
    return jax.image.resize(small, x.shape, "linear")


def make(score, strength=0.02, horizon=100, sampler="posterior", stride=1):
    def guide(x, step):
        moved, _ = step.take(x)
        target = blocks.noised(step.image, step.after, blocks.noise(step.keys, x, step.t))
        share = 1 - (1 - strength) ** (step.level - step.after)
        return moved + share * coarse(target - moved)

    return blocks.chain(score, horizon, guide, sampler=sampler, stride=stride)
