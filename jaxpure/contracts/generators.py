"""One interface to the stateful random generators of NumPy, Python and PyTorch. This file does not import torch."""

import contextlib
import gc
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_GENERATOR_NAMES = {
    np.random.Generator: "a numpy.random.Generator",
    np.random.RandomState: "a numpy.random.RandomState",
    random.Random: "a random.Random",
}


class Generator(NamedTuple):
    """A stateful random generator. `name` identifies it in messages."""

    name: str
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def _of_torch(name: str) -> Any:
    """A class of PyTorch for `isinstance`, which matches nothing unless PyTorch has been imported."""
    return getattr(sys.modules.get("torch"), name, ())


def _of_numpy(name: str, bits: np.random.BitGenerator) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(name, lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state)


def as_generator(name: str, thing: Any) -> Generator | None:
    """Wrap a generator, or the module `numpy.random` or `random`, as a `Generator`. Return None for anything else."""
    if isinstance(thing, _of_torch("Generator")):
        return Generator(name, thing.manual_seed, thing.get_state, thing.set_state)
    if isinstance(thing, np.random.Generator):
        return _of_numpy(name, thing.bit_generator)
    if thing is np.random or isinstance(thing, np.random.RandomState):
        return Generator(name, lambda seed: thing.seed(divmod(seed, 2**32)), thing.get_state, thing.set_state)
    if thing is random or type(thing) is random.Random:
        return Generator(name, thing.seed, thing.getstate, thing.setstate)
    return None


def global_generators() -> list[tuple[str, Any]]:
    """The name and the object of each generator that the whole process shares. PyTorch's are named "torch"."""
    found = []
    if torch := sys.modules.get("torch"):
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        found = [("torch", each) for each in (torch.default_generator, *on_gpus)]
    return [*found, ("numpy.random", np.random), ("Python's random", random)]


def same_state(before: Any, after: Any) -> bool:
    """Whether two results of a generator's `get_state` are equal."""
    if isinstance(before, dict):
        return same_state(list(before.values()), list(after.values()))
    if isinstance(before, list | tuple) and not isinstance(before[0], int):
        return all(map(same_state, before, after))
    return np.array_equal(before, after) if isinstance(before, (np.ndarray, _of_torch("Tensor"))) else before == after


def live_generators() -> list[Generator]:
    """The global generators, followed by all other generators that the garbage collector can find."""
    names = {id(kind): name for kind, name in _GENERATOR_NAMES.items()}  # Not every class can be hashed.
    held = [(names[id(type(each))], each) for each in gc.get_objects() if id(type(each)) in names]
    return [found for name, thing in global_generators() + held if (found := as_generator(name, thing))]


@contextlib.contextmanager
def states_restored(generators: Sequence[Generator]) -> Iterator[None]:
    """Restore the generators' states when the block ends."""
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
