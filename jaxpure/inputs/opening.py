"""Opening a job's inputs from its settings: its precisions, kernels, data, models, purifiers and identities."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jaxpure.activity import doing
from jaxpure.data.dataset import Dataset
from jaxpure.devices.memory import default_batch
from jaxpure.input_warnings import collecting_input_warnings
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.kernels import kernels_by_precision
from jaxpure.inputs.opening_steps import Opening
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.settings import InputSettings
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.unused import unused_with
from jaxpure.inputs.user_functions import Opened
from jaxpure.kernels.choice import Kernels
from jaxpure.protocols import Purify, Role, Score, Sides
from jaxpure.purifiers.diffusion import warned_of_stride

_ROLES: tuple[Role, ...] = ("classifier", "score")

ReadImages = Callable[[int | None], Dataset]
"""A function that reads unlabelled images, given the size that the models expect, or None if that is unknown."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A job's checked models and purifiers, as pytrees that accept the images of `data` without conversion.

    `data` is selected from the whole `source`. `precisions` is keyed by kind of work, `kernels` and `scores` by
    precision, and `purifiers` by label. `repeated_for` names the parts for which the channel of grey images is
    repeated. `sides` holds the height and width of the images, or those that each model expects if the job scales its
    images. `warnings` must be shown with the results.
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
    sides: dict[Role, Sides]
    batch: int
    warnings: list[str]

    @property
    def unused(self) -> set[str]:
        """The names of the settings that have no effect with these models."""
        return unused_with(self.models, self.purifier_sources)

    @doing("Identifying the models and the images")
    def identities(self, gradients: Gradients) -> dict[str, dict[str, Any]]:
        """The identities of the models and the data, which must not change when a run resumes."""
        models = {role: identity_of(model, role, self.sides[role], gradients) for role, model in self.models.items()}
        return {**models, "data": {"sha256": self.source.digest(), "channels": self.data.channels}}  # type: ignore[dict-item]

    def warn_of_strides(self) -> None:
        """Warn of each built-in chain whose stride is too long for its sampler. `blocks.chain` has its own warning."""
        for source in self.purifier_sources:
            if not source.imported:
                warned_of_stride(self.purifiers[source.named.label])


@doing("Opening the images and the models")
def open_inputs(
    settings: InputSettings,
    roles: Collection[Role],
    purifiers: Sequence[PurifierSource] = (),
    *,
    works: Mapping[str, str] = {},
    stored: Mapping[str, Any] | None = None,
    images: Dataset | ReadImages | None = None,
    scales: bool = False,
    takes_random_classifier: bool = False,
    check_selection: Callable[[Dataset], None] = lambda selected: None,
) -> Inputs:
    """Load the models of those `roles`, and the score if a purifier needs it, and check them against the images.

    `works` maps each key under which a run stores a precision to the score's kind of work. A resumed run keeps the
    precisions and kernels of its `stored` description, and its guessed settings are not tested again. By default, the
    `images` are those that the settings select. A caller's own `Dataset` may have any image size that the networks
    accept, and may cover only some of the classes. A job that `scales` its images accepts models of any input size.
    `takes_random_classifier` may be set only by a job that gives the classifier fresh keys.

    Every check that does not need a model is made before the first model is loaded. `check_selection` is one more such
    check, of the selected images.
    """
    precisions = {key: resolve(settings.precision, work, jax.default_backend()) for key, work in works.items()}
    precisions |= (stored or {}).get("precision", {})
    kernels = kernels_by_precision(precisions.values(), stored or {})
    job = Opening(settings, purifiers, stored, scales)
    loaded = [role for role in _ROLES if role in roles or (role == "score" and job.chains)]
    with collecting_input_warnings() as warnings:
        job.check_flags(loaded)
        if images is None:
            job.load_source(needs_labels="classifier" in roles)
            check_selection(job.trial_selection(needs_labels="classifier" in roles))
        elif isinstance(images, Dataset):
            job.source = images
        job.open_own_parts(loaded)
        if "classifier" in roles:
            job.open_classifier(kernels["float32"], may_be_random=takes_random_classifier)
            if not callable(images):
                job.fit_source_to_classifier()
        if images is None:
            job.data = settings.select_images(job.source)
        if job.chains or "score" in roles:
            job.open_score({precisions[key]: kernels[precisions[key]] for key in works})
            if isinstance(model := job.models["score"], TorchModel) and (own := model.own_precision) and job.score:
                precisions = dict.fromkeys(works, own) | (stored or {}).get("precision", {})
                job.scores = dict.fromkeys(precisions.values(), job.score)
        if images is not None:
            job.source = job.data = images(job.size_taken) if callable(images) else job.source

        job.build_purifiers(kernels["float32"])
        job.check_models(has_callers_images=isinstance(images, Dataset))
        job.finish_purifiers()
        job.contest_guesses()

    return Inputs(
        source=job.source,
        data=job.data,
        precisions=precisions,
        kernels=kernels,
        models=job.models,
        purifier_sources=purifiers,
        scores=job.scores,
        purifiers=job.purifiers,
        logits=job.logits,
        classes=job.classes,
        repeated_for=job.repeated_for,
        sides={part.role: part.sides_on(job.data) if scales else job.data.sides for part in job.parts},
        batch=settings.batch or default_batch(max([job.data.image_size, *(part.size or 0 for part in job.parts)])),
        warnings=warnings,
    )
