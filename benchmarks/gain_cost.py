"""The time to compute the gain from every step of a chain, in units of plain purifications per probe."""

import functools

import jax
import numpy as np

import jaxpure
from benchmarks.common import default_setting, parser
from jaxpure.checks.workload import median_seconds


def main() -> None:
    score, images = default_setting(parser(__doc__).parse_args().score)
    keys, horizon = jaxpure.image_keys(0, np.arange(len(images))), 3 if jax.default_backend() == "cpu" else 20
    purify = jaxpure.diffusion_purifier(score, horizon)
    plain = median_seconds(lambda: purify(keys, images).block_until_ready())
    for probes in (1, 2):
        curve = functools.partial(jaxpure.gains, score, keys, images, horizon, probes=probes)
        print(f"{probes} probe(s): {median_seconds(curve) / plain / probes:.2f} purifications per probe")


if __name__ == "__main__":
    main()
