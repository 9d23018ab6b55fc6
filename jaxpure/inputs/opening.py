"""The one way from a job's settings to its precisions, kernels, data, models, purifiers and identities."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jaxpure.checkpoints.loading import CLASSIFIER_OVERRIDES, SCORE_OVERRIDES
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.devices.memory import default_batch
from jaxpure.inputs.checks import check_labels, check_score, check_size, finish_classifier
from jaxpure.inputs.grey import Part, with_agreed_channels
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.inputs.models import as_classifier, as_score, open_source
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.settings import InputSettings
from jaxpure.inputs.unused import unused_with
from jaxpure.inputs.user_functions import Opened
from jaxpure.kernels.choice import Kernels
from jaxpure.protocols import HasImageSize, Logits, Purify, Role, Score
from jaxpure.purifiers.diffusion import warned_of_stride

ReadImages = Callable[[int | None], Dataset]
"""Reads unlabelled images, given the size that the models take if they tell one."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Checked pytrees that take the images of `data` as they are. `data` is selected from the whole `source`.

    `precisions` is by kind of work, `kernels` and `scores` by precision, and `purifiers` by label. `repeated_for` names
    the parts for which the channel of grey images is repeated.
    """

    source: Dataset
    data: Dataset
    precisions: dict[str, str]
    kernels: dict[str, Kernels]
    models: dict[Role, Opened]
    purifier_sources: Sequence[PurifierSource]
    scores: dict[str, Score]
    purifiers: dict[str, Purify]
    logits: Any
    classes: int
    repeated_for: list[str]
    batch: int

    @property
    def unused(self) -> set[str]:
        """The names of the settings that do nothing with these models."""
        return unused_with(self.models, self.purifier_sources)

    def identities(self, gradients: Gradients) -> dict[str, dict[str, Any]]:
        """What must stay the same in the models and the data, for a folder's work to go on."""
        models = {
            role: identity_of(model, role, self.data.image_size, gradients) for role, model in self.models.items()
        }
        return {**models, "data": {"sha256": self.source.digest(), "channels": self.data.channels}}  # type: ignore[dict-item]

    def warn_of_strides(self) -> None:
        """Warn of each built-in chain whose steps are too long for its sampler. `blocks.chain` warns by itself."""
        for source in self.purifier_sources:
            if not source.imported:
                warned_of_stride(self.purifiers[source.named.label])


def _open_model(role: Role, settings: InputSettings) -> Opened:
    flags = ("image_size", "ema", "in_torch", *(SCORE_OVERRIDES if role == "score" else CLASSIFIER_OVERRIDES))
    return open_source(getattr(settings, role), **{flag: getattr(settings, flag) for flag in flags})


def _size_taken_by(parts: Sequence[Part]) -> int | None:
    """The score's image size, unless the images are scaled for it, and otherwise the classifier's."""
    unscaled = (part.function for part in reversed(parts) if part.size is None)
    return next((model.image_size for model in unscaled if isinstance(model, HasImageSize) and model.image_size), None)


def open_inputs(
    settings: InputSettings,
    roles: Collection[Role],
    purifiers: Sequence[PurifierSource] = (),
    *,
    works: Mapping[str, str] = {},
    stored: Mapping[str, Any] | None = None,
    images: Dataset | ReadImages | None = None,
) -> Inputs:
    """Load the models of those `roles`, and the score if a purifier needs it, and check them against the images.

    `works` has the score's kinds of work, each under the key by which a run stores its precision. A run keeps the
    precisions and kernels of its `stored` description. The `images` are by default those that the settings select. A
    caller's own `Dataset` may have any size that the networks can take, and any few of the classes.
    """
    precisions = {key: resolve(settings.precision, work, jax.default_backend()) for key, work in works.items()}
    precisions |= (stored or {}).get("precision", {})
    kernels = kernels_by_precision(precisions.values(), stored or {})
    if images is None:
        source = load_data(
            settings.data.source, "test", settings.crop, settings.labels, settings.label_column, settings.first_label
        )
        data = settings.select_images(source)

    chains = [purifier for purifier in purifiers if purifier.options.diffuses]
    models: dict[Role, Opened] = {}
    scores: dict[str, Score] = {}
    logits: Logits | None = None
    parts, score, classes = [], None, 0
    if "classifier" in roles:
        models["classifier"] = _open_model("classifier", settings)
        logits = as_classifier(models["classifier"], "float32", kernels["float32"])
        parts.append(Part(models["classifier"].source, logits, "classifier"))
    if chains or "score" in roles:
        models["score"] = _open_model("score", settings)
        needed = dict.fromkeys(precisions[key] for key in works)
        scores = {precision: as_score(models["score"], precision, kernels[precision]) for precision in needed}
        score = scores.get("float32", next(iter(scores.values())))
        scaled_sizes = {chain.options.scaled_size for chain in chains} or {None}
        parts += [Part(models["score"].source, score, "score", size) for size in scaled_sizes]
    if images is not None:
        source = data = images if isinstance(images, Dataset) else images(_size_taken_by(parts))

    built = {purifier.named.label: purifier.build(score, kernels["float32"]) for purifier in purifiers}
    data, repeated_for = with_agreed_channels(data, [*parts, *(Part(*item, "purifier") for item in built.items())])
    for _, function, role, size in parts:
        side = size or data.image_size
        if not isinstance(images, Dataset):
            check_size(models[role], function, side, data.name)
        if role == "classifier":
            logits, classes = finish_classifier(models[role], function, data.image_shape)
            if not callable(images):
                check_labels(models[role], classes, source, is_whole_source=images is None)
        else:
            channels = check_score(models[role], function, (side, side, data.channels))
            for chain in chains:
                chain.check_channels(channels)
    for purifier in purifiers:
        label = purifier.named.label
        built[label] = purifier.finish(built[label], score, data.image_shape)

    batch = settings.batch or default_batch(max([data.image_size, *(part.size or 0 for part in parts)]))
    return Inputs(
        source, data, precisions, kernels, models, purifiers, scores, built, logits, classes, repeated_for, batch
    )
