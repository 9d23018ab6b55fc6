"""Purifiers as users write them."""

import jax
import jax.numpy as jnp
import optax

import jaxpure
from jaxpure import blocks


def with_options(strength=0.5, steps=1, name="a", flag=False, free=None):
    with_options.seen = (strength, steps, name, flag, free)
    return lambda keys, x: strength * x


def needs_an_option(strength):
    return lambda keys, x: x


def makes_nothing(score):
    return 3


def dda(score, strength=0.1, horizon=100, sampler="ddpm", stride=1):
    """As the package's own, at a factor of 1."""

    def guide(x, step):
        def distance(x):
            moved, estimate = step.take(x)
            return jnp.sqrt(jnp.square(step.image - estimate).sum((1, 2, 3)) + 1e-12).sum(), moved

        gradient, moved = jax.grad(distance, has_aux=True)(x)
        return moved - strength * (step.level - step.after) * gradient

    return blocks.chain(score, horizon, guide, sampler=sampler, stride=stride)


def asks_twice_more(score, horizon=6):
    def guide(x, step):
        return step.take(x)[0] + 1e-3 * score(jnp.concatenate([x, -x]), step.s)[: len(x)]

    return blocks.chain(score, horizon, guide)


def by_hand(score):
    def purify(keys, x):
        x = blocks.noised(2 * x - 1, 30, blocks.noise(keys, x))
        for level in (30, 20, 10):
            x, _ = blocks.reverse_step(score, x, level, level - 10, blocks.noise(keys, x, level))
        return ((x + 1) / 2).clip(0, 1)

    return purify


def on_another_score(score, horizon=10):
    return jaxpure.diffusion_purifier(lambda x, s: 2 * score(x, s), horizon)


def by_horizon(score, horizon=10):
    return blocks.chain(score, horizon, lambda x, step: step.take(x)[0] * (1 - 1 / horizon))


def lm(score, sigma=0.5, steps=5, rate=0.1):
    """Likelihood maximisation at one noise level, as the manual has it."""
    adam = optax.adam(rate, eps_root=1e-32)

    def update(v, step, moments):
        def error(v):
            noised = v + sigma * blocks.noise(step.keys, v, step.t)
            return jnp.square(step.denoise(noised, sigma) - v).mean((1, 2, 3)).sum()

        change, moments = adam.update(jax.grad(error)(v), moments)
        return v + change, moments

    return blocks.iterate(score, steps, update, carry=adam.init)


def with_momentum(score, horizon=10):
    def guide(x, step, velocity):
        velocity = 0.5 * velocity + step.take(x)[0] - x
        return x + velocity, velocity

    return blocks.chain(score, horizon, guide, carry=jnp.zeros_like)
