import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxpure.diffusion.noise import Stream
from jaxpure.diffusion.packing import SPARE, pack
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.tree import Move, Tree


@st.composite
def trees(draw):
    tree, chains = Tree(), []
    for horizon in draw(st.lists(st.integers(1, 60), min_size=1, max_size=3)):
        steps = Sampler().steps(horizon)
        chains.append((steps, tree.chain(tree.root(draw(st.sampled_from("ab")), horizon), steps, Stream.REVERSE)))
    for perturbation in range(draw(st.integers(0, 10))):
        steps, states = draw(st.sampled_from(chains))
        index = draw(st.integers(0, len(steps) - 1))
        chains.append(
            (
                steps[index:],
                tree.chain(states[index], steps[index:], Stream.INDEPENDENT, perturbation=float(perturbation)),
            )
        )
    states = st.integers(0, len(tree.nodes) - 1)
    for first, second in draw(st.lists(st.tuples(states, states), max_size=30)):
        tree.gap(first, second)
    for state in draw(st.lists(states, max_size=5)):
        tree.keep(state)
    return tree


@given(trees(), st.integers(1, 40))
def test_a_packed_table_computes_its_tree(tree, most_lanes):
    """Slots hold the whole history of their state, so a slot that is reused too soon is found."""
    expected = []
    for node in tree.nodes:
        moved = isinstance(node, Move)
        expected.append(
            hash((expected[node.parent], node.step.t, node.stream, node.perturbation or 0.0) if moved else node)
        )
    packing = pack(tree, most_lanes)
    table, slots, probed = packing.table, [None] * packing.slots, []
    for root, slot in packing.roots.items():
        slots[slot] = hash(root)
    for tick, targets in enumerate(table.target):
        cells = zip(table.source[tick], table.step.t[tick], table.stream[tick], table.perturbation[tick], strict=True)
        for target, value in zip(targets, [hash((slots[source], *rest)) for source, *rest in cells], strict=True):
            slots[target] = value
        probed += [(slots[first], slots[second]) for first, second in table.probes[tick]]

    assert [probed[place] for place in packing.gaps] == [(expected[a], expected[b]) for a, b in tree.gaps]
    assert {state: slots[slot] for state, slot in packing.kept.items()} == {
        state: expected[state] for state in tree.kept
    }
    assert np.sum(table.target != SPARE) == tree.steps
    assert packing.evaluations <= 1.25 * tree.steps
    assert packing.lanes <= most_lanes
    assert len(table.source) % packing.segment == 0
