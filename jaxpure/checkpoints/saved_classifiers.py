"""Reading the configuration of a timm or transformers folder, without importing either library.

Keys and shapes do not identify these libraries' models: timm's `resnetblur50` has the same keys and shapes as
`resnet50`.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpure.checkpoints.libraries import library_of
from jaxpure.checkpoints.published_crops import processor_cropping, timm_cropping
from jaxpure.errors import InputError
from jaxpure.storage import files

LIBRARY_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
"""The files that timm looks for, in its order. transformers looks for the first two."""
_LIBRARY_KEYS = {"pretrained_cfg", "num_features", "architectures", "transformers_version", "auto_map"}
_TIMM_RESNET_KEY, _SWIN_KEY = "layer4.0.conv3.weight", "swinv2.layernorm.weight"
_PLAIN_RESNETS = ("resnet26", "resnet50", "resnet101", "resnet152", "resnet200")
_HARMLESS_ARGUMENTS = {
    *("num_classes", "in_chans", "layers", "channels"),  # These are inferred from the shapes.
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),  # These affect only training.
}
_VIT_PROCESSORS = (None, "ViTImageProcessor", "ViTImageProcessorFast", "ViTFeatureExtractor")


class SavedClassifier(NamedTuple):
    """What a library's folder records about a classifier.

    `config` is the content of `config.json`, and `settings` has the `mean`, `std` and `image_size` that the folder
    states. `classes` gives the class names, and `cropping` says how images are scaled and cropped.
    """

    config: dict[str, Any]
    settings: dict[str, Any]
    classes: Any
    cropping: dict[str, Any] | None


class _NoPortError(InputError):
    """Raised for a model that jaxpure has no port of. The message is a description of the model."""


def _is_saved_by_a_library(folder: Path) -> bool:
    """Whether a library certainly wrote config.json. A training script's own file may also have an "architecture"."""
    return bool(library_of(folder) and files.read_json(folder / "config.json").keys() & _LIBRARY_KEYS)


def library_folder(path: Path) -> Path | None:
    """The folder from which timm or transformers would load the model at `path` (a folder or a file), or None."""
    if path.is_dir():
        return path if library_of(path) else None
    first = next((name for name in LIBRARY_WEIGHTS if (path.parent / name).is_file()), None)
    return path.parent if path.name == first and _is_saved_by_a_library(path.parent) else None


def _timm(config: dict[str, Any]) -> SavedClassifier:
    architecture = str(config["architecture"])
    if re.sub(r"[\W_]", "", architecture.partition(".")[0].lower()) not in _PLAIN_RESNETS:
        raise _NoPortError(f"timm's {architecture}")
    arguments = {"global_pool": config.get("global_pool", "avg"), **(config.get("model_args") or {})}
    for key, value in arguments.items():
        if key not in _HARMLESS_ARGUMENTS and (key, value) != ("global_pool", "avg"):
            raise _NoPortError(f"timm's {architecture} with {key} = {value!r}")
    saved = config.get("pretrained_cfg", config)  # timm once wrote these keys at the top level.
    settings: dict[str, Any] = {key: tuple(map(float, saved[key])) for key in ("mean", "std") if key in saved}
    if "input_size" in saved:
        settings["image_size"] = int(np.ravel(saved["input_size"])[-1])
    names = config.get("label_names") or saved.get("label_names") or saved.get("labels")
    is_imagenet = config.get("num_classes", saved.get("num_classes")) == 1000
    return SavedClassifier(config, settings, names or ("imagenet" if is_imagenet else None), timm_cropping(saved))


def _processor_settings(processor: Mapping[str, Any], image_size: int) -> dict[str, Any]:
    """The mean and std, for images in [0, 1], that are equivalent to ViT's image processor with its defaults."""
    kind = processor.get("image_processor_type", processor.get("feature_extractor_type"))
    if kind not in _VIT_PROCESSORS or "auto_map" in processor:
        raise _NoPortError(f"a SwinV2 with the image processor {kind}")
    size = processor.get("size", 224) if processor.get("do_resize", True) else image_size
    if size not in (image_size, {"height": image_size, "width": image_size}) or processor.get("do_center_crop"):
        raise _NoPortError(
            f"a SwinV2 for images of size {image_size}, with an image processor that crops them or resizes them to "
            "another size"
        )
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = processor.get("image_mean", 0.5), processor.get("image_std", 0.5)
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    return {
        key: tuple(float(each) / scale for each in np.ravel(value)) for key, value in (("mean", mean), ("std", std))
    }


def _transformers(config: dict[str, Any], folder: Path) -> SavedClassifier:
    if config.get("model_type", "swinv2") != "swinv2":
        raise _NoPortError(f"transformers' {config['model_type']}")
    if foreign := config.keys() & {"auto_map", "quantization_config"}:
        raise _NoPortError(f"a SwinV2 with {min(foreign)}")
    processor = folder / "preprocessor_config.json"
    size = config.get("image_size", 224)
    settings, cropping = {}, None
    if processor.is_file():
        saved = files.read_json(processor)
        settings, cropping = _processor_settings(saved, size), processor_cropping({"size": size} | saved)
    return SavedClassifier(config | {"image_size": int(size)}, settings, config.get("id2label"), cropping)


def saved_classifier(weights: Path, keys: Collection[str] = ()) -> SavedClassifier | None:
    """The configuration that describes the weights, if there is one beside them.

    A library's configuration describes the files that the library loads, and any other file with the `keys` of the
    library's ResNet or SwinV2. A model that jaxpure has no port of raises an `InputError`.
    """
    folder = weights.parent
    if not (folder / "config.json").is_file():
        return None
    is_theirs = weights.name in LIBRARY_WEIGHTS and _is_saved_by_a_library(folder)
    is_timms = (is_theirs or _TIMM_RESNET_KEY in keys) and library_of(folder) == "timm"
    if not (is_theirs or is_timms or _SWIN_KEY in keys):
        return None
    config = files.read_json(folder / "config.json")
    try:
        return _timm(config) if is_timms else _transformers(config, folder)
    except _NoPortError as model:
        raise InputError(
            f"According to the config.json beside it, {weights} is {model}. jaxpure does not have a port of this "
            f"model, so it cannot convert the file or load it on its own. Give --classifier {folder} to load the "
            "whole folder. If that config.json describes a different model, move the file to another folder."
        ) from None
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The configuration beside {weights} has an invalid value ({error}).") from None


def class_origin(names: Any, classes: int) -> dict[str, Any]:
    """The `classes` entry of a model's origin, if `names` is a data set's name or has a name for each class."""
    if isinstance(names, Mapping) and names.keys() == set(map(str, range(classes))):
        names = [names[str(label)] for label in range(classes)]
    if isinstance(names, list) and len(names) == classes:
        return {"classes": list(map(str, names))}
    return {"classes": names} if (names, classes) == ("imagenet", 1000) else {}
