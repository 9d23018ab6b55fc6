"""Building arrays from PyTorch's storages and tensors and from NumPy's pickles, checking sizes against the bytes."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxpure.errors import InputError
from jaxpure.torch_files.pickles import Call, StorageReference

_BFLOAT16 = "torch.BFloat16Storage"
_STORAGE_TYPES = {
    "torch.DoubleStorage": "<f8",
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    _BFLOAT16: "<u2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
    "torch.ComplexFloatStorage": "<c8",
    "torch.ComplexDoubleStorage": "<c16",
    # The bytes of tensors that are left unread, such as quantised and 8-bit floating ones.
    "torch.storage.UntypedStorage": "u1",
    "torch.QInt8Storage": "i1",
    "torch.QUInt8Storage": "u1",
    "torch.QInt32Storage": "<i4",
}


def _counts(*values: Any) -> None:
    if not all(type(value) is int and 0 <= value < 2**48 for value in values):
        raise ValueError("a size is not a whole number in the valid range")


class Storage(NamedTuple):
    """A PyTorch storage of `length` elements, which the file keeps under `key`."""

    kind: str
    key: str
    length: int

    @classmethod
    def at(cls, reference: StorageReference) -> "Storage":
        """The storage that a pickle's reference points to."""
        kind, key, _device, length, *view = reference.arguments
        _counts(length)
        name = kind.name.replace("torch.cuda.", "torch.")
        if name not in _STORAGE_TYPES:
            raise InputError(
                f"The PyTorch file has a tensor of the storage type {name[:60]!r}, which jaxpure cannot read. Convert "
                "the model to float32 in PyTorch, and save it again."
            )
        if not isinstance(key, str) or any(view):
            raise ValueError("a storage has an invalid key or layout")
        return cls(name, key, length)

    @property
    def bytes_stored(self) -> int:
        """The storage's size in the file."""
        return self.length * np.dtype(_STORAGE_TYPES[self.kind]).itemsize

    @property
    def bytes_held(self) -> int:
        """The storage's size in memory, where bfloat16 becomes float32."""
        return self.bytes_stored * (2 if self.kind == _BFLOAT16 else 1)

    def elements(self, raw: bytes) -> np.ndarray:
        """The storage's elements from its bytes. NumPy has no bfloat16, so that becomes the upper half of a float32."""
        if len(raw) != self.bytes_stored:
            raise ValueError(f"a tensor has {len(raw):,} of its {self.bytes_stored:,} bytes")
        elements = np.frombuffer(raw, _STORAGE_TYPES[self.kind])
        return (elements.astype(np.uint32) << 16).view(np.float32) if self.kind == _BFLOAT16 else elements


def tensor(elements: Any, offset: Any, shape: Any, strides: Any) -> np.ndarray:
    """A read-only view of a storage's elements. The strides count elements too."""
    if not (isinstance(elements, np.ndarray) and elements.ndim == 1 and elements.flags.c_contiguous):
        raise ValueError("a tensor does not have a valid storage")
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides) <= 32):
        raise ValueError("a tensor does not have a valid shape")
    _counts(offset, *shape, *strides)
    if 0 in shape:
        return np.empty(shape, elements.dtype)
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= len(elements):
        raise ValueError("a tensor reaches beyond its storage")
    in_bytes = [stride * elements.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(elements[offset:], shape, in_bytes, writeable=False)


def numpy_type(dtype: Any) -> np.dtype | None:
    """The type that a pickled `numpy.dtype` describes, or None unless it is a boolean, integer or float type."""
    code = dtype.arguments[0] if isinstance(dtype, Call) and dtype.name == "numpy.dtype" else None
    if not (isinstance(code, str) and re.fullmatch("b1|[iu][1248]|f[248]", code)):
        return None
    return np.dtype(code).newbyteorder(">" if dtype.state[1] == ">" else "<")


def numpy_array(raw: Any, dtype: np.dtype, shape: Any, *, fortran: bool) -> np.ndarray:
    """An array from the parts that NumPy pickles."""
    if not (isinstance(raw, bytes | bytearray) and isinstance(shape, tuple) and len(shape) <= 32):
        raise ValueError("an array does not have valid data or a valid shape")
    _counts(*shape)
    return np.frombuffer(raw, dtype).reshape(shape, order="F" if fortran else "C")
