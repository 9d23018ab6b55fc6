"""Certification from its settings, in a run folder."""

from pathlib import Path

import jax

from jaxpure.certificates.job import CertificateJob
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.checkpoints.loading import as_classifier, as_score, open_named
from jaxpure.contracts.channels import taking
from jaxpure.inputs.checks import check_classifier, check_score, open_data
from jaxpure.inputs.grey import Part, agreed_channels
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.unused import unused_with
from jaxpure.runs.description import RunDescription, identities, origins_of
from jaxpure.runs.devices import default_batch, environment
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import Caution, check_accuracy


def open_certificates(settings: CertificateSettings, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder = RunFolder(out, settings.adopt)
    precisions = {"denoising": resolve(settings.precision, "chains", jax.default_backend())} | folder.precisions()
    precision = precisions["denoising"]
    kernels = kernels_by_precision(precisions.values(), folder.description())

    whole, data = open_data(settings, settings.images)
    classifier = open_named("classifier", settings)
    logits = as_classifier(classifier, "float32", kernels["float32"])
    models, score, parts = {"classifier": classifier}, None, [Part(classifier.source, logits, "classifier")]
    if settings.purifier == "diffusion":
        models["score"] = open_named("score", settings)
        score = as_score(models["score"], precision, kernels[precision])
        parts.append(Part(models["score"].source, score, "score"))
    data = data.with_channels(agreed_channels(data.name, data.images, parts))
    classes = check_classifier(classifier, logits, whole, data.channels)
    if score is not None:
        check_score(models["score"], score, data.image_shape, whole.name)
    warning = check_accuracy(logits, classes, data)

    unused = unused_with(models)
    description = RunDescription(
        settings={"command": "certify", **vars(settings), "adopt": None},
        precision=precisions,
        chosen_kernels=kernels,
        inputs=identities(models, whole.image_size) | {"data": {"sha256": whole.digest(), "channels": data.channels}},
        origins=origins_of(models),
        environment=environment((score, logits)),
        also_free_to_change=("sigmas",),
        unused={key: value for key, value in vars(settings).items() if key in unused},
        cautions=[Caution(warning)] if warning else [],
    ).continuing(out, folder.description())
    logits, batch = taking(classifier.source, logits, "classifier", data.image_shape), settings.batch
    job = CertificateJob(score, logits, classes, data, settings, batch or default_batch(whole.image_size))
    return Run(job, folder, description)
