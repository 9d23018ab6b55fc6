"""Purifying picture files, and classifying them before and after."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt8

from jaxpure.checkpoints.loading import as_classifier, as_score, open_named
from jaxpure.contracts.channels import taking
from jaxpure.data.dataset import with_channels
from jaxpure.data.pictures import to_bytes
from jaxpure.devices.memory import equal_parts, fitting_batch, halvings, with_first_that_fits
from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import RunError
from jaxpure.inputs.checks import check_purifier, count_classes, named_parts
from jaxpure.inputs.class_names import class_names
from jaxpure.inputs.grey import agreed_channels, purifier_parts
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.inputs.unused import taken_by_none, unused_with
from jaxpure.models.adapters import predict_all
from jaxpure.pictures.files import Pictures, gather
from jaxpure.pictures.settings import PurifySettings
from jaxpure.protocols import HasImageSize, Keys, Progress, Purify
from jaxpure.purifiers.dual_path import DualPath, Round
from jaxpure.runs.devices import default_batch
from jaxpure.runs.job import Begin

_log = logging.getLogger("jaxpure")
_purified = Sharded(lambda purify, keys, x: purify(keys, x), (None, 0, 0), 0)


class PurifiedPictures(NamedTuple):
    """`classes` are those before and after, if there is a classifier. `rounds` are the dual path's on the first."""

    pictures: Pictures
    purified: UInt8[np.ndarray, "n size size c"]
    classes: Int[np.ndarray, "2 n"] | None
    rounds: Round | None
    class_names: tuple[str, ...] | None

    def class_text(self, label: int) -> str:
        """The class's name if it is known."""
        return self.class_names[label] if self.class_names else f"class {label}"


def noise_ids(pixels: UInt8[np.ndarray, "n size size c"]) -> np.ndarray:
    """An image's noise follows from its own pixels, not from what other files were given."""
    return np.array([zlib.crc32(picture.tobytes()) >> 1 for picture in pixels])


def _in_batches(purify: Purify, pictures: Pictures, seed: int, batch: int | None, done: Progress) -> np.ndarray:
    ids, purify, devices = noise_ids(pictures.pixels), replicated(purify), jax.local_device_count()
    results, finished = np.empty_like(pictures.pixels), 0

    def arguments(rows: np.ndarray) -> tuple[Purify, Keys, np.ndarray]:
        return purify, image_keys(seed, ids[rows]), pictures.pixels[rows] / np.float32(255)

    def needed(batch: int) -> int:
        return _purified.memory(*arguments(equal_parts(range(len(ids)), batch * devices)[0]))

    def purify_rest(batch: int) -> None:
        nonlocal finished
        for rows in equal_parts(range(finished, len(ids)), batch * devices):
            purified = np.asarray(_purified(*arguments(rows)))
            for row in rows[~np.isfinite(purified).all((1, 2, 3))]:
                raise RunError(f"The purified {pictures.paths[row]} is not finite. Try --precision float32.")
            results[rows] = to_bytes(purified)
            done(int(rows[-1]) + 1 - finished)
            finished = int(rows[-1]) + 1

    with_first_that_fits(purify_rest, halvings(batch or fitting_batch(needed, default_batch(results.shape[1]))))
    return results


def _announce(pictures: Pictures, settings: PurifySettings, unused: set[str]) -> None:
    count, size = pictures.pixels.shape[:2]
    scaled = ", cropped to the centre square and scaled" if settings.resize else ""
    _log.warning(
        "%s back at %dx%d pixels%s.", "1 image comes" if count == 1 else f"{count:,} images come", size, size, scaled
    )
    defaults = vars(PurifySettings())
    if flags := [name for name, value in vars(settings).items() if name in unused and value != defaults[name]]:
        _log.warning("Unused in this command: %s.", ", ".join(f"--{name.replace('_', '-')}" for name in flags))


def purify_pictures(inputs: Sequence[Path], out: Path, settings: PurifySettings, begin: Begin) -> PurifiedPictures:
    """Purify files and folders whose results are to go to `out`. Nothing is written."""
    source = open_purifier(settings.purifier, settings.purifier_defaults, settings.in_torch)
    models, score, model_size = {}, None, None
    if source.options.diffuses:
        models["score"] = open_named("score", settings)
        score = as_score(models["score"], resolve(settings.precision, "chains", jax.default_backend()))
        if isinstance(score, HasImageSize) and not source.options.scaled_size:
            model_size = score.image_size
    logits, names = None, None
    if settings.classifier:
        models["classifier"] = classifier = open_named("classifier", settings)
        logits, names = as_classifier(classifier), class_names(classifier)
        model_size = model_size or (logits.image_size if isinstance(logits, HasImageSize) else None)
    pictures = gather(inputs, out, model_size, settings.resize)
    purify = source.build(score)
    parts = named_parts(models, logits, score, [source]) + purifier_parts({source.name: purify})
    channels = agreed_channels("The input", pictures.pixels, parts)
    pictures = pictures._replace(pixels=with_channels(pictures.pixels, channels))
    shape = pictures.pixels.shape[1:]
    check_purifier(source, models.get("score"), score, shape, "The input")
    if logits is not None:
        count_classes(classifier, logits, shape, "The input")
        logits = taking(classifier.source, logits, "classifier", shape)
        before = predict_all(logits, pictures.pixels / np.float32(255), pictures.paths)
    _announce(
        pictures, settings, unused_with(models, [source]) | taken_by_none([source.options], settings.purifier_defaults)
    )

    purify = taking(source.name, purify, "purifier", shape)
    purified = _in_batches(purify, pictures, settings.seed, settings.batch, begin(len(pictures.paths)))
    classes, rounds = None, None
    if logits is not None:
        after = predict_all(logits, purified / np.float32(255), (f"{path}, purified," for path in pictures.paths))
        classes = np.stack([before, after])
    if isinstance(purify, DualPath):
        first = pictures.pixels[:1]
        keys = image_keys(settings.seed, noise_ids(first))
        rounds = jax.device_get(jax.jit(DualPath.trace)(purify, keys, first / np.float32(255))[0])
    return PurifiedPictures(pictures, purified, classes, rounds, names)
