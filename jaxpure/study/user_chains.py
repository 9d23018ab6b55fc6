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
    """The factory's chain for a stand-in score. The experiments keep its sampler, and use their own score."""
    made = factory.make(stand_in_score) if factory and factory.takes_score else None
    if not (isinstance(made, DiffusionPurifier) and made.score is stand_in_score and made.size is None):
        raise InputError(
            f"The experiments follow one diffusion chain, and {name} is not one. Yours must be a factory that takes "
            "`score`, and returns jaxpure.blocks.chain of that very score."
        )
    if made.sampler.carries:
        raise InputError(f"The experiments follow a chain's state alone, and the guide of {name} also has a carry.")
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
                "The experiments run all horizons under one guide, and yours depends on the horizon or the sampler. "
                "Give each its own --out."
            )
