"""What a study measures: each experiment under each coupling, with its null control."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from jaxpure.study.settings import EXPERIMENTS, Injection, Study


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One experiment under one coupling, on the run's first `images`."""

    experiment: str
    coupling: str
    role: Literal["main", "control", "tangent", "tangent check"]
    """A tangent check recomputes the tangents of the checked images, in the precision of their finite differences."""
    images: int

    @property
    def name(self) -> str:
        """The name under which chunks record the measurement."""
        return f"{self.experiment}/{self.coupling}/{self.role}"

    @property
    def attacks(self) -> bool:
        """Whether the measurement needs attacked images."""
        return EXPERIMENTS[self.experiment].attacks and self.role != "control"

    @property
    def single_lane(self) -> bool:
        """Whether the measurement needs one lane to give exactly 0, as a matrix library may round rows differently."""
        return self.role == "control" and self.coupling == "shared"

    @property
    def work(self) -> str:
        """The kind of work, which decides the precision."""
        if self.experiment == "sensitivity" or self.role == "tangent":
            return "derivatives"
        if self.coupling == "shared" and self.experiment in ("trajectory", "injection"):
            return f"shared {self.experiment}"
        return "chains"


def tangents_match(precisions: Mapping[str, str]) -> bool:
    """Whether tangents run in the precision of the differences that check them."""
    return precisions.get("derivatives") == precisions.get("shared injection")


def measurements_of(study: Study) -> list[Measurement]:
    """List the measurements that the study asks for."""
    found = []
    for name, experiment in study.experiments.items():
        for coupling in study.coupling if experiment.pairs_chains else ("shared",):
            images = experiment.images
            if isinstance(experiment, Injection) and experiment.method == "tangent" and coupling == "shared":
                found.append(Measurement(name, coupling, "tangent", images))
                images = min(images, experiment.check_images)
                found.append(Measurement(name, coupling, "tangent check", images))
            found.append(Measurement(name, coupling, "main", images))
            if experiment.has_control:
                found.append(Measurement(name, coupling, "control", min(images, study.control_images)))
    return [measurement for measurement in found if measurement.images]
