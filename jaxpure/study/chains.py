"""The chain that a study's experiments follow."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from jaxpure.diffusion.sampler import Guide, Sampler
from jaxpure.errors import InputError
from jaxpure.inputs.purifiers import PurifierSource, UserOptions, open_purifier, purifier_options
from jaxpure.inputs.unused import taken_by_none
from jaxpure.names import Named
from jaxpure.protocols import Sides
from jaxpure.purifiers.chains import ChainOptions
from jaxpure.purifiers.dual_path import DualPathOptions
from jaxpure.purifiers.freqpure import FreqPureOptions
from jaxpure.purifiers.mimic import MimicOptions
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.runs.warnings import TableWarning, warning_texts
from jaxpure.study.settings import ACCURACY_EXPERIMENTS, Injection, Study
from jaxpure.study.user_chains import check_one_guide, planned_chain

MAX_STEPS = 1_000_000
"""The most network evaluations per image that one experiment's grid may ask for."""

_log = logging.getLogger("jaxpure")


def _purifier_and_flags(study: Study, horizon: int) -> tuple[Named, dict[str, Any]]:
    offered = {"horizon": horizon, "sampler": study.sampler, "stride": study.stride}
    return study.purifier or Named.parse("diffusion"), offered


def _options_at(study: Study, horizon: int) -> PurifierOptions:
    return purifier_options(*_purifier_and_flags(study, horizon))


def open_chain(study: Study) -> PurifierSource:
    """The study's purifier, at one of its horizons."""
    return open_purifier(*_purifier_and_flags(study, study.first_horizon))


def sampler_at(study: Study, horizon: int, guide: Guide | None = None) -> Sampler:
    """The sampler at a horizon. Without the `guide` of the study's loaded chain, it can only be used to plan."""
    options = _options_at(study, horizon)
    if options.values.get("horizon", horizon) != horizon or options.scaled_size:
        raise InputError(
            "The experiments do not accept the purifier options horizon and size. Use --horizons and --crop instead."
        )
    if options.values.get("clip") is False and not isinstance(options, UserOptions):
        raise InputError(
            "The experiments always clip the purified image. Leave out clip=false, or use 'jaxpure evaluate'."
        )
    if isinstance(options, UserOptions):
        return dataclasses.replace(planned_chain(options.name, options.factory).sampler, guide=guide)
    if not isinstance(options, ChainOptions) or isinstance(options, DualPathOptions):
        hint = " To study one of its paths, use oap-guided." if isinstance(options, DualPathOptions) else ""
        if isinstance(options, MimicOptions | FreqPureOptions):
            hint = " The chain must start from the input noised to any horizon, and pass only its state between steps."
        raise InputError(
            f"The experiments need a purifier that is a single diffusion chain, and {study.purifier} is not one.{hint}"
        )
    sampler = options.make_sampler(None)
    return dataclasses.replace(sampler, guide=guide or sampler.guide)


def unused_chain_settings(study: Study) -> set[str]:
    """The settings among `sampler`, `accuracy_sampler` and `stride` that no experiment's chain uses."""
    unused = {"sampler", "accuracy_sampler", "stride"}
    for name in study.experiments:
        seen = study.seen_by(name)
        offered = _purifier_and_flags(seen, study.first_horizon)[1]
        sampler = "accuracy_sampler" if study.accuracy_sampler and name in ACCURACY_EXPERIMENTS else "sampler"
        taken = offered.keys() - taken_by_none([_options_at(seen, study.first_horizon)], offered)
        unused -= {sampler if key == "sampler" else key for key in taken}
    return unused


def check_user_guides(study: Study, sides: Sides) -> None:
    """Refuse a user's chain whose guide differs between horizons, since one tree runs them all with one guide."""
    everywhere = [
        _options_at(study.seen_by(name), h) for name, each in study.experiments.items() for h in each.horizons
    ]
    check_one_guide([each.factory for each in everywhere if isinstance(each, UserOptions) and each.factory], sides)


def _crowding(study: Study, injection: Injection) -> Iterator[str]:
    for horizon in injection.horizons:
        sampler = sampler_at(study, horizon)
        levels = [sampler.level_at(horizon, q) for q in injection.positions]
        if len(set(levels)) < len(levels):
            yield (
                f"The chain at horizon {horizon} and stride {study.stride} has so few steps that some injection "
                f"positions coincide: they fall on levels {', '.join(map(str, levels))}."
            )


def chain_warnings(study: Study) -> Iterator[TableWarning]:
    """Yield warnings about chains that have too few steps."""
    for name, experiment in study.experiments.items():
        for horizon in experiment.horizons:
            if warning := sampler_at(study.seen_by(name), horizon).stride_warning(horizon):
                yield TableWarning(warning, name)
    if study.injection:
        yield from (TableWarning(warning, "injection") for warning in _crowding(study, study.injection))


def check_chains(study: Study) -> None:
    """Refuse a purifier that is not one chain and a grid that is too large, and warn of a chain that is too short."""
    for name, experiment in study.experiments.items():
        levels = sum(len(sampler_at(study.seen_by(name), horizon).levels(horizon)) for horizon in experiment.horizons)
        steps = experiment.chains * len(study.coupling) * levels
        if steps > MAX_STEPS:
            raise InputError(
                f"The {name} experiment would need up to {steps:,} steps per image, and the limit is {MAX_STEPS:,}. "
                "Give its settings fewer values, or use a longer --stride."
            )
    for warning in warning_texts(chain_warnings(study)):
        _log.warning("%s", warning)
