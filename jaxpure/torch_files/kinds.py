"""Identifying a file's kind from its first bytes, and from its entries if it is a zip file."""

import re
from pathlib import Path

from jaxpure.errors import InputError

_SAVE_AGAIN = "Load it in PyTorch, and save its weights with torch.save(model.state_dict(), FILE)."
_BY_START = {
    rb"\Z": "empty. Save or download it again.",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch the file with 'git lfs pull'.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "a web page, not the file itself. Download the file from that page."
    ),
    rb"\x93NUMPY": "a NumPy .npy array, not a PyTorch file.",
    rb"\x89HDF": "an HDF5 file, as Keras writes, not a PyTorch file.",
    rb"\x1f\x8b": "compressed with gzip. Unpack it, and give the file inside.",
    rb"(?s).{257}ustar": (
        "a tar archive. Unpack it, and give the file inside. A checkpoint of PyTorch 0.1 is also a tar archive, and "
        f"must be saved again instead. {_SAVE_AGAIN}"
    ),
}
_BY_ENTRY = {
    r"[^/]*/constants\.pkl": (
        f"a TorchScript program, which jaxpure does not load because it can run code. {_SAVE_AGAIN}"
    ),
    r"([^/]*/)?(archive_format|serialized_exported_program\.json)": (
        f"a torch.export program (.pt2), which jaxpure does not load because it can run code. {_SAVE_AGAIN}"
    ),
    r"[^/]*/data\.pkl": None,
    r".*\.npy": (
        "a NumPy .npz archive, not a PyTorch file. If it holds images, give it as --data. If it holds weights, save "
        "them with torch.save."
    ),
    r".*": "a zip archive that torch.save did not write. Unpack it, and give the file inside.",
}


def first_bytes(path: Path) -> bytes:
    """Read enough bytes to identify a file's kind, and refuse the kinds that hold no PyTorch tensors."""
    with path.open("rb") as handle:
        start = handle.read(512)
    for pattern, kind in _BY_START.items():
        if re.match(pattern, start) and not is_safetensors(start):
            raise InputError(f"{path} is {kind}")
    return start


def is_safetensors(start: bytes) -> bool:
    """Whether the bytes start a safetensors file: a length of 8 bytes, and then JSON."""
    return start[4:9] == b"\0\0\0\0{"


def pickle_entry(path: Path, entries: list[str]) -> str:
    """The pickle among the entries of a zip file that `torch.save` wrote. Any other zip file is refused."""
    for pattern, kind in _BY_ENTRY.items():
        for entry in filter(re.compile(pattern).fullmatch, entries):
            if kind is None:
                return entry
            raise InputError(f"{path} is {kind}")
    raise InputError(f"{path} is an empty zip archive.")
