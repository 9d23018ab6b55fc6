import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.diffusion.lanes import run_segment, run_tree, segment_at
from jaxpure.diffusion.packing import pack
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.tree import Tree
from jaxpure.study import experiments
from tests import support

POSITIONS = [tenth / 10 for tenth in range(1, 10)]


def summed(x):
    """Logits whose margin is the sum of the pixels, for labels that count through three classes."""
    return np.eye(3, dtype=np.float32)[np.arange(len(x)) % 3] * np.asarray(x.sum((1, 2, 3)))[:, None]


def measure(experiment, *arguments, score=support.score, images=None, lanes=4, logits=summed, **options):
    images = support.images(64) if images is None else images
    tree, ids = Tree(), np.arange(len(images))
    read = experiment(tree, Sampler(), *arguments, **options)
    sources = {"clean": images, "attacked": images + np.float32(0.01)}
    outcome = run_tree(score, Sampler(), pack(tree, lanes), jaxpure.image_keys(0, ids), sources)
    return next(iter(read(outcome, experiments.Batch(ids, sources, ids % 3, logits)).values()))


def test_shared_injection_has_the_closed_form():
    table = measure(experiments.injection, "shared", [50, 100], [0.01, 0.1], POSITIONS)
    np.testing.assert_array_equal(table.t, np.round(table.horizon * (1 - table.q)))
    np.testing.assert_allclose(table.ratio, table.t.map({t: support.chain_gain(t) for t in set(table.t)}), rtol=2e-4)


@pytest.mark.slow
def test_independent_injection_has_the_closed_form():
    table = measure(experiments.injection, "independent", [100], [1e-3], POSITIONS)
    for t, gaps in table.groupby("t").gap:
        expected = support.independent_square(range(t, 0, -1), 1e-6)
        assert np.square(gaps).mean() == pytest.approx(expected, rel=4 * (2 / support.N / 64) ** 0.5)


@pytest.mark.parametrize("coupling", ["shared", "independent"])
def test_trajectory_has_the_closed_form(coupling):
    first = 0.02 * (0.896282 * support.N) ** 0.5
    for t, distances in measure(experiments.trajectory, coupling, [100]).groupby("t").distance:
        if coupling == "shared":
            np.testing.assert_allclose(distances, first * support.chain_gain(100) / support.chain_gain(t), rtol=1e-4)
        else:
            expected = support.independent_square(range(100, t, -1), first**2)
            assert np.square(distances).mean() == pytest.approx(expected, rel=4 * (2 / support.N / 64) ** 0.5)


def test_a_grid_spends_at_most_a_quarter_more_than_its_tree():
    calls = []

    def counting(x, s):
        jax.debug.callback(lambda x: calls.append(len(x)), x)
        return -x

    measure(
        experiments.injection,
        "shared",
        [100],
        [1e-4, 1e-3],
        POSITIONS,
        score=counting,
        images=support.images(2),
        lanes=64,
    )
    jax.effects_barrier()
    needed = 2 * (1 + 4.5 * 2) * 100
    assert needed < sum(calls) <= 1.25 * needed


def lowered_grid(horizons, epsilons):
    tree = Tree()
    experiments.injection(tree, Sampler(), "shared", horizons, epsilons, POSITIONS)
    packing, score = pack(tree, 4), jax.tree_util.Partial(lambda x, s: jax.lax.cbrt(x))
    slots = jnp.zeros((packing.slots, 2, 8, 8, 3))
    return run_segment.lower(score, Sampler(), jaxpure.image_keys(0, [0, 1]), slots, segment_at(packing, 0)).as_text()


def test_the_network_appears_once_and_the_program_does_not_grow_with_the_grid():
    small, large = lowered_grid([100], [1e-3]), lowered_grid([100, 200, 300, 400], [1e-4, 3e-4, 1e-3])
    assert large.count("stablehlo.cbrt") == 1
    assert len(large.splitlines()) == len(small.splitlines())
    assert "tf.aliasing_output" in large or "jax.buffer_donor" in large


def test_damping_by_one_or_for_no_steps_is_the_plain_purifier():
    images = support.images(4)
    table = measure(experiments.predictions, "shared", [30], [(1.0, 10), (0.5, 0), (0.5, 10)], images=images)
    plain = jaxpure.diffusion_purifier(support.score, 30)(jaxpure.image_keys(0, np.arange(4)), images).sum((1, 2, 3))
    same = {
        key: bool(np.allclose(rows.clean_margin, plain, rtol=1e-6)) for key, rows in table.groupby(["alpha", "steps"])
    }
    assert same == {(1, 0): True, (1, 10): True, (0.5, 0): True, (0.5, 10): False}


def test_one_pass_gives_the_class_and_the_margin_of_inputs_and_outputs():
    clean, rows, passes = support.images(4), np.arange(4), []

    def counted(x):
        passes.append(len(x))
        return np.asarray(support.curved_logits(x))

    table = measure(experiments.predictions, "shared", [30], images=clean, logits=counted)
    assert passes == [4] * 4
    purify, inputs = jaxpure.diffusion_purifier(support.score, 30), {"clean": clean, "attacked": clean + 0.01}
    images = {name: purify(jaxpure.image_keys(0, rows), x) for name, x in inputs.items()}
    for name, x in (images | {f"input_{name}": x for name, x in inputs.items()}).items():
        logits = np.asarray(support.curved_logits(x))
        margins = [row[label] - np.delete(row, label).max() for row, label in zip(logits, rows % 3, strict=True)]
        np.testing.assert_allclose(table[f"{name}_margin"], margins, atol=1e-5)
        np.testing.assert_array_equal(table[name], logits.argmax(1))
