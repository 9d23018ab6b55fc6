"""Purifying image files, and classifying the images before and after purification."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt8

from jaxpure.activity import doing
from jaxpure.contracts.outputs import require_finite
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.devices.memory import default_batch, equal_parts, fitting_batch, halvings, with_first_that_fits
from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.inputs.class_names import class_names
from jaxpure.inputs.opening import open_inputs
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.inputs.settings import InputSettings
from jaxpure.inputs.unused import taken_by_none
from jaxpure.models.adapters import predict_all
from jaxpure.pictures.files import Pictures, outputs_by_input, read_pictures
from jaxpure.pictures.settings import PurifySettings
from jaxpure.protocols import Keys, Progress, Purify, Role
from jaxpure.purifiers.dual_path import DualPath, Round
from jaxpure.runs.job import Begin

_log = logging.getLogger("jaxpure")
_purified = Sharded(lambda purify, keys, x: purify(keys, x), (None, 0, 0), 0)


class PurifiedPictures(NamedTuple):
    """The result of purifying image files.

    `classes` holds the predictions before and after purification, if there is a classifier. `rounds` traces the first
    image through the rounds of `dual-path`, if that is the purifier.
    """

    pictures: Pictures
    purified: UInt8[np.ndarray, "n h w c"]
    classes: Int[np.ndarray, "2 n"] | None
    rounds: Round | None
    class_names: tuple[str, ...] | None

    def class_text(self, label: int) -> str:
        """Return the name of the class if it is known, and otherwise its number as text."""
        return self.class_names[label] if self.class_names else f"class {label}"


def noise_ids(pixels: UInt8[np.ndarray, "n h w c"]) -> np.ndarray:
    """Derive each image's noise id from its pixels, so that its noise does not depend on the other input files."""
    return np.array([zlib.crc32(picture.tobytes()) >> 1 for picture in pixels])


@doing("Purifying the images", compiles="the purifier")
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
            message = "Purifying {} gave NaN or infinite values. Try --precision float32."
            require_finite(purified, (pictures.paths[row] for row in rows), message.format)
            results[rows] = to_bytes(purified)
            done(int(rows[-1]) + 1 - finished)
            finished = int(rows[-1]) + 1

    with_first_that_fits(purify_rest, halvings(batch or fitting_batch(needed, default_batch(max(results.shape[1:3])))))
    return results


def _announce(pictures: Pictures, settings: PurifySettings, unused: set[str]) -> None:
    count, height, width, _ = pictures.pixels.shape
    scaled = ", cropped to the centre square and scaled" if settings.resize else ""
    subject = "1 image" if count == 1 else f"{count:,} images"
    _log.warning("%s will be written at %dx%d pixels%s.", subject, width, height, scaled)
    defaults = vars(PurifySettings())
    if flags := [name for name, value in vars(settings).items() if name in unused and value != defaults[name]]:
        _log.warning(
            "These flags have no effect in this command: %s.",
            ", ".join(f"--{name.replace('_', '-')}" for name in flags),
        )


@doing("Running the models on the images")
def purify_pictures(paths: Sequence[Path], out: Path, settings: PurifySettings, begin: Begin) -> PurifiedPictures:
    """Purify the images in the given files and folders. The results are named for `out`, but nothing is written."""
    outputs = outputs_by_input(paths, out)
    gathered: list[Pictures] = []

    def read(size: int | None) -> Dataset:
        gathered.append(read_pictures(outputs, size, settings.resize))
        return Dataset.from_arrays("The input", gathered[0].pixels)

    source = open_purifier(settings.purifier, settings.purifier_defaults, settings.in_torch)
    roles: list[Role] = ["classifier"] if settings.classifier else []
    inputs = open_inputs(
        InputSettings.taken_from(vars(settings)), roles, [source], works={"chains": "chains"}, images=read
    )
    inputs.warn_of_strides()
    pictures, purify = gathered[0]._replace(pixels=inputs.data.images), inputs.purifiers[source.named.label]
    classes, rounds, names = None, None, None
    if roles:
        before = predict_all(inputs.logits, inputs.data.floats(), pictures.paths)
    _announce(pictures, settings, inputs.unused | taken_by_none([source.options], settings.purifier_defaults))

    purified = _in_batches(purify, pictures, settings.seed, settings.batch, begin(len(pictures.paths)))
    if roles:
        after = predict_all(
            inputs.logits, purified / np.float32(255), (f"{path}, purified," for path in pictures.paths)
        )
        classes, names = np.stack([before, after]), class_names(inputs.models["classifier"])
    if isinstance(purify, DualPath):
        keys = image_keys(settings.seed, noise_ids(pictures.pixels[:1]))
        rounds = jax.device_get(jax.jit(DualPath.trace)(purify, keys, inputs.data[:1].floats())[0])
    return PurifiedPictures(pictures, purified, classes, rounds, names)
