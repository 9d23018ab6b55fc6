"""Stand-in models with closed forms, and access to reference files."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("JAXPURE_SHARED", ROOT.parent / "shared"))
SIZE = 8
N = SIZE * SIZE * 3
VARIANCE = 0.05
SLICES = 16


def slice_of(tests, commit):
    """Every 16th of the tests, from a place that the commit's hash picks. Variants fall in different slices."""
    return tests[int(commit, 16) % SLICES :: SLICES]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    if not (SHARED / name).exists():
        unavailable(f"needs {name} in the folder of reference data (set JAXPURE_SHARED)")
    return SHARED / name


def golden(name):
    local = ROOT / "tests" / "golden" / name
    return local if local.exists() else shared(f"golden/{name}")


def tiny_score_file():
    return golden("tiny_ddpmpp_bare_legacy.pth")


def nhwc(array):
    return np.moveaxis(array, -3, -1)


def error(ours, theirs):
    return np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max()


def recipe_tensors(manifest):
    """The generated weights that the full-size goldens were computed with."""
    tensors = {}
    for index, entry in enumerate(json.loads(golden(manifest).read_text())["tensors"]):
        key, shape = entry["key"], entry["shape"]
        if key == "sigmas" or key.endswith("num_batches_tracked"):
            tensors[key] = np.zeros(shape, np.float32)
            continue
        u = np.random.RandomState(index).uniform(-1, 1, shape)
        if key.endswith("running_var"):
            value = 1 + 0.5 * u
        elif len(shape) == 1:
            value = 1 + 0.2 * u if key.endswith("weight") else 0.1 * u
        else:
            value = u * np.sqrt(3 / (shape[0] if key.endswith(".W") else np.prod(shape[1:])))
        tensors[key] = value.astype(np.float32)
        assert tensors[key].sum(dtype=np.float64) == pytest.approx(entry["sum"], rel=1e-6, abs=1e-6)
    return tensors


def gaussian_score(variance):
    """The exact score of N(0, diag(variance))."""

    def score(x, s):
        signal = jnp.exp(-0.1 * s - 9.95 * s**2)
        return -x / (signal * variance + 1 - signal)

    return score


score = gaussian_score(VARIANCE)


def beta_ds(t, stride=1):
    return (0.1 + 19.9 * t / 1000) * stride / 1000


def step_gain(t, variance=VARIANCE, stride=1):
    """The factor by which one Euler step multiplies a difference."""
    signal = np.exp(-0.1 * t / 1000 - 9.95 * (t / 1000) ** 2)
    return 1 + beta_ds(t, stride) * (0.5 - 1 / (signal * variance + 1 - signal))


def chain_gain(t, variance=VARIANCE):
    return np.prod([step_gain(u, variance) for u in range(1, t + 1)], axis=0)


def independent_square(levels, start=0.0):
    """E d² after the steps out of `levels`, under independent noise."""
    for t in levels:
        start = step_gain(t) ** 2 * start + 2 * N * beta_ds(t)
    return start


def logits(x):
    """The brightest colour channel."""
    return 20 * x.mean((1, 2))


def exploding(x, s):
    return jnp.where(s < 0.0075, jnp.nan, -x)


def images(count, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.8, (count, SIZE, SIZE, 3)).astype(np.float32)


def noisy(keys, x):
    """A user's own random purifier."""
    return (x + 0.2 * jax.vmap(lambda key: jax.random.normal(key, x.shape[1:], jnp.float32))(keys)).clip(0, 1)


def curved_score(x, s):
    """Couples pixels and depends on the time, so that a wrong state, time or noise shows in a gradient."""
    return -3 * jnp.tanh(4 * x + jnp.roll(x, 1, 1) + jnp.sin(300 * s))


def curved_logits(x):
    """Five classes, from a fixed network with one hidden layer."""
    first, second = (np.random.default_rng(1).normal(size=shape).astype(np.float32) for shape in ((N, 16), (16, 5)))
    return jnp.tanh((x - 0.5).reshape(len(x), -1) @ first / 2) @ second


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", value)]


class Steps(list):
    """Stands in for a training's meter, and holds the steps that it was shown."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def begin(self, total, unit):
        return self

    def reach(self, step, note):
        if step == self.stop_at:
            raise KeyboardInterrupt
        self.append(step)


class CountedScore:
    """The score -tanh(4 x), which counts the images of the forward and backward passes that really run."""

    def __init__(self):
        self._images = [[], []]

        def on_host(which, function, *arrays):
            def run(*arrays):
                self._images[which].append(len(arrays[0]))
                return function(*map(np.asarray, arrays))

            return jax.pure_callback(run, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), *arrays)

        self._score = jax.custom_vjp(lambda x: on_host(0, lambda x: -np.tanh(4 * x), x))
        self._score.defvjp(
            lambda x: (self._score(x),) * 2, lambda y, u: (on_host(1, lambda y, u: -4 * (1 - y * y) * u, y, u),)
        )

    def __call__(self, x, s):
        return self._score(x)

    def take(self):
        """The two counts since they were last taken."""
        counts, self._images = tuple(map(sum, self._images)), [[], []]
        return counts
