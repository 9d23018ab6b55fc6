"""The strided gradient of a chain: the forward pass is the real chain, and the backward pass takes a few long steps.

For a plain chain, the backward pass of a long step is u ← (u + v (∂ψ/∂x)ᵀ u) / √(1 - v), with ψ at the real state where
that step begins. A guide and the noising between rounds are differentiated as part of the long step.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.chain import denoise, reverse_noise
from jaxpure.diffusion.sampler import Anchor, Position, Rule, Sampler
from jaxpure.diffusion.step import Solver, Step, stack
from jaxpure.protocols import Images, Score


class WayBack(NamedTuple):
    """Stacked long steps, in the chain's order, and the index of the real step at which each begins."""

    steps: Step
    starts: Int[np.ndarray, " long_steps"]


def _joined(solver: Solver, steps: list[Step], depth: int) -> Step:
    """Join several steps into one without noise, with their average damping. A single step stays as it is."""
    first, last = steps[0], steps[-1]
    if len(steps) == 1:
        return first
    damping = np.average([step.damping for step in steps], weights=[step.level - step.after for step in steps])
    return solver.long_step(first.level, last.after, depth)._replace(
        t=first.t,
        s=first.s,
        noise=0.0,
        damping=damping,
        renoise_alpha=first.renoise_alpha,
        renoise_sigma=first.renoise_sigma,
    )


def way_back(sampler: Sampler, horizon: int, long_steps: int) -> WayBack:
    """Divide each round into `long_steps` even parts, or into its own steps if it has no more than that."""
    steps = sampler.steps(horizon)
    round_edges = [0, *(index + 1 for index, step in enumerate(steps) if step.after == 0)]
    joined, starts = [], []
    for begin, end in itertools.pairwise(round_edges):
        parts = min(long_steps, end - begin)
        for start, stop in itertools.pairwise(begin + (end - begin) * part // parts for part in range(parts + 1)):
            joined.append(_joined(sampler.solver, steps[start:stop], steps[begin].level))
            starts.append(start)
    return WayBack(stack(joined), np.array(starts))


@jax.custom_vjp
def denoise_strided(score: Score, sampler: Sampler, steps: Step, back: WayBack, x: Images, anchor: Anchor) -> Images:
    """The last state of `denoise`, differentiable in x and the anchor's image by the long steps of `back`.

    The gradient stores only states, and evaluates the network again for each long step.
    """
    return _forward(score, sampler, steps, back, x, anchor)[0]


def _forward(score: Score, sampler: Sampler, steps: Step, back: WayBack, x: Images, anchor: Anchor) -> tuple:
    final, states = denoise(score, sampler, steps, x, reverse_noise(anchor.keys, x), anchor)
    return final, (score, sampler, back.steps, states[back.starts], anchor)


def _backward(kept: tuple, cotangent: Images) -> tuple:
    score, sampler, long_steps, states, (keys, image) = kept

    def go_back(carry: tuple[Images, Images], place: tuple[Step, Images]) -> tuple[tuple[Images, Images], None]:
        (to_state, to_image), (step, x) = carry, place
        z = reverse_noise(keys, x)(step)
        _, vjp = jax.vjp(lambda x, image: sampler.advance(score, x, step, z, Anchor(keys, image)), x, image)
        to_state, through_guide = vjp(to_state)
        return (to_state, to_image + through_guide), None

    start = (cotangent, jnp.zeros_like(image))
    (to_state, to_image), _ = jax.lax.scan(go_back, start, (long_steps, states), reverse=True)
    return None, None, None, None, to_state, Anchor(None, to_image)  # type: ignore[arg-type]


denoise_strided.defvjp(_forward, _backward)


def _step_at(steps: Step, index: Array) -> Step:
    return jax.tree.map(lambda column: jnp.asarray(column)[index], steps)


@jax.custom_jvp
def _rest_of_long_step(
    chain: tuple[Score, Sampler, Step, Anchor], span: Array, position: Position, stand_in: Position
) -> Position:
    """The position after the real steps in `span`. Its derivative is that of `stand_in`."""
    score, sampler, steps, anchor = chain

    def advance(index: Array, position: Position) -> Position:
        step = _step_at(steps, index)
        return sampler.advance_from(score, position, step, reverse_noise(anchor.keys, position.x)(step), anchor)

    return jax.lax.fori_loop(span[0], span[1], advance, position)


_rest_of_long_step.defjvp(lambda primals, tangents: (_rest_of_long_step(*primals), tangents[-1]))


def denoise_strided_keeping(
    score: Score, sampler: Sampler, steps: Step, back: WayBack, x: Images, anchor: Anchor
) -> Images:
    """Equal to `denoise_strided`, but its gradient can keep activations, and its guide can have a carry.

    A long step and the first real step in it evaluate the network at the same state and time, and here they share
    that evaluation. A guide shares it if it calls its rule on the very state that it is given.
    """

    def body(position: Position, entry: tuple[Step, Array]) -> tuple[Position, None]:
        long_step, span = entry
        x, z = sampler.renoised(position.x, long_step, anchor), reverse_noise(anchor.keys, position.x)(long_step)
        shared = sampler.evaluate(score, x, long_step)

        def take(step: Step) -> Position:
            rule = Rule(score, lambda y: sampler.rule(score, y, step, z, shared if y is x else None))
            return sampler.guided(rule, position._replace(x=x), step, anchor)

        after_first, chain = take(_step_at(steps, span[0] - 1)), (score, sampler, steps, anchor)
        return _rest_of_long_step(chain, span, after_first, take(long_step)), None

    spans = np.stack([back.starts + 1, [*back.starts[1:], len(steps.t)]], axis=1)
    return scan_steps(body, sampler.first_position(x, anchor), (back.steps, spans))[0].x
