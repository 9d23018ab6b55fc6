"""The checks that a user's own chain must pass to be used in the experiments."""

import dataclasses
import functools
from collections.abc import Iterable

from jaxpure.errors import InputError
from jaxpure.inputs.factories import Factory
from jaxpure.inputs.probes import probe, probes_agree
from jaxpure.protocols import Sides
from jaxpure.purifiers.counting import stand_in_score
from jaxpure.purifiers.diffusion import DiffusionPurifier


@functools.lru_cache(maxsize=64)
def planned_chain(name: str, factory: Factory | None) -> DiffusionPurifier:
    """The factory's chain for a placeholder score. The experiments keep its sampler, and use their own score."""
    made = factory.make(stand_in_score) if factory and factory.takes_score else None
    if not (isinstance(made, DiffusionPurifier) and made.score is stand_in_score and made.size is None):
        raise InputError(
            f"The experiments need a purifier that is a single diffusion chain, and {name} is not one. Write your "
            "purifier as a factory that has a parameter `score` and returns jaxpure.blocks.chain(score, ...), with "
            "that score unchanged."
        )
    if made.sampler.carries:
        raise InputError(
            f"The guide of {name} has a carry, but the experiments need a chain that passes only its state between "
            "steps. Remove the carry, or use 'jaxpure evaluate'."
        )
    return made


def check_one_guide(factories: Iterable[Factory], sides: Sides) -> None:
    """Refuse one factory's guides or rounds, if they differ between its horizons and samplers."""
    chains = [planned_chain(factory.name, factory) for factory in dict.fromkeys(factories)]
    longest = max(chains, key=lambda chain: chain.horizon)

    def outputs(chain: DiffusionPurifier) -> dict:
        sampler = dataclasses.replace(longest.sampler, guide=chain.sampler.guide, rounds=chain.sampler.rounds)
        return probe(dataclasses.replace(longest, sampler=sampler), "purifier", sides)

    if len(chains) > 1:
        first, *others = map(outputs, chains)
        if not all(probes_agree(first, other) for other in others):
            raise InputError(
                "The experiments run all horizons with one guide, but your guide depends on the horizon or the "
                "sampler. Run each horizon and sampler separately, with its own --out."
            )
