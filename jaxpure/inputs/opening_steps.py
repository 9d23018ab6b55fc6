"""The steps from a job's settings to its checked data and models."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpure.activity import doing
from jaxpure.checkpoints.assumptions import assumptions_message
from jaxpure.checkpoints.loading import CLASSIFIER_OVERRIDES, SCORE_OVERRIDES, check_overrides
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import MODELS
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.input_warnings import warn_of_input
from jaxpure.inputs.checks import (
    check_labels,
    check_score,
    check_size,
    count_classes,
    finish_classifier,
    size_to_scale_to,
)
from jaxpure.inputs.class_orders import check_class_order
from jaxpure.inputs.classifier_guesses import ClassifierTest
from jaxpure.inputs.grey import Part, with_agreed_channels
from jaxpure.inputs.guesses import contest_labels, contest_normalisation, contest_scores
from jaxpure.inputs.images import Begun, FittedSource, fitted_to
from jaxpure.inputs.models import as_classifier, as_score, check_source, is_users_code, open_source
from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.scaling import ScalingClassifier
from jaxpure.inputs.settings import InputSettings
from jaxpure.inputs.user_functions import Opened, import_object
from jaxpure.kernels.choice import Kernels
from jaxpure.models.adapters import Classifier
from jaxpure.protocols import HasImageSize, Purify, Role, Score
from jaxpure.purifiers.chains import ADBMOptions
from jaxpure.pytorch.adapters import ready_for_keys

_log = logging.getLogger("jaxpure")


def _flags_of(role: Role, settings: InputSettings) -> dict[str, Any]:
    flags = ("image_size", "ema", "in_torch", *(SCORE_OVERRIDES if role == "score" else CLASSIFIER_OVERRIDES))
    return {flag: getattr(settings, flag) for flag in flags}


def _open_model(role: Role, settings: InputSettings) -> Opened:
    return open_source(getattr(settings, role), **_flags_of(role, settings))


class Opening:
    """The steps of `open_inputs`, in order, with the state that each step leaves for the next."""

    source: Dataset
    data: Dataset

    def __init__(
        self,
        settings: InputSettings,
        purifiers: Sequence[PurifierSource],
        stored: Mapping[str, Any] | None,
        scales: bool,
    ) -> None:
        self.settings, self.stored, self.scales = settings, stored, scales
        self.purifier_sources = {purifier.named.label: purifier for purifier in purifiers}
        self.chains = [purifier for purifier in purifiers if purifier.options.diffuses]
        self.purifiers: dict[str, Purify] = {}
        self.repeated_for: list[str] = []
        self.models: dict[Role, Opened] = {}
        self.parts: list[Part] = []
        self.scores: dict[str, Score] = {}
        self.fitted: FittedSource | None = None
        self.logits: Any = None
        self.classes = 0

    @property
    def score(self) -> Score | None:
        """The score that is checked and that purifiers are built on. It is the float32 one if the job has that."""
        return self.scores.get("float32", next(iter(self.scores.values()), None))

    @property
    def size_taken(self) -> int | None:
        """The score model's image size, or the classifier's if there is no score or the images are scaled for it."""
        unscaled = (part.function for part in reversed(self.parts) if part.size is None)
        return next((each.image_size for each in unscaled if isinstance(each, HasImageSize) and each.image_size), None)

    def check_flags(self, roles: Collection[Role]) -> None:
        """Refuse a model that does not exist, and settings that are invalid for every model."""
        check_overrides(vars(self.settings))
        for role in roles:
            check_source(getattr(self.settings, role), **_flags_of(role, self.settings))

    def load_source(self, *, needs_labels: bool) -> None:
        """Open the whole data set."""
        given = self.settings
        label_flags = given.labels, given.label_column, given.first_label
        self.source = load_data(given.data.source, "test", given.crop, *label_flags, labels_optional=not needs_labels)

    def trial_selection(self, *, needs_labels: bool) -> Dataset:
        """Select the images before the classifier is loaded, so that an impossible selection is refused early.

        The classifier may determine the crop, so images that are read on demand are replaced by empty arrays. The
        classifier may also renumber named classes, so the selection by class is skipped for such data.
        """
        source, settings = self.source, self.settings
        if needs_labels:
            source.require_labels()
            check_class_order(source, settings.class_order)
            if settings.classes and (source.class_names or source.class_folders):
                settings = dataclasses.replace(settings, classes=None)
        if isinstance(source.images, Cropped):
            source = dataclasses.replace(source, images=np.empty((len(source), *source.sides, 0), np.uint8))
        return settings.select_images(source)

    @doing("Importing your code and loading trained purifiers")
    def open_own_parts(self, roles: Collection[Role]) -> None:
        """Import the user's models and read the purifiers' small networks, so that mistakes in them show early."""
        for source in (getattr(self.settings, role) for role in roles):
            if is_users_code(source):
                import_object(source)
        for purifier in self.purifier_sources.values():
            purifier.trained  # noqa: B018  # It is read on first use.

    def _add_part(self, role: Role, built: Any, size: int | None = None) -> None:
        size = size_to_scale_to(self.models[role], built, self.source) if self.scales else size
        self.parts.append(Part(self.models[role].source, built, role, size))

    @doing("Loading the classifier")
    def open_classifier(self, kernels: Kernels, *, may_be_random: bool) -> None:
        """Read and build the classifier. Unless it `may_be_random`, the later checks refuse a random classifier."""
        self.models["classifier"] = _open_model("classifier", self.settings)
        built = as_classifier(self.models["classifier"], "float32", kernels)
        self._add_part("classifier", ready_for_keys(built) if may_be_random else built)

    def fit_source_to_classifier(self) -> None:
        """Apply the classifier's crop and its numbering of the classes to the source."""
        model, part, classes = self.models["classifier"], self.parts[0], 0
        if self.source.class_names:
            check_size(model, part.function, part.sides_on(self.source), self.source.name)
            classes = count_classes(model, part.function, part.sides_on(self.source))
        stored, begun = self.stored, None
        if stored:
            begun = Begun(stored["inputs"]["data"]["sha256"], bool(stored["settings"].get("class_order")))
        self.fitted = fitted_to(model, classes, self.source, self.settings.class_order, begun)
        self.source = self.fitted.source

    @doing("Loading the score model")
    def open_score(self, kernels: Mapping[str, Kernels]) -> None:
        """Read the score model, and build it in each precision that `kernels` has."""
        model = self.models["score"] = _open_model("score", self.settings)
        self.scores = {precision: as_score(model, precision, own) for precision, own in kernels.items()}
        for size in {chain.options.scaled_size for chain in self.chains} or {None}:
            self._add_part("score", self.score, size)

    @doing("Building the purifiers")
    def build_purifiers(self, kernels: Kernels) -> None:
        """Build the purifiers, and give grey images the channels that they and the models agree on."""
        self.purifiers = {label: source.build(self.score, kernels) for label, source in self.purifier_sources.items()}
        parts = [*self.parts, *(Part(label, purify, "purifier") for label, purify in self.purifiers.items())]
        self.data, self.repeated_for = with_agreed_channels(self.data, parts)
        for label, source in self.purifier_sources.items():
            if isinstance(source.options, ADBMOptions) and self.settings.score.name.lower() in MODELS:
                warn_of_input(
                    f"The score model {self.settings.score} was not fine-tuned for ADBM, so the purifier {label} runs "
                    "only ADBM's sampler, and its results are not those of ADBM. Fine-tune the model with 'jaxpure "
                    "train adbm', and give the result as --score."
                )

    @doing("Checking the models")
    def check_models(self, *, has_callers_images: bool) -> None:
        """Refuse models that do not fit the images or their labels, and adapt the classifier to the images."""
        for part in self.parts:
            model, sides = self.models[part.role], part.sides_on(self.data)
            if not has_callers_images:
                check_size(model, part.function, sides, self.data.name)
            if part.role == "classifier":
                logits, self.classes = finish_classifier(model, part.function, (*sides, self.data.channels))
                self.logits = ScalingClassifier(logits, sides) if part.size else logits
            else:
                channels = check_score(model, part.function, (*sides, self.data.channels))
                for chain in self.chains:
                    chain.check_channels(channels)
        if self.fitted:
            check_labels(self.models["classifier"], self.classes, self.source, is_whole_source=not has_callers_images)

    @doing("Checking the purifiers")
    def finish_purifiers(self) -> None:
        """Check the purifiers, and adapt them to the images."""
        for label, source in self.purifier_sources.items():
            self.purifiers[label] = source.finish(self.purifiers[label], self.score, self.data.image_shape)

    @doing("Testing the guessed settings on the images")
    def contest_guesses(self) -> None:
        """Test the guessed settings of each model that is new to the run, including those inside a user's purifier."""
        known = self.stored["inputs"] if self.stored else ()
        for model in (model for model in self.models.values() if isinstance(model, Model) and model.assumed):
            _log.info("%s", assumptions_message(model, model.source))
        if self.fitted and "classifier" not in known:
            classifier = self.models["classifier"]
            test = ClassifierTest(classifier.source, self.logits, self.classes, self.source, self.data.channels)
            built = self.parts[0].function
            if self.parts[0].size and isinstance(built, Classifier) and "image_size" in built.guessed:
                test.contest_scaling(built)
            contest_labels(test, self.fitted, self.settings.class_order, self.settings.first_label)
            contest_normalisation(test, classifier, built)
        if self.score and "score" not in known:
            contest_scores(self.models["score"].source, self.score, self.data)
        for label, source in self.purifier_sources.items():
            if not (source.options.diffuses or f"purifier {label}" in known):
                contest_scores(f"The score model of {label}", self.purifiers[label], self.data)
