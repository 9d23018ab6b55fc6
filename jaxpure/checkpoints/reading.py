"""PyTorch and safetensors files as named NumPy arrays. No file can run code."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.errors import InputError, refuse_oversized

Tensors = dict[str, np.ndarray]

MAX_BYTES = 16 * 2**30
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_IGNORED = re.compile(r"sigmas|.*\.(num_batches_tracked|relative_coords_table|relative_position_index)|sub_block1\..*")


def read_tensors(path: Path) -> Tensors:
    """The weights that inference uses, as float32, without wrappers, prefixes and unused buffers."""
    with path.open("rb") as handle:
        start = handle.read(256)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Fetch them with 'git lfs pull'.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        raise InputError(f"{path} is a web page, not the weights. Download the file itself from that page.")
    # A safetensors file is an 8-byte length, then JSON; a pickle or a zip file has no brace there.
    is_safetensors = start[8:9] == b"{"
    tensors = _read_safetensors(path) if is_safetensors else _read_torch(path)
    tensors = {key: value for key, value in _unprefixed(tensors).items() if not _IGNORED.fullmatch(key)}
    return {key: np.asarray(value, np.float32) for key, value in tensors.items()}


def _read_safetensors(path: Path) -> dict[str, Any]:
    import safetensors.flax  # The NumPy reader has no bfloat16.

    refuse_oversized(path, path.stat().st_size, MAX_BYTES)
    try:
        return safetensors.flax.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is a truncated or damaged safetensors file ({error}). Download it again.") from None


def _read_torch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"Reading {path} needs PyTorch 2.10 or later: install jaxpure's 'torch' extra, or use a folder "
            "that 'jaxpure convert' wrote elsewhere."
        ) from None
    if torch.__version__ < "2.10":  # TorchVersion compares as a version, not as text.
        raise InputError(f"PyTorch {torch.__version__} cannot load a checkpoint safely. Install 2.10 or later.")

    # score_sde stores its learning rate as a NumPy scalar, under NumPy 1's module name or NumPy 2's.
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed += [np.dtype, *(type(np.dtype(name)) for name in ("float64", "float32", "int64"))]
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                refuse_oversized(path, sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
        refuse_oversized(path, path.stat().st_size, MAX_BYTES)
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # A cut-off pickle can raise nearly anything.
        called = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if called:
            raise InputError(
                f"{path} would run code ({called[1]}) when loaded, so it is refused. Save only its state_dict."
            ) from None
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path} is no zip file, and PyTorch {torch.__version__} does not read its old format safely. "
                "If the download is whole, run 'jaxpure convert' on it once with PyTorch 2.14 or earlier."
            ) from None
        raise InputError(f"{path} is truncated, or not a PyTorch or safetensors file. Download it again.") from error

    state = _inference_weights(path, content)
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, torch.Tensor):
            raise InputError(f"{path} holds no state dict: its entry {key!r} is not a named tensor.")
    return {key: value.detach().float().numpy() for key, value in state.items()}


def _inference_weights(path: Path, content: Any) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.")
    state = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not (isinstance(content.get("ema"), Mapping) and "shadow_params" in content["ema"]):
        return state
    # score_sde's moving average is a list without names, in the order of the parameters that train.
    state, shadows = _unprefixed(state), content["ema"]["shadow_params"]
    trained = [key for key in state if key not in ("sigmas", "all_modules.0.W")]
    if len(trained) != len(shadows):
        raise InputError(f"{path} has {len(shadows)} EMA tensors for the {len(trained)} parameters of its model.")
    return state | dict(zip(trained, shadows, strict=True))


def _unprefixed(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without what DataParallel, torch.compile and wrapper classes put before the keys."""
    return {re.sub(r"^((module|model|_orig_mod)\.)+", "", key): value for key, value in state.items()}
