"""The chain that a study's experiments follow."""

import logging
from typing import Any

from jaxpure.checkpoints.purifiers import PurifierSource, open_purifier
from jaxpure.diffusion.sampler import Sampler
from jaxpure.errors import InputError
from jaxpure.purifiers.catalogue import options_of
from jaxpure.purifiers.chains import ChainOptions
from jaxpure.purifiers.dual_path import DualPathOptions
from jaxpure.study.settings import Injection, Study

MAX_STEPS = 1_000_000
"""The most network evaluations per image that one experiment's grid may ask for."""

_log = logging.getLogger("jaxpure")


def _name_and_defaults(study: Study, horizon: int) -> tuple[str, dict[str, Any]]:
    return study.purifier or "diffusion", {"horizon": horizon, "sampler": study.sampler, "stride": study.stride}


def sampler_at(study: Study, horizon: int, guide_network: Any = None) -> Sampler:
    """The sampler at a horizon. Without the trained network of its guide, it serves for planning alone."""
    options = options_of(*_name_and_defaults(study, horizon))
    if not isinstance(options, ChainOptions) or isinstance(options, DualPathOptions):
        hint = " Each path of dual-path is a chain of oap-guided." if isinstance(options, DualPathOptions) else ""
        raise InputError(f"The experiments follow one diffusion chain, and {study.purifier} is not one.{hint}")
    if options.horizon != horizon or options.size:
        raise InputError("In an experiment, give --horizons and --crop in place of the purifier's horizon and size.")
    return options.make_sampler(guide_network)


def open_chain(study: Study) -> PurifierSource:
    """The study's purifier, for the trained network that its guide may have."""
    return open_purifier(*_name_and_defaults(study, study.first_horizon))


def _warn_of_crowding(study: Study, injection: Injection) -> None:
    for horizon in injection.horizons:
        sampler = sampler_at(study, horizon)
        levels = [sampler.level_at(horizon, q) for q in injection.positions]
        if len(set(levels)) < len(levels):
            _log.warning(
                "Horizon %d at stride %d has too few steps to tell the positions apart: they fall on levels %s.",
                *(horizon, study.stride, ", ".join(map(str, levels))),
            )


def check_chains(study: Study) -> None:
    """Refuse a purifier that is not one chain and a grid that is too large, and warn of a chain that is too short."""
    warnings = []
    for name, experiment in study.experiments.items():
        samplers = {horizon: sampler_at(study.seen_by(name), horizon) for horizon in experiment.horizons}
        levels = sum(len(sampler.levels(horizon)) for horizon, sampler in samplers.items())
        steps = experiment.chains * len(study.coupling) * levels
        if steps > MAX_STEPS:
            raise InputError(f"The {name} grid has up to {steps:,} steps per image; the limit is {MAX_STEPS:,}.")
        warnings += [sampler.stride_warning(horizon) for horizon, sampler in samplers.items()]
    for warning in dict.fromkeys(filter(None, warnings)):
        _log.warning("%s", warning)
    if study.injection:
        _warn_of_crowding(study, study.injection)
