"""Opening an evaluation from its settings and run folder. It resumes after a finished chunk or within an attack."""

import dataclasses
import functools
from pathlib import Path

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.catalogue import attack_named
from jaxpure.attacks.gradients import mode_named
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.defaults import perhaps_unused, unused_in
from jaxpure.evaluation.job import EvaluationJob
from jaxpure.evaluation.parsing import default_attack_in, open_purifiers
from jaxpure.evaluation.refusals import check_attacks, check_selection
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.inputs.class_names import CIFAR10, class_names
from jaxpure.inputs.identities import Gradients, attack_identity
from jaxpure.inputs.opening import open_inputs
from jaxpure.inputs.purifiers import method_of
from jaxpure.runs.description import RunDescription, refuse_other_settings
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import TableWarning, check_accuracy

_ADDED_FREELY = (
    *("purifier", "attack", "attacked", "gradient", "budget", "seed", "scoring"),
    *("horizons", "sampler", "stride", "weights"),
)
"""The settings that may change when a run resumes, since they only add rows to its folder.

A purifier's label keeps its meaning, since the purifier's options are part of its stored identity.
"""


def open_evaluation(settings: EvaluationSettings, out: Path) -> Run:
    """Load and check everything that the settings name."""
    purifiers = open_purifiers(settings)
    settings = dataclasses.replace(settings, purifier=tuple(purifier.named for purifier in purifiers))
    stored_settings = {"command": "evaluate", **settings.as_stored(), "adopt": None}
    folder = RunFolder(out, settings.adopt, stored_settings)
    check_attacks(settings, purifiers)
    refuse_other_settings(out, folder.description(), stored_settings, [*_ADDED_FREELY, *perhaps_unused(settings)])
    store = AttackFiles(folder)
    modes = [attack_named(attack.label).gradient or mode for attack in settings.attack for mode in settings.gradient]
    work = "derivatives" if any(mode_named(mode).differentiates_purifier for mode in modes) else "chains"
    inputs = open_inputs(
        settings,
        ["classifier"],
        purifiers,
        works={"evaluation": work},
        stored=folder.description(),
        takes_random_classifier=True,
        check_selection=functools.partial(check_selection, settings),
    )
    inputs.warn_of_strides()
    stored_settings |= settings.image_counts(inputs.source)

    identities, user_attacks = inputs.identities(Gradients.ANY), {}
    names = class_names(inputs.models["classifier"]) or inputs.source.class_names
    job = EvaluationJob(
        inputs, settings, store, names or (CIFAR10 if identities["data"]["sha256"] == CIFAR10_TEST else ())
    )
    for label, attack in job.attacks.items():
        name = f"attack {label}"
        if isinstance(attack.outside, AttackedFile):
            identities[name] = {"sha256": attack.outside.sha256}
        if isinstance(attack.outside, UserAttack):
            identities[name] = attack_identity(attack.outside, inputs.data.image_shape, inputs.classes, settings.norm)
            user_attacks[name] = attack.outside.function
    for purifier in purifiers:
        identities[f"purifier {purifier.named}"] = purifier.identity(inputs.data.sides, Gradients.ANY)

    unused = inputs.unused | unused_in(settings, [purifier.options for purifier in purifiers], job.plans)
    warning = check_accuracy(inputs.logits, inputs.classes, inputs.data)
    has_bare_row = any(method_of(named) == "none" for named in settings.purifier)  # Its records give that warning.
    rows = {"classifier": settings.classifier} | {f"purifier {named}": named for named in settings.purifier}
    description = RunDescription(
        stored_settings,
        inputs,
        identities,
        unused={key: value for key, value in stored_settings.items() if key in unused},
        also_free_to_change=_ADDED_FREELY,
        warnings=[TableWarning(warning)] if warning and not has_bare_row else [],
        attacks=user_attacks,
        labels={
            key: {"label": named.label, "source": named.unlabelled} for key, named in rows.items() if named.own_label
        },
        default_attack=default_attack_in(out),
    )
    return Run(job, folder, description)
