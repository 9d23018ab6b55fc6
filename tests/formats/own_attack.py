"""The attack of the folder `own-attack-2`, which stores a hash of its text. Do not edit or reformat it."""

import jax
import jax.numpy as jnp

SHARE = 0.9


def one_step(logits, keys, x, labels, *, norm, budget):
    gradient = jax.grad(lambda x: logits(keys, x)[jnp.arange(len(x)), labels].sum())(x)
    return (x - SHARE * budget * jnp.sign(gradient)).clip(0, 1)
