"""An evaluation from its settings, in a run folder. It resumes at a finished chunk, or inside an attack."""

from pathlib import Path
from typing import Any

import jax

from jaxpure.attacks.catalogue import ATTACKS, OUTSIDE
from jaxpure.attacks.gradients import mode_named
from jaxpure.checkpoints.loading import as_classifier, as_score, open_named
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.errors import InputError
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.defaults import unused_in
from jaxpure.evaluation.job import EvaluationJob
from jaxpure.evaluation.papers import IMAGENET_SIDE, has_ensemble, is_imagenet
from jaxpure.evaluation.parsing import default_attack_in, offered_to, with_row_names
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.inputs.checks import check_classifier, check_purifier, named_parts, open_data
from jaxpure.inputs.class_names import CIFAR10, class_names
from jaxpure.inputs.grey import agreed_channels, purifier_parts
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.inputs.unused import unused_with
from jaxpure.runs.description import RunDescription, identities, origins_of
from jaxpure.runs.devices import default_batch, environment
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import check_accuracy

_ADDED_FREELY = (
    *("purifier", "attack", "attacked", "gradient", "budget", "seed", "scoring"),
    *("horizons", "sampler", "stride", "weights"),
)
"""Rows may be added to a folder. A purifier's name keeps its meaning, since its options are among the inputs."""


def _implied(folder: RunFolder, settings: EvaluationSettings) -> dict[str, Any]:
    """The budget and seed of the folder's work of format 1, if it has any."""
    if stored := folder.description():
        implied = stored.get("implied", {})
    elif all(name.rsplit("/", 1)[-1].isdecimal() for name in folder.done()):
        implied = {}
    elif len(settings.budget) == len(settings.seed) == 1:
        implied = {"budget": settings.budget[0], "seed": settings.seed[0]}
    else:
        raise InputError(f"Adopt {folder.path} with the one budget and the one seed that it was begun with.")
    if implied and has_ensemble(vars(settings)):
        raise InputError(f"{folder.path} is of format 1, which kept no logits for an ensemble. Choose another --out.")
    return implied


def open_evaluation(settings: EvaluationSettings, out: Path) -> Run:
    """Load and check everything that the settings name."""
    settings, folder = with_row_names(settings), RunFolder(out, settings.adopt)
    implied = _implied(folder, settings)
    own_modes = [ATTACKS.get(attack, OUTSIDE).gradient for attack in settings.attack]
    modes = [own or gradient for own in own_modes for gradient in settings.gradient]
    differentiates = any(mode_named(mode).differentiates_purifier for mode in modes)
    precision = resolve(settings.precision, "derivatives" if differentiates else "chains", jax.default_backend())
    precisions = {"evaluation": precision} | folder.precisions()
    kernels = kernels_by_precision(precisions.values(), folder.description())

    sources = {name: open_purifier(name, offered_to(name, settings), settings.in_torch) for name in settings.purifier}
    whole, data = open_data(settings, settings.images, by_class=settings.protocol == "diffpure")
    size = whole.image_size
    if settings.protocol and size >= IMAGENET_SIDE and not is_imagenet(vars(settings)):
        raise InputError(
            f"{whole.name} has images of ImageNet's size. Give --crop {size}, for the protocol's values there."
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
    purifiers = {name: sources[name].counted(purify, score, data.image_shape) for name, purify in purifiers.items()}

    batch = settings.batch or default_batch(max(source.options.scaled_size or size for source in sources.values()))
    digest = whole.digest()
    names = class_names(classifier) or whole.class_names or (CIFAR10 if digest == CIFAR10_TEST else ())
    store = AttackFiles(out, implied)
    job = EvaluationJob(purifiers, logits, data, settings, store, batch, implied=implied, class_names=names)

    unused = unused_with(models, sources.values()) | unused_in(
        settings, [source.options for source in sources.values()], job.plans
    )
    inputs = identities(models, size) | {"data": {"sha256": digest, "channels": data.channels}}
    inputs |= {f"attack {name}": attack.outside.identity() for name, attack in job.attacks.items() if attack.outside}
    description = RunDescription(
        settings={"command": "evaluate", **vars(settings), "adopt": None},
        precision=precisions,
        chosen_kernels=kernels,
        inputs=inputs | {f"purifier {name}": source.identity(size) for name, source in sources.items()},
        origins=origins_of(models),
        environment=environment((purifiers, logits)),
        also_free_to_change=_ADDED_FREELY,
        implied=implied,
        default_attack=default_attack_in(out),
        added_later={f"purifier {name}": dict(source.options.added_later) for name, source in sources.items()},
        unused={key: value for key, value in vars(settings).items() if key in unused},
    ).continuing(out, folder.description())
    check_accuracy(logits, job.classes, data)
    return Run(job, folder, description)
