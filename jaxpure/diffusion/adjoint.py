"""The adjoint gradient of a chain, which needs constant memory but is not exact.

No state is stored. The backward pass reconstructs each state by evaluating the step's update at the later state and
subtracting it, as a stochastic adjoint solver does (Li et al. 2020).
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.diffusion.chain import denoise, reverse_noise
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Anchor, Sampler
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images, Score


@jax.custom_vjp
def denoise_adjoint(score: Score, sampler: Sampler, steps: Step, undoing: Step, x: Images, anchor: Anchor) -> Images:
    """The last state of `denoise`, differentiable in x and the anchor's image by undoing the steps `undoing`."""
    return denoise(score, sampler, steps, x, reverse_noise(anchor.keys, x), anchor)[0]


def _forward(score: Score, sampler: Sampler, steps: Step, undoing: Step, x: Images, anchor: Anchor) -> tuple:
    final = denoise_adjoint(score, sampler, steps, undoing, x, anchor)
    return final, (score, sampler, undoing, final, anchor)


def _backward(kept: tuple, cotangent: Images) -> tuple:
    score, sampler, undoing, final, (keys, image) = kept
    within_round = dataclasses.replace(sampler, rounds=(1.0,))

    def undo(carry: tuple[Images, Images, Images], step: Step) -> tuple[tuple[Images, Images, Images], None]:
        x, to_state, to_image = carry
        z = reverse_noise(keys, x)(step)
        moved, vjp = jax.vjp(lambda x, image: within_round.advance(score, x, step, z, Anchor(keys, image)), x, image)
        to_state, through_guide = vjp(to_state)
        before_move = 2 * x - moved
        x = (before_move - step.renoise_sigma * normal(keys, Stream.ROUND, step.t, x)) / step.renoise_alpha
        to_state = step.renoise_alpha * to_state
        return (x.astype(final.dtype), to_state.astype(final.dtype), to_image + through_guide), None

    (_, to_state, to_image), _ = jax.lax.scan(undo, (final, cotangent, jnp.zeros_like(image)), undoing, reverse=True)
    return None, None, None, None, to_state, Anchor(None, to_image)  # type: ignore[arg-type]


denoise_adjoint.defvjp(_forward, _backward)
