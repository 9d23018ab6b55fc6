"""Compare the auto attack with exact PGD, on defences that mask their gradient but are not robust."""

import argparse
import functools

import jax
import jax.numpy as jnp

import jaxpure
from jaxpure.protocols import Images, Keys, Logits


def four_bits(keys: Keys, x: Images) -> Images:
    return jnp.round(15 * x) / 15


def detached_detail(keys: Keys, x: Images) -> Images:
    """The identity, with the gradient of the mean colour alone."""
    colour = x.mean((1, 2), keepdims=True)
    return colour + jax.lax.stop_gradient(x - colour)


def jitter(keys: Keys, x: Images) -> Images:
    """A change of under half a pixel step, whose slope is noise."""
    return (x + 0.0015 * jnp.cos(7e5 * x)).clip(0, 1)


def upside_down_integers(keys: Keys, x: Images) -> Images:
    """Its classifier turns the image back. The cast has no gradient, and the identity is unlike the flip."""
    return (15 * x[:, ::-1] + 0.5).astype(jnp.int32) / 15


def turned_back(logits: Logits, x: Images) -> jax.Array:
    return logits(x[:, ::-1])


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--classifier", required=True)
    arguments.add_argument("--data", default="cifar10")
    arguments.add_argument("--images", type=int, default=32)
    options = arguments.parse_args()
    logits, data = jaxpure.load_classifier(options.classifier), jaxpure.load_data(options.data, options.images)
    defences = {purify.__name__: (purify, logits) for purify in (four_bits, detached_detail, jitter)}
    defences["jpeg"] = (jaxpure.load_purifier("jpeg"), logits)
    defences["upside_down_integers"] = (upside_down_integers, jax.tree_util.Partial(turned_back, logits))
    print("defence;clean;pgd;pgd_failed_checks;auto;auto_broken_by")
    for name, defence in defences.items():
        evaluate = functools.partial(jaxpure.evaluate, *defence, *data)
        pgd, auto = evaluate(attack="pgd", iterations=20).table.iloc[0], evaluate().table.iloc[0]
        print(name, auto.clean, pgd.robust, pgd.failed_checks, auto.robust, auto.broken_by, sep=";", flush=True)


if __name__ == "__main__":
    main()
