"""Downloading models from the Hugging Face hub. Only settings and weights are downloaded, and never code."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxpure.activity import doing
from jaxpure.checkpoints.pipelines import refuse_latent
from jaxpure.errors import InputError, RunError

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
    """Whether the name has the form "owner/model" and does not look like a path, even a mistyped one."""
    looks_like_a_path = os.path.exists(name.partition("/")[0]) or name.lower().endswith(_FILE_SUFFIXES)
    return bool(_ID.fullmatch(name)) and not looks_like_a_path


@doing("Downloading from huggingface.co")
def _snapshot(
    repository: str,
    names: Sequence[str],
    failure: Callable[[str], Exception],
    revision: str | None = None,
    *,
    quietly: bool = True,
) -> Path:
    """Download the files that match `names`, and return their folder. `failure` makes the error from its cause."""
    import huggingface_hub.utils

    if hides_bars := quietly and not huggingface_hub.utils.are_progress_bars_disabled():
        huggingface_hub.utils.disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(names)))
    # The hub library's HTTP client, and so the types of its errors, depend on its version.
    except Exception as error:
        raise failure(type(error).__name__) from None
    finally:
        if hides_bars:
            huggingface_hub.utils.enable_progress_bars()


def _has_files(folder: Path, patterns: Sequence[str]) -> bool:
    return any(path for pattern in patterns for path in folder.glob(pattern))


def download(repository: str) -> tuple[Path, dict[str, str]]:
    """Return the folder with a hub id's settings and weights, and the revision that they came from."""

    def failure(cause: str) -> InputError:
        return InputError(
            f"{repository} is not a file, a folder or the name of a built-in model, and could not be downloaded from "
            f"huggingface.co ({cause}). If it is a model on that site, download its files into a folder and give that "
            "folder instead."
        )

    folder = _snapshot(repository, _SETTINGS, failure)
    if not any((folder / name).is_file() for name in ("config.json", "unet/config.json")):
        raise InputError(
            f"{repository} on huggingface.co is not a timm, transformers or diffusers model: it does not have a "
            "config.json or a unet/config.json."
        )
    refuse_latent(repository, folder)
    inside = "" if (folder / "config.json").is_file() else "unet/"
    for weights in (_SAFETENSORS, _PICKLES):
        names = [inside + name for name in weights]
        _snapshot(repository, names, failure, folder.name, quietly=_has_files(folder, names))
        if _has_files(folder, names):
            break
    return folder, {"repository": repository, "revision": folder.name}


def registered_weights(repository: str, weights: str, advice: str = "") -> Path:
    """The path of a registered model's weights, beside its config.json. Cached files need no network request.

    `advice` replaces the default advice in the error that is raised if the download fails.
    """
    import huggingface_hub

    def failure(cause: str) -> RunError:
        by_hand = f"Download its config.json and {weights} into a folder, and give that folder as the model."
        return RunError(f"Could not download {repository} from huggingface.co ({cause}). {advice or by_hand}")

    names = ["config.json", weights]
    cached = [huggingface_hub.try_to_load_from_cache(repository, name) for name in names]
    if isinstance(cached[0], str) and isinstance(cached[1], str):
        return Path(cached[1])
    folder = _snapshot(repository, names, failure, quietly=False)
    if not all((folder / name).is_file() for name in names):  # Offline, the hub returns an incomplete cached folder.
        raise failure("LocalEntryNotFoundError")
    return folder / weights
