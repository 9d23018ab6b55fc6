"""An evaluation from its settings, in a run folder. It resumes at a finished chunk, or inside an attack."""

from pathlib import Path

import jax

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.checkpoints.loading import as_classifier, as_score, open_named
from jaxpure.checkpoints.purifiers import open_purifier
from jaxpure.data.loading import load_data
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.defaults import unused_in
from jaxpure.evaluation.job import EvaluationJob
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.runs.cautions import check_accuracy
from jaxpure.runs.description import RunDescription, identities, origins_of
from jaxpure.runs.devices import default_batch, environment
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.grey import agreed_channels, purifier_parts
from jaxpure.runs.inputs import check_classifier, check_purifier, named_parts
from jaxpure.runs.kernels import kernels_by_precision
from jaxpure.runs.precision import resolve
from jaxpure.runs.run import Run
from jaxpure.runs.unused import unused_with

_ADDED_FREELY = ("purifier", "attack", "gradient", "horizons", "sampler", "stride", "weights")
"""Rows may be added to a folder. A purifier's name keeps its meaning, since its options are among the inputs."""


def open_evaluation(settings: EvaluationSettings, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder = RunFolder(out, settings.adopt)
    modes = [ATTACKS[attack].gradient or gradient for attack in settings.attack for gradient in settings.gradient]
    differentiates = any(GRADIENTS[mode].differentiates_purifier for mode in modes)
    precision = resolve(settings.precision, "derivatives" if differentiates else "chains", jax.default_backend())
    precisions = {"evaluation": precision} | folder.precisions()
    kernels = kernels_by_precision(precisions.values(), folder.description())

    sources = {name: open_purifier(name, settings.purifier_defaults, settings.in_torch) for name in settings.purifier}
    whole = load_data(settings.data, size=settings.crop, labels=settings.labels)
    data, size = (
        whole.select(settings.images, settings.offset, settings.subset_seed, settings.classes),
        whole.image_size,
    )
    classifier = open_named("classifier", settings)
    logits = as_classifier(classifier, "float32", kernels["float32"])
    models, score = {"classifier": classifier}, None
    if any(source.options.diffuses for source in sources.values()):
        models["score"] = open_named("score", settings)
        score = as_score(models["score"], precisions["evaluation"], kernels[precisions["evaluation"]])
    purifiers = {name: source.build(score, kernels["float32"]) for name, source in sources.items()}
    parts = named_parts(models, logits, score, sources.values()) + purifier_parts(purifiers)
    data = data.with_channels(agreed_channels(data.name, data.images, parts))
    check_classifier(classifier, logits, whole, data.channels)
    for source in sources.values():
        check_purifier(source, models.get("score"), score, data.image_shape, whole.name)

    batch = settings.batch or default_batch(max(source.options.scaled_size or size for source in sources.values()))
    job = EvaluationJob(purifiers, logits, data, settings, AttackFiles(out), batch)

    unused = unused_with(models, sources.values()) | unused_in(
        settings, [source.options for source in sources.values()], job.plans
    )
    inputs = identities(models, size) | {"data": {"sha256": whole.digest(), "channels": data.channels}}
    description = RunDescription(
        settings={"command": "evaluate", **vars(settings), "adopt": None},
        precision=precisions,
        chosen_kernels=kernels,
        inputs=inputs | {f"purifier {name}": source.identity(size) for name, source in sources.items()},
        origins=origins_of(models),
        environment=environment((purifiers, logits)),
        also_free_to_change=_ADDED_FREELY,
        added_later={f"purifier {name}": dict(source.options.added_later) for name, source in sources.items()},
        unused={key: value for key, value in vars(settings).items() if key in unused},
    ).continuing(out, folder.description())
    settings.draws = description.settings["draws"]  # Even if unused now, since the table states one number for all.
    check_accuracy(logits, job.classes, data)
    return Run(job, folder, description)
