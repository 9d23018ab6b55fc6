"""The classifier that is attacked during training."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxpure.activity import doing
from jaxpure.contracts.channels import COLOUR
from jaxpure.data.dataset import Dataset
from jaxpure.inputs.checks import check_labels, check_size, finish_classifier
from jaxpure.inputs.class_orders import check_class_order
from jaxpure.inputs.classifier_guesses import ClassifierTest
from jaxpure.inputs.grey import Part, with_agreed_channels
from jaxpure.inputs.guesses import contest_labels, contest_normalisation
from jaxpure.inputs.images import Begun, fitted_to
from jaxpure.inputs.models import as_classifier, open_source
from jaxpure.inputs.user_functions import Opened
from jaxpure.protocols import Logits
from jaxpure.runs.warnings import check_accuracy
from jaxpure.training.batches import training_data
from jaxpure.training.folder import begun_with, refuse_other_flags
from jaxpure.training.settings import ADBMTraining, DiscoTraining


@doing("Loading and testing the classifier")
def classifier_and_data(
    settings: DiscoTraining | ADBMTraining, folder: Path, recorded: Collection[str]
) -> tuple[Opened, Logits, Dataset]:
    """Load the classifier to attack and the training images, check that they match, and label the images for it.

    A folder that was begun with other values of the `recorded` settings is refused before the classifier is loaded.
    """
    data, digest = training_data(settings, settings.size), begun_with(folder)
    data.require_labels()
    check_class_order(data, settings.class_order)
    refuse_other_flags(folder, settings, recorded)
    classifier = open_source(settings.classifier, mean=settings.mean, std=settings.std, in_torch=settings.in_torch)
    built = as_classifier(classifier)
    if data.channels == COLOUR:  # Grey images give a grey network, whatever the classifier accepts.
        data, _ = with_agreed_channels(data, [Part(classifier.source, built, "classifier")])
    check_size(classifier, built, data.sides, data.name)
    logits, classes = finish_classifier(classifier, built, data.image_shape)
    fitted = fitted_to(classifier, classes, data, settings.class_order, Begun(digest, False) if digest else None)
    check_labels(classifier, classes, fitted.source, is_whole_source=True)
    if not digest:
        test = ClassifierTest(classifier.source, logits, classes, fitted.source, data.channels)
        contest_labels(test, fitted, settings.class_order, settings.first_label)
        contest_normalisation(test, classifier, built)
    check_accuracy(logits, classes, fitted.source)
    return classifier, logits, fitted.source


def recorded_identity(classifier: Opened, identity: Mapping[str, Any]) -> dict[str, Any]:
    """What a training folder records of the classifier, given its identity on the training images."""
    recorded = {"classifier": classifier.identity(), "classifier probe": identity.get("probe")}
    return recorded | {f"classifier {key}": identity[key] for key in identity.keys() & {"gradient probe"}}
