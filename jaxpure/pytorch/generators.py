"""The random generators that a module may draw from: PyTorch's, NumPy's, Python's, and those that it holds."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_in_use = threading.RLock()
"""The generators are the whole process's, and each device calls back on a thread of its own."""


class Generator(NamedTuple):
    """`name` is for messages."""

    name: str
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def _of_numpy(name: str, bits: np.random.BitGenerator) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(name, lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state)


def _generator(name: str, thing: Any) -> Generator | None:
    if isinstance(thing, torch.Generator):
        return Generator(name, thing.manual_seed, thing.get_state, thing.set_state)
    if isinstance(thing, np.random.Generator):
        return _of_numpy(name, thing.bit_generator)
    if thing is np.random or isinstance(thing, np.random.RandomState):
        return Generator(name, lambda seed: thing.seed(divmod(seed, 2**32)), thing.get_state, thing.set_state)
    if thing is random or type(thing) is random.Random:
        return Generator(name, thing.seed, thing.getstate, thing.setstate)
    return None


def generators_of(module: nn.Module) -> list[Generator]:
    """PyTorch's own are named "torch"."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    candidates = [("torch", each) for each in (torch.default_generator, *on_gpus)]
    candidates += [("numpy.random", np.random), ("Python's random", random)]
    candidates += [(f"its attribute {name}", value) for part in module.modules() for name, value in vars(part).items()]
    distinct = {id(thing): (name, thing) for name, thing in reversed(candidates)}
    return [found for name, thing in reversed(distinct.values()) if (found := _generator(name, thing))]


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, dict):
        return _same(list(before.values()), list(after.values()))
    if isinstance(before, list | tuple) and not isinstance(before[0], int):
        return all(map(_same, before, after))
    return np.array_equal(before, after) if isinstance(before, np.ndarray | torch.Tensor) else before == after


def seed_all(generators: list[Generator], seed: int) -> None:
    """Each gets a seed of its own. This is for use within `seeded`."""
    seeds = np.random.SeedSequence(seed).generate_state(len(generators), np.uint64)
    for generator, own in zip(generators, seeds, strict=True):
        generator.seed(int(own))


@contextlib.contextmanager
def seeded(generators: list[Generator], seed: int) -> Iterator[Callable[[], set[str]]]:
    """Seed them all, and put the user's states back afterwards. Gives a function that names those drawn from so far."""
    with _in_use if generators else contextlib.nullcontext():
        users = [generator.get_state() for generator in generators]
        try:
            seed_all(generators, seed)
            fresh = [(generator, generator.get_state()) for generator in generators]
            yield lambda: {each.name for each, state in fresh if not _same(state, each.get_state())}
        finally:
            for generator, state in zip(generators, users, strict=True):
                generator.set_state(state)
