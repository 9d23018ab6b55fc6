"""Reading MATLAB files in the layout of SVHN's cropped digits."""

import logging
import math
import zlib
from pathlib import Path

import numpy as np
import scipy

from jaxpure.data.arrays import Arrays
from jaxpure.data.limits import check_expansion
from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_NUMERIC = ("double", "single", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_SVHN_SHAPE = (32, 32, 3)


def _read_variables(path: Path) -> dict[str, np.ndarray]:
    held = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path)}
    wanted = {name: held[name] for name in ("X", "y") if name in held}
    has_images = "X" in held and len(held["X"][0]) == 4 and held["X"][0][2] in (1, 3)
    if not has_images or any(kind not in _NUMERIC for _, kind in wanted.values()):
        listed = ", ".join(f"{name} ({kind}, {shape})" for name, (shape, kind) in held.items()) or "nothing"
        raise InputError(
            f"{path} does not have the layout of SVHN's cropped digits: images X of shape (height, width, channels, "
            f"images), and labels y. The file contains {listed}."
        )
    check_expansion(path, sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in wanted.values()))
    return scipy.io.loadmat(path, variable_names=list(wanted))


def read_mat(path: Path, ten_is_zero: bool) -> Arrays:
    """Read `X` and `y`. SVHN labels the digit 0 as 10, which becomes 0 again with `ten_is_zero`."""
    try:
        variables = _read_variables(path)
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(
            f"{path} is in MATLAB's HDF5-based format 7.3, which jaxpure cannot read. Save it with -v7, or as an .npz "
            "file."
        ) from None
    except (scipy.io.matlab.MatReadError, OSError, ValueError, TypeError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is truncated or not a MATLAB file: {error}") from None
    images, labels = np.ascontiguousarray(np.moveaxis(variables["X"], 3, 0)), variables.get("y")
    if ten_is_zero and labels is not None and images.shape[1:] == _SVHN_SHAPE and np.isin(labels, range(1, 11)).all():
        _log.info("Reading %s as SVHN, whose label 10 is the digit 0.", path)
        labels = labels % 10
    return Arrays(images, labels)
