"""A study from its settings, in a run folder."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpure.checkpoints.loading import as_classifier, as_score, open_named
from jaxpure.contracts.channels import COLOUR, GREY, channels_needed, taking
from jaxpure.contracts.outputs import require_forward_mode
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.inputs.checks import check_classifier, check_score, named_parts, open_data
from jaxpure.inputs.grey import Part, agreed_channels
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.inputs.precision import resolve, too_coarse
from jaxpure.inputs.purifiers import UserOptions
from jaxpure.inputs.unused import unused_with
from jaxpure.inputs.user_functions import Opened, identity_of
from jaxpure.runs.description import RunDescription, identities, origins_of
from jaxpure.runs.devices import default_batch, environment
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import Caution, check_accuracy
from jaxpure.study.attacked import AttackedImages
from jaxpure.study.chains import chain_cautions, check_chains, open_chain, open_user_guide, unused_chain_settings
from jaxpure.study.job import StudyJob
from jaxpure.study.measurements import measurements_of
from jaxpure.study.settings import Horizon, Study


def as_begun(shipped: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """The tables of a study that ships with the package, less the `accuracy_sampler` if `out` was begun without one."""
    stored = RunFolder(out, adopt=True).description()
    keeps_it = stored is None or stored["settings"].get("accuracy_sampler")
    return {key: value for key, value in shipped.items() if keeps_it or key != "accuracy_sampler"}


def _precision_cautions(study: Study, precisions: Mapping[str, str]) -> Iterator[Caution]:
    for measurement in measurements_of(study):
        if warning := too_coarse(precisions[measurement.work], measurement.work):
            yield Caution(warning, measurement.experiment)


def _unused(study: Study, models: Mapping[str, Opened]) -> dict[str, Any]:
    """With their values. Without an attack, its settings are among them if they were given."""
    own, names = study.flat(), study.unused | unused_chain_settings(study) | unused_with(models)
    defaults = Study(horizon=Horizon()).flat()
    return {
        key: value
        for key, value in study.flat(with_attack=True).items()
        if (key in names if key in own else value != defaults[key])
    }


def _refuse_colour_chain(parts: Iterable[Part], data: Dataset) -> None:
    """The experiments measure the chain's own states, which must be images like those that are attacked."""
    for name, function, role, _ in parts if data.channels == GREY else ():
        if role != "classifier" and channels_needed(name, function, role, data.image_shape[:2]) == COLOUR:
            raise InputError(
                f"{name} is for colour, and another model takes one channel. The experiments need a chain on one "
                "channel then; 'jaxpure evaluate' takes a colour one."
            )


def open_study(study: Study, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder, chain = RunFolder(out, study.adopt), open_chain(study)
    if isinstance(chain.options, UserOptions):
        check_chains(study)
    works = dict.fromkeys(measurement.work for measurement in measurements_of(study))
    precisions = {work: resolve(study.precision, work, jax.default_backend()) for work in works} | folder.precisions()
    kernels = kernels_by_precision(precisions.values(), folder.description())

    whole, data = open_data(study, max(experiment.images for experiment in study.experiments.values()))
    models = {"score": open_named("score", study)}
    scores = {each: as_score(models["score"], each, kernels[each]) for each in {precisions[work] for work in works}}
    if "derivatives" in works:
        work = "The sensitivity experiment" if study.sensitivity else "Injection by --method tangent"
        require_forward_mode(scores, work)
    score, logits = scores.get("float32", next(iter(scores.values()))), None
    guide = chain.network(kernels["float32"])
    if study.attacks:
        models["classifier"] = open_named("classifier", study)
        logits = as_classifier(models["classifier"], "float32", kernels["float32"])
    parts = named_parts(models, logits, score, [chain]) + ([Part(chain.name, guide, "purifier")] if guide else [])
    data = data.with_channels(agreed_channels(data.name, data.images, parts))
    check_score(models["score"], score, data.image_shape, whole.name)
    _refuse_colour_chain(parts, data)
    own_chain = {"guide": chain.trained.identity()} if chain.trained else {}
    if chain.imported:
        guide = open_user_guide(study, chain, score, data.image_shape)
        own_chain = {"guide": identity_of(chain.imported, "purifier", data.image_size)}
    attacked, cautions = None, [*chain_cautions(study), *_precision_cautions(study, precisions)]
    if logits is not None:
        classes = check_classifier(models["classifier"], logits, whole, data.channels)
        logits = taking(models["classifier"].source, logits, "classifier", data.image_shape)
        if warning := check_accuracy(logits, classes, data):
            cautions += [Caution(warning, name) for name, experiment in study.experiments.items() if experiment.attacks]
        attacked = AttackedImages(out, study, logits, data)

    inputs = identities(models, whole.image_size) | {"data": {"sha256": whole.digest(), "channels": data.channels}}
    description = RunDescription(
        settings=study.flat(),
        precision=precisions,
        chosen_kernels=kernels,
        inputs=inputs | own_chain,
        origins=origins_of(models),
        environment=environment((scores, logits, guide)),
        unused=_unused(study, models),
        cautions=cautions,
    ).continuing(out, folder.description())
    job = StudyJob(
        study=study,
        data=data,
        precisions=precisions,
        scores=dict(scores),
        guide=guide,
        logits=logits,
        attacked=attacked,
        batch=study.batch or default_batch(whole.image_size),
    )
    return Run(job, folder, description)
