"""The three forms of a PyTorch file: a zip archive, the legacy sequence of pickles, and a plain pickle."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.errors import InputError, refuse_oversized
from jaxpure.torch_files.arrays import Storage
from jaxpure.torch_files.kinds import first_bytes, pickle_entry
from jaxpure.torch_files.limits import Allowance
from jaxpure.torch_files.pickles import StorageReference, unpickle
from jaxpure.torch_files.values import Values

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MALFORMED = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, BufferError),
)


def _storages(references: list[StorageReference], allowance: Allowance) -> dict[str, Storage]:
    storages = {storage.key: storage for storage in map(Storage.at, references)}
    allowance.take_bytes(sum(storage.bytes_held for storage in storages.values()))
    return storages


def _values(content: Any, elements: dict[str, np.ndarray], allowance: Allowance, depth: int) -> Any:
    def read_nested(raw: bytes, depth: int) -> Any:
        allowance.take_bytes(len(raw))
        return _read_pickles(raw, allowance, depth + 1)

    return Values(elements, allowance, read_nested).of(content, depth)


def _read_pickles(raw: bytes, allowance: Allowance, depth: int) -> Any:
    """Read a plain pickle, or the legacy form: magic number, version, system, content and order of the storages."""
    stream = io.BytesIO(raw)
    first = unpickle(stream, allowance)[0]
    if first != _LEGACY_MAGIC:
        return _values(first, {}, allowance, depth)
    _, _, (content, references), (keys, _) = (unpickle(stream, allowance) for _ in range(4))
    storages, elements = _storages(references, allowance), {}
    for key in keys:
        storage = storages[key]
        if int.from_bytes(stream.read(8), "little") != storage.length:
            raise ValueError("a tensor is missing or has the wrong length")
        elements[key] = storage.elements(stream.read(storage.bytes_stored))
    return _values(content, elements, allowance, depth)


def _read_zip(path: Path, allowance: Allowance) -> Any:
    with zipfile.ZipFile(path) as archive:
        pickled = pickle_entry(path, archive.namelist())
        refuse_oversized(path, sum(entry.file_size for entry in archive.infolist()), allowance.max_bytes)

        def read(name: str) -> bytes:
            entry = archive.getinfo(pickled.removesuffix("data.pkl") + name)
            is_plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not entry.flag_bits & 1
            if not (is_plain and 0 <= entry.header_offset <= path.stat().st_size - entry.compress_size):
                raise ValueError("an entry is encrypted, unusually compressed or outside the file")
            with archive.open(entry) as handle:
                return handle.read(entry.file_size)

        if pickled.removesuffix("data.pkl") + "byteorder" in archive.namelist() and read("byteorder") == b"big":
            raise InputError(
                f"{path} was saved on a big-endian machine, which is not supported. Load it in PyTorch on this "
                "machine, and save it again."
            )
        content, references = unpickle(io.BytesIO(read("data.pkl")), allowance)
        storages = _storages(references, allowance)
        elements = {key: storage.elements(read(f"data/{key}")) for key, storage in storages.items()}
    return _values(content, elements, allowance, 0)


def read_torch_file(path: Path, max_bytes: int) -> Any:
    """The file's content, as `values.Values` makes it. Tensors are read-only arrays, and bfloat16 becomes float32."""
    start, allowance = first_bytes(path), Allowance(path, max_bytes)
    refuse_oversized(path, path.stat().st_size, max_bytes)
    if not start.startswith((b"PK", pickle.PROTO)):
        raise InputError(f"{path} is not a PyTorch file: it starts with the bytes {start[:12]!r}.")
    try:
        return _read_zip(path, allowance) if start.startswith(b"PK") else _read_pickles(path.read_bytes(), allowance, 0)
    except InputError:
        raise
    except _MALFORMED as error:
        # A missing key may be anything that the file holds, and too deep to print.
        detail = "a part is missing" if isinstance(error, LookupError) else str(error)[:100]
        raise InputError(
            f"{path} looks like a PyTorch file, but is truncated or damaged ({detail}). Save or download it again."
        ) from None
