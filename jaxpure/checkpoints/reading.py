"""Finding the state dicts in a PyTorch, safetensors or Flax file, including those nested in other values."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.checkpoints import edm_files
from jaxpure.checkpoints.flax_files import is_flax, read_flax_file
from jaxpure.errors import InputError, refuse_oversized
from jaxpure.torch_files.kinds import first_bytes, is_safetensors
from jaxpure.torch_files.limits import Allowance
from jaxpure.torch_files.reading import read_torch_file
from jaxpure.torch_files.values import Record

Tensors = dict[str, np.ndarray]

MAX_BYTES = 16 * 2**30
SHADOWS = "shadow_params"
"""The key under which score_sde and torch_ema save a moving average, as a list without names."""
STATISTIC = re.compile(r"(?:.*\.)?(?:new_|_|pixel_|input_)?(?:mean|mu|std|sigma)")
"""The names of the buffers in which a model keeps the normalisation of its input."""
_WRAPPER_DEPTH = 3


def read_state_dicts(path: Path) -> dict[str, Tensors]:
    """Return the file's state dicts, each under the dotted keys that lead to it ("" for the top level).

    The tensors of a `SHADOWS` list are keyed by their position.
    """
    start = first_bytes(path)
    if is_flax(start) and not is_safetensors(start):
        return read_flax_file(path, MAX_BYTES)
    content = _read_safetensors(path) if is_safetensors(start) else read_torch_file(path, MAX_BYTES)
    found = dict(_state_dicts(content, (), Allowance(path, MAX_BYTES)))
    if not found:
        what = f"a call of {content.name}, which is not run" if isinstance(content, Record) else "no named tensors"
        raise InputError(
            f"{path} does not contain a state dict: it has {what}. Save the weights with "
            "torch.save(model.state_dict(), FILE)."
        )
    return found


def _read_safetensors(path: Path) -> dict[str, Any]:
    import safetensors.numpy  # It reads bfloat16 too, since importing JAX has given NumPy that type.

    refuse_oversized(path, path.stat().st_size, MAX_BYTES)
    try:
        return {key: np.asarray(value, np.float32) for key, value in safetensors.numpy.load_file(path).items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is a truncated or damaged safetensors file ({error}). Download it again.") from None


def _is_module(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and "_modules" in value.state


def _state_dicts(value: Any, keys: tuple[str, ...], allowance: Allowance) -> Iterator[tuple[str, Tensors]]:
    if _is_module(module := edm_files.unwrap_persistent(value)):
        settings = edm_files.denoiser_settings(allowance.path, module) if edm_files.is_persistent(value) else {}
        yield ".".join(keys), dict(_module_tensors(module, "", allowance)) | settings
    elif isinstance(value, dict | list):
        allowance.take_objects(len(value))
        is_named = isinstance(value, dict)
        items = {str(key)[:200]: inner for key, inner in _items(value) if isinstance(key, str) or not is_named}
        tensors = {key: inner for key, inner in items.items() if isinstance(inner, np.ndarray)}
        if tensors and (is_named or keys[-1:] == (SHADOWS,)):
            yield ".".join(keys), tensors
        for key, inner in items.items() if len(keys) < _WRAPPER_DEPTH else ():
            yield from _state_dicts(inner, (*keys, key), allowance)


def _items(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _module_tensors(module: Record, prefix: str, allowance: Allowance) -> Iterator[tuple[str, np.ndarray]]:
    """The state dict of a module that was saved whole, and any normalisation buffers that are not persistent."""
    allowance.check_depth(prefix.count("."))
    left_out = {name for _, name in _items(module.state.get("_non_persistent_buffers_set")) if isinstance(name, str)}
    allowance.take_objects(1 + len(left_out))
    for part in ("_parameters", "_buffers", "_modules"):
        for name, value in _items(module.state.get(part)):
            allowance.take_objects(1 + len(prefix) // 50)
            if not isinstance(name, str):
                continue
            if _is_module(inner := edm_files.unwrap_persistent(value)):
                if edm_files.is_persistent(value):
                    edm_files.check_layer(allowance.path, inner)
                yield from _module_tensors(inner, f"{prefix}{name[:200]}.", allowance)
            elif isinstance(value, np.ndarray) and (name not in left_out or STATISTIC.fullmatch(name)):
                yield prefix + name[:200], value
