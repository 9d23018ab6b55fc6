"""A study from its settings, in a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpure.checkpoints.loading import as_classifier, as_score, open_source
from jaxpure.data.loading import load_data
from jaxpure.runs.description import RunDescription, origins_of
from jaxpure.runs.devices import default_batch, environment
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.inputs import check_classifier, check_score
from jaxpure.runs.precision import resolve
from jaxpure.runs.run import Run
from jaxpure.study.attacked import AttackedImages
from jaxpure.study.chains import open_chain
from jaxpure.study.job import StudyJob
from jaxpure.study.measurements import measurements_of
from jaxpure.study.settings import Study


def as_begun(shipped: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """The tables of a study that ships with the package, less the `accuracy_sampler` if `out` was begun without one."""
    stored = RunFolder(out).description()
    keeps_it = stored is None or stored["settings"].get("accuracy_sampler")
    return {key: value for key, value in shipped.items() if keeps_it or key != "accuracy_sampler"}


def open_study(study: Study, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder = RunFolder(out)
    works = dict.fromkeys(measurement.work for measurement in measurements_of(study))
    precisions = {work: resolve(study.precision, work, jax.default_backend()) for work in works} | folder.precisions()

    whole = load_data(study.data, size=study.crop)
    images = max(experiment.images for experiment in study.experiments.values())
    data = whole.select(images, study.offset, study.subset_seed)
    models = {"score": open_source(study.score, image_size=study.image_size)}
    scores = {precision: as_score(models["score"], precision) for precision in {precisions[work] for work in works}}
    check_score(models["score"], next(iter(scores.values())), whole.image_size, whole.name)
    logits, attacked = None, None
    if study.attacks:
        models["classifier"] = open_source(
            study.classifier, mean=study.mean, std=study.std, image_size=study.image_size
        )
        logits = as_classifier(models["classifier"])
        check_classifier(models["classifier"], logits, whole)
        attacked = AttackedImages(out, study, logits, data)
    chain = open_chain(study)
    guide = chain.network()

    inputs = {name: model.identity() for name, model in models.items()} | {"data": {"sha256": whole.digest()}}
    description = RunDescription(
        settings=study.flat(),
        precision=precisions,
        inputs=inputs | ({"guide": chain.trained.identity()} if chain.trained else {}),
        origins=origins_of(models),
        environment=environment((scores, logits, guide)),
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
