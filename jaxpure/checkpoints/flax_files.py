"""score_sde's own checkpoints, which Flax wrote as MessagePack."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization, traverse_util

from jaxpure.errors import InputError, refuse_oversized

AVERAGE = "params_ema"
_PLACES = ((AVERAGE,), ("optimizer", "target"), ("params",), ())


def is_flax(start: bytes) -> bool:
    """Whether the bytes start a Flax checkpoint: a MessagePack map that is not empty, and then a short key."""
    return bool(re.match(rb"(?s)([\x81-\x8f]|\xde..)[\xa1-\xbf]", start))


def _as_in_pytorch(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if name in ("scale", "bias"):  # Old Flax kept a norm's scale and bias as (1, 1, 1, C).
        return name.replace("scale", "weight"), array.reshape(-1)
    if name in ("kernel", "weight"):
        return "weight", array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    return name, array


def _state_dict(path: Path, parameters: dict[Any, Any]) -> dict[str, np.ndarray]:
    tensors = {}
    for (*modules, leaf), value in traverse_util.flatten_dict(parameters).items():
        if not (isinstance(value, np.ndarray) and value.dtype.name.startswith(("float", "bfloat"))):
            raise InputError(
                f"{path} has a parameter that is not an array of floats: {'.'.join(map(str, modules))[:200]}."
            )
        name, array = _as_in_pytorch(str(leaf), value)
        tensors[".".join([*map(str, modules), name])[:200]] = array
    return tensors


def read_flax_file(path: Path, max_bytes: int) -> dict[str, dict[str, np.ndarray]]:
    """The file's state dicts by their place in it, with Flax's module names and PyTorch's leaf names and axes."""
    refuse_oversized(path, path.stat().st_size, max_bytes)
    found = {}
    try:
        content = serialization.msgpack_restore(path.read_bytes())
        for place in _PLACES:
            inner: Any = content
            for key in place:
                inner = inner.get(key) if isinstance(inner, dict) else None
            if isinstance(inner, dict) and "Conv_0" in inner:
                found[".".join(place)] = _state_dict(path, inner)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        problem = f"is truncated or damaged ({str(error)[:100]})"
        raise InputError(f"{path} looks like a Flax checkpoint, but {problem}. Save or download it again.") from None
    if not any(found.values()):
        keys = ", ".join(map(str, content))[:200]
        raise InputError(
            f"{path} is a Flax checkpoint, but does not have score_sde's layout, which is the only supported one. Its "
            f"top-level keys are: {keys}."
        )
    return found
