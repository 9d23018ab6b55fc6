"""Remake the demo's images: DDIM samples of ddpm-cifar10, model-labelled by a classifier of your choice.

The samples that the classifier is surest of are kept, with classes taking turns.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxpure
from jaxpure.data.pictures import to_bytes

SAMPLED, KEPT, BATCH, STRIDE = 48, 36, 8, 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier")
    parser.add_argument("out")
    arguments = parser.parse_args()

    # At horizon 1000 the forward noise leaves nothing of the grey input.
    sample = jaxpure.diffusion_purifier(jaxpure.load_score(), 1000, sampler="ddim", stride=STRIDE)
    grey = jnp.full((BATCH, 32, 32, 3), 0.5)
    batches = [sample(jaxpure.image_keys(0, ids), grey) for ids in np.arange(SAMPLED).reshape(-1, BATCH)]
    images = to_bytes(np.concatenate(batches))

    scores = np.asarray(jax.nn.log_softmax(jaxpure.load_classifier(arguments.classifier)(jnp.asarray(images / 255))))
    labels, surest = scores.argmax(1), np.argsort(-scores.max(1), kind="stable")[:KEPT]
    turns = [np.sum(labels[surest[:place]] == labels[index]) for place, index in enumerate(surest)]
    order = surest[np.argsort(turns, kind="stable")]
    np.savez_compressed(arguments.out, images=images[order], labels=labels[order])


if __name__ == "__main__":
    main()
