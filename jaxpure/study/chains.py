"""The chain that a study's experiments follow."""

import logging
from collections.abc import Iterator
from typing import Any

from jaxpure.checkpoints.purifiers import PurifierSource, open_purifier
from jaxpure.diffusion.sampler import Sampler
from jaxpure.errors import InputError
from jaxpure.purifiers.catalogue import options_of
from jaxpure.purifiers.chains import ChainOptions
from jaxpure.purifiers.dual_path import DualPathOptions
from jaxpure.runs.cautions import Caution, texts
from jaxpure.runs.unused import taken_by_none
from jaxpure.study.settings import ACCURACY_EXPERIMENTS, Injection, Study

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


def unused_chain_settings(study: Study) -> set[str]:
    """Of `sampler`, `accuracy_sampler` and `stride`, those that no experiment's chain takes."""
    unused = {"sampler", "accuracy_sampler", "stride"}
    for name in study.experiments:
        purifier, offered = _name_and_defaults(study.seen_by(name), study.first_horizon)
        sampler = "accuracy_sampler" if study.accuracy_sampler and name in ACCURACY_EXPERIMENTS else "sampler"
        taken = offered.keys() - taken_by_none([options_of(purifier, offered)], offered)
        unused -= {sampler if key == "sampler" else key for key in taken}
    return unused


def open_chain(study: Study) -> PurifierSource:
    """The study's purifier, for the trained network that its guide may have."""
    return open_purifier(*_name_and_defaults(study, study.first_horizon))


def _crowding(study: Study, injection: Injection) -> Iterator[str]:
    for horizon in injection.horizons:
        sampler = sampler_at(study, horizon)
        levels = [sampler.level_at(horizon, q) for q in injection.positions]
        if len(set(levels)) < len(levels):
            yield (
                f"Horizon {horizon} at stride {study.stride} has too few steps to tell the positions apart: "
                f"they fall on levels {', '.join(map(str, levels))}."
            )


def chain_cautions(study: Study) -> Iterator[Caution]:
    """Of chains that are too short."""
    for name, experiment in study.experiments.items():
        for horizon in experiment.horizons:
            if warning := sampler_at(study.seen_by(name), horizon).stride_warning(horizon):
                yield Caution(warning, name)
    if study.injection:
        yield from (Caution(warning, "injection") for warning in _crowding(study, study.injection))


def check_chains(study: Study) -> None:
    """Refuse a purifier that is not one chain and a grid that is too large, and warn of a chain that is too short."""
    for name, experiment in study.experiments.items():
        levels = sum(len(sampler_at(study.seen_by(name), horizon).levels(horizon)) for horizon in experiment.horizons)
        steps = experiment.chains * len(study.coupling) * levels
        if steps > MAX_STEPS:
            raise InputError(f"The {name} grid has up to {steps:,} steps per image; the limit is {MAX_STEPS:,}.")
    for warning in texts(chain_cautions(study)):
        _log.warning("%s", warning)
