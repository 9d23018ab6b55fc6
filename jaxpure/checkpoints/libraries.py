"""Building a classifier from a folder with timm or transformers. Code in the folder itself is never run."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxpure.checkpoints.published_crops import processor_cropping, timm_cropping
from jaxpure.checkpoints.reading import MAX_BYTES
from jaxpure.errors import InputError, cause_of, refuse_oversized
from jaxpure.storage import files

_COLOUR = (51, 102, 204)


@dataclasses.dataclass(frozen=True)
class LibraryClassifier:
    """A `torch.nn.Module` that accepts normalised images, with the channels in BGR order if `reverses` is true."""

    module: Any
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    classes: list[str] | None
    cropping: dict[str, Any] | None
    reverses: bool = False


def library_of(folder: Path) -> str | None:
    """The library that saved the folder: "timm", "transformers" or None."""
    config = files.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return "timm" if "architecture" in config else "transformers" if "model_type" in config else None


def _timm(name: str, folder: Path, config: Mapping[str, Any]) -> LibraryClassifier:
    import timm

    if not timm.is_model(config["architecture"]):
        raise InputError(
            f"{name} has the architecture {config['architecture']}, which the installed timm {timm.__version__} does "
            "not provide."
        )
    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    saved = module.pretrained_cfg
    if not module.num_classes or module.num_classes != saved["num_classes"]:
        raise InputError(f"{name} does not have a trained classification head, so it cannot be a classifier.")
    names = saved.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(module)):
        imagenet = timm.data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(label).split(",")[0] for label in range(module.num_classes)]
    if isinstance(names, Mapping):
        names = [names.get(str(label), f"class {label}") for label in range(module.num_classes)]
    mean, std = tuple(saved["mean"]), tuple(saved["std"])
    return LibraryClassifier(module, mean, std, saved["input_size"][-1], names, timm_cropping(saved))


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Silence transformers, whose report on missing weights is replaced by jaxpure's own error."""
    log, level = transformers.logging, transformers.logging.get_verbosity()
    has_bars = log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


def _transformers(name: str, folder: Path, config: Mapping[str, Any]) -> LibraryClassifier:
    import transformers

    has_processor = (folder / "preprocessor_config.json").is_file()
    keys = config.keys() | (files.read_json(folder / "preprocessor_config.json") if has_processor else {}).keys()
    if keys & {"auto_map", "quantization_config"}:
        raise InputError(
            f"{name} needs code from outside transformers (it sets auto_map or quantization_config), and jaxpure does "
            "not run remote code."
        )
    with _quiet(transformers):
        local = {"local_files_only": True, "trust_remote_code": False}
        # A configuration could name an attention kernel to download.
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            folder, attn_implementation="eager", dtype="float32", output_loading_info=True, **local
        )
        if loading["missing_keys"]:
            raise InputError(
                f"{name} is not a trained classifier: its checkpoint lacks the weights "
                f"{', '.join(sorted(loading['missing_keys'])[:3])}."
            )
        if not has_processor:
            raise InputError(
                f"{name} does not have a preprocessor_config.json, which is needed for its normalisation and image "
                "size."
            )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **local)
    # Processors have many settings. Their combined effect is measured on images of one colour.
    mode, shown = ("L", _COLOUR[:1]) if config.get("num_channels") == 1 else ("RGB", _COLOUR)
    plain = [Image.new(mode, (64, 64), colour) for colour in ("black", "white", shown)]
    pixels = np.asarray(processor(plain, return_tensors="pt")["pixel_values"].numpy(), np.float64)
    black, white, colour = pixels[:, :, 0, 0]
    seen, std = 255 * (colour - black) / (white - black), 1 / (white - black)
    reverses = not np.allclose(seen, shown, atol=0.01)
    if reverses and not np.allclose(seen[::-1], shown, atol=0.01):
        raise InputError(
            f"The image processor of {name} is not supported, because it changes pixel values by more than a "
            "normalisation of each channel."
        )
    labels = module.config.id2label
    names = [labels[label].split(",")[0] for label in range(len(labels))]
    cropping = processor_cropping(processor.to_dict())
    return LibraryClassifier(module, tuple(-black * std), tuple(std), pixels.shape[-1], names, cropping, reverses)


def open_classifier(name: str, folder: Path) -> LibraryClassifier:
    """Load the classifier of a folder that timm or transformers saved. `name` is for messages."""
    library, config = library_of(folder), files.read_json(folder / "config.json")
    weights = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pth")]
    refuse_oversized(name, sum(path.stat().st_size for path in weights), MAX_BYTES)
    try:
        return (_timm if library == "timm" else _transformers)(name, folder, config)
    except InputError:
        raise
    except Exception as error:  # A library may raise anything on a folder that does not suit it.
        cause = cause_of(error)
        if isinstance(error, ImportError):
            raise InputError(f"{name} needs {library}: install jaxpure's '{library}' extra. ({cause})") from None
        raise InputError(f"{library} cannot load {name} as an image classifier. {cause}") from None
