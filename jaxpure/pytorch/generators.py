"""The random generators that a module may draw from: PyTorch's, NumPy's, Python's, and those that it holds."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from jaxpure.contracts.generators import Generator, as_generator, global_generators, same_state, states_restored

_in_use = threading.RLock()
"""A lock on the generators, which the whole process shares. Each device runs callbacks on its own thread."""


def generators_of(module: nn.Module) -> list[Generator]:
    """The global generators and the module's own. PyTorch's generators are named "torch"."""
    candidates = global_generators()
    candidates += [(f"its attribute {name}", value) for part in module.modules() for name, value in vars(part).items()]
    distinct = {id(thing): (name, thing) for name, thing in reversed(candidates)}
    return [found for name, thing in reversed(distinct.values()) if (found := as_generator(name, thing))]


def seed_all(generators: list[Generator], seed: int) -> None:
    """Give each generator a seed of its own. This is for use within `seeded`."""
    seeds = np.random.SeedSequence(seed).generate_state(len(generators), np.uint64)
    for generator, own in zip(generators, seeds, strict=True):
        generator.seed(int(own))


@contextlib.contextmanager
def seeded(generators: list[Generator], seed: int) -> Iterator[Callable[[], set[str]]]:
    """Seed the generators within the context. It yields a function that names the generators used since seeding."""
    with _in_use if generators else contextlib.nullcontext(), states_restored(generators):
        seed_all(generators, seed)
        fresh = [(generator, generator.get_state()) for generator in generators]
        yield lambda: {each.name for each, state in fresh if not same_state(state, each.get_state())}
