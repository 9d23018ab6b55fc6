"""Opening a study in a run folder, from its settings."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpure.contracts.outputs import require_forward_mode
from jaxpure.errors import InputError
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.opening import Inputs, open_inputs
from jaxpure.inputs.precision import too_coarse
from jaxpure.protocols import Role
from jaxpure.runs.description import RunDescription, refuse_other_settings
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import TableWarning, check_accuracy
from jaxpure.study.chains import chain_warnings, check_chains, check_user_guides, open_chain, unused_chain_settings
from jaxpure.study.job import StudyJob
from jaxpure.study.measurements import measurements_of
from jaxpure.study.settings import Horizon, Study


def _precision_warnings(study: Study, precisions: Mapping[str, str]) -> Iterator[TableWarning]:
    for measurement in measurements_of(study):
        if warning := too_coarse(precisions[measurement.work], measurement.work):
            yield TableWarning(warning, measurement.experiment)


def _unused(study: Study, inputs: Inputs) -> dict[str, Any]:
    """The unused settings with their values. Without an attack, its settings are among them if they were given."""
    own, names = study.flat(), study.unused | unused_chain_settings(study) | inputs.unused
    defaults = Study(horizon=Horizon()).flat()
    return {
        key: value
        for key, value in study.flat(with_attack=True).items()
        if (key in names if key in own else value != defaults[key])
    }


def _refuse_colour_chain(inputs: Inputs) -> None:
    """The experiments measure the chain's own states, which must be images like those that are attacked."""
    classifier = inputs.models.get("classifier")
    for name in (name for name in inputs.repeated_for if not classifier or name != classifier.source):
        raise InputError(
            f"{name} needs colour images, but another model of this run accepts only one channel. The experiments "
            "cannot combine the two. Use a score model and purifier for one channel, or use 'jaxpure evaluate', which "
            "can combine them."
        )


def open_study(study: Study, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder, chain = RunFolder(out, study.adopt), open_chain(study)
    if chain.imported:
        check_chains(study)
    refuse_other_settings(out, folder.description(), study.flat(), study.unused | unused_chain_settings(study))
    works = {measurement.work: measurement.work for measurement in measurements_of(study)}
    roles: list[Role] = ["classifier"] if study.attacks else []
    inputs = open_inputs(study, roles, [chain], works=works, stored=folder.description())
    if "derivatives" in works:
        work = "The sensitivity experiment" if study.sensitivity else "The injection experiment with --method tangent"
        require_forward_mode(inputs.scores, work)
    _refuse_colour_chain(inputs)

    identities = inputs.identities(Gradients.FINITE)
    if chain.trained:
        identities["guide"] = chain.trained.identity()
    if chain.imported:
        check_user_guides(study, inputs.data.sides)
        identities["guide"] = identity_of(chain.imported, "purifier", inputs.data.sides, Gradients.FINITE)
    warnings = [*chain_warnings(study), *_precision_warnings(study, inputs.precisions)]
    if study.attacks and (warning := check_accuracy(inputs.logits, inputs.classes, inputs.data)):
        warnings += [
            TableWarning(warning, name) for name, experiment in study.experiments.items() if experiment.attacks
        ]
    description = RunDescription(study.flat(), inputs, identities, _unused(study, inputs), warnings=warnings)
    return Run(StudyJob(study, inputs, out), folder, description)
