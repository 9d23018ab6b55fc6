"""A job's models and images, loaded and checked against each other before any work."""

from collections.abc import Iterable, Mapping

from jaxpure.checkpoints.model import Model
from jaxpure.contracts import outputs
from jaxpure.contracts.channels import GREY, channels_needed, taking
from jaxpure.contracts.outputs import Shape
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.inputs.grey import Part
from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.settings import Inputs
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened, UserFunction
from jaxpure.protocols import HasImageSize, Logits, Score


def open_data(settings: Inputs, images: int, *, by_class: bool = False) -> tuple[Dataset, Dataset]:
    """The whole source that the settings name, and so many images of it."""
    whole = load_data(settings.data, size=settings.crop, labels=settings.labels)
    return whole, whole.select(images, settings.offset, settings.subset_seed, settings.classes, by_class=by_class)


def _check_size(model: Opened, built: object, size: int, images: str) -> None:
    if isinstance(built, HasImageSize) and built.image_size not in (None, size):
        size_is_assumed = "image_size" in model.assumed if isinstance(model, Model) else isinstance(model, TorchModel)
        hint = " If it was trained at that size, give --image-size." if size_is_assumed else ""
        raise InputError(
            f"{images} has {size}x{size} images, but {model.source} takes {built.image_size}x{built.image_size}.{hint}"
        )


def check_score(model: Opened, score: Score, shape: Shape, images: str) -> None:
    """Refuse a score that does not return an array like its input. `images` is what messages call them."""
    _check_size(model, score, shape[0], images)
    if shape[2] == GREY:  # A purifier repeats them for a colour score.
        shape = (*shape[:2], channels_needed(model.source, score, "score", shape[:2]) or GREY)
    outputs.check_score(model.source, score, shape, thoroughly=isinstance(model, UserFunction))


def count_classes(model: Opened, logits: Logits, shape: Shape, images: str) -> int:
    """The classifier's classes, refusing images of a size that it does not take."""
    _check_size(model, logits, shape[0], images)
    logits = taking(model.source, logits, "classifier", shape)
    if isinstance(model, Model):
        return outputs.classes_in(model.source, logits, (1, *shape))
    return outputs.count_classes(model.source, logits, shape)


def check_classifier(model: Opened, logits: Logits, data: Dataset, channels: int) -> int:
    """Its classes, refusing labels that it has no class for, or that span far fewer classes than it has."""
    classes = count_classes(model, logits, (*data.image_shape[:2], channels), data.name)
    top = int(data.require_labels().max())
    # With ten images per class to draw from, labels that all miss the upper half are of another data set.
    misses_upper_half = len(data) >= 10 * classes and 2 * (top + 1) < classes
    if top >= classes or misses_upper_half:
        raise InputError(f"{data.name} has labels up to {top}, but {model.source} has {classes} classes.")
    return classes


def check_purifier(
    purifier: PurifierSource, model: Opened | None, score: Score | None, shape: Shape, images: str
) -> None:
    """Refuse images of a size that a purifier's networks do not take. `score` is built from `model`."""
    size = shape[0]
    if purifier.imported:
        own = purifier.imported.build("purifier")
        outputs.check_purifier(purifier.name, taking(purifier.name, own, "purifier", shape), shape)
    if purifier.options.diffuses:
        assert model is not None and score is not None
        sides = (purifier.options.scaled_size or size,) * 2
        check_score(model, score, (*sides, shape[2]), images)
        if purifier.trained and shape[2] == GREY:
            purifier.check_channels(channels_needed(model.source, score, "score", sides))
    if purifier.trained and purifier.trained.role == "ebm":
        trained = purifier.trained.network.config.image_size
        if size != trained:
            raise InputError(f"{images} has {size}x{size} images, but the energy was trained on {trained}x{trained}.")


def named_parts(
    models: Mapping[str, Opened], logits: Logits | None, score: Score | None, purifiers: Iterable[PurifierSource]
) -> list[Part]:
    """The classifier if there is one, and the score at each size at which the purifiers ask it."""
    parts = [Part(models["classifier"].source, logits, "classifier")] if logits is not None else []
    sizes = {purifier.options.scaled_size for purifier in purifiers if purifier.options.diffuses}
    return parts + [Part(models["score"].source, score, "score", size) for size in sizes if score is not None]
