"""Models by their id on the Hugging Face hub. Only settings and weights are downloaded, and never code."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxpure.errors import InputError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".safetensors", ".pkl", ".npz", ".py")
_SETTINGS = [
    "config.json",
    "preprocessor_config.json",
    "scheduler_config.json",
    "unet/config.json",
    "scheduler/scheduler_config.json",
    "model_index.json",
]
_SAFETENSORS = ["model.safetensors*", "model-*.safetensors", "diffusion_pytorch_model.safetensors"]
_PICKLES = ["pytorch_model.bin", "diffusion_pytorch_model.bin"]


def is_hub_id(name: str) -> bool:
    """Whether the name has the form "owner/model", and is no path, nor a mistyped one."""
    looks_like_a_path = os.path.exists(name.partition("/")[0]) or name.lower().endswith(_FILE_SUFFIXES)
    return bool(_ID.fullmatch(name)) and not looks_like_a_path


def _snapshot(repository: str, names: Sequence[str], revision: str | None = None, *, quietly: bool = True) -> Path:
    import huggingface_hub.utils

    if hides_bars := quietly and not huggingface_hub.utils.are_progress_bars_disabled():
        huggingface_hub.utils.disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(names)))
    # Which HTTP client it has, and so whose errors come through, depends on its version.
    except Exception as error:
        raise InputError(
            f"{repository} is no file, folder or registered model, and could not be downloaded from huggingface.co "
            f"({type(error).__name__}). If it is a model there, put its files in a folder, and give that folder."
        ) from None
    finally:
        if hides_bars:
            huggingface_hub.utils.enable_progress_bars()


def _holds(folder: Path, patterns: Sequence[str]) -> bool:
    return any(path for pattern in patterns for path in folder.glob(pattern))


def download(repository: str) -> tuple[Path, dict[str, str]]:
    """The folder of its settings and weights, and the revision that they came from."""
    folder = _snapshot(repository, _SETTINGS)
    if not any((folder / name).is_file() for name in ("config.json", "unet/config.json")):
        raise InputError(f"{repository} on huggingface.co is no timm, transformers or diffusers model.")
    inside = "" if (folder / "config.json").is_file() else "unet/"
    for weights in (_SAFETENSORS, _PICKLES):
        names = [inside + name for name in weights]
        _snapshot(repository, names, folder.name, quietly=_holds(folder, names))
        if _holds(folder, names):
            break
    return folder, {"repository": repository, "revision": folder.name}
