"""Finding where a folder keeps a split's images: in an archive's single folder, a split's folder, or `images/`."""

import logging
import re
from pathlib import Path

from jaxpure.data import tiny_imagenet
from jaxpure.data.listing import entries, files_below, is_picture, subfolders
from jaxpure.data.splits import SPLIT_NAMES
from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_NEVER_A_CLASS = ("images", "imgs", "jpegimages")
_ANY_PICTURES = re.compile(
    r"(?<![a-z])(image|img|jpegimage|pic|picture|photo|jpe?g|png|data|dataset|file|sample|all|unlabell?ed|unknown"
    r"|train|val|valid|validation|test)s?(?![a-z])"
)
"""Words that do not describe what the images show. A lone subfolder with such a name is not a class."""
_ANNOTATIONS = re.compile(r"(annotation|segmentation|imageset|ground.?truth|trimap).*|masks?|labels?|gt")
_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".xlsx", ".mat", ".npy", ".parquet")
_NO_LABELS = re.compile(r"readme|licen[cs]e|notes|citation")


def label_files(folder: Path) -> list[Path]:
    """The folder's entries that could hold labels: tables, and folders of annotations."""
    return [
        path
        for path in entries(folder)
        if (_ANNOTATIONS.fullmatch(path.name.casefold()) if path.is_dir() else path.suffix.lower() in _LABEL_SUFFIXES)
        and not _NO_LABELS.match(path.name.casefold())
    ]


def pictures_subfolder(folder: Path) -> Path | None:
    """The subfolder that holds all the images and is not a class, such as `images/` beside a label file or `masks/`."""
    if any(map(is_picture, entries(folder))):
        return None
    inside, beside = subfolders(folder), label_files(folder)
    filled = [path for path in inside if any(map(is_picture, files_below(path)))]
    candidates = [path for path in filled if path not in beside] or filled
    if len(candidates) == 1:
        name = candidates[0].name.casefold()
        # A loader that needs class folders is often given all pictures in one, which may be called 0.
        is_beside_a_table = len(inside) == 1 and any(map(Path.is_file, beside)) and not (name.isdecimal() and int(name))
        if _ANY_PICTURES.search(name) or is_beside_a_table:
            return candidates[0]
    for path in (path for path in candidates if path.name.casefold() in _NEVER_A_CLASS):
        other = next(other for other in candidates if other != path)
        raise InputError(
            f"{path} does not look like a class folder, but {other.name} beside it also contains images. Give the "
            "folder that you want to read, and add --labels if it does not have a subfolder for each class."
        )
    return None


def _split_folder(folder: Path, split: str) -> Path | None:
    """The split's subfolder, if the folder has splits. "train" among other names is a class."""
    inside = {path.name.casefold(): path for path in subfolders(folder)}
    splits = {key: [inside[name] for name in names if name in inside] for key, names in SPLIT_NAMES.items()}
    if not (all(splits.values()) or 0 < len(inside) == sum(map(len, splits.values()))):
        return None
    if not splits[split]:
        raise InputError(
            f"{folder} does not have a {split} split, only {', '.join(inside)}. Give the subfolder that you want to "
            "read."
        )
    taken = next(filter(tiny_imagenet.is_validation_folder, splits[split]), splits[split][0])
    _log.info("%s contains splits. Reading the subfolder %s.", folder, taken.name)
    return taken


def _holds_only_folders(folder: Path) -> bool:
    return bool(subfolders(folder)) and not any(map(is_picture, entries(folder)))


def root_of(folder: Path, split: str | None) -> Path:
    """Find the folder that holds the split's images, its class folders, or its one `pictures_subfolder`.

    `split` is None inside the folder of a split.
    """
    if split and (taken := _split_folder(folder, split)):
        return root_of(taken, None)
    inside = subfolders(folder)
    is_unpacked_archive = split and len(inside) == 1 and not inside[0].name.isdecimal()
    inner = inside[0] if is_unpacked_archive else pictures_subfolder(folder)
    if inner is None or folder.resolve().is_relative_to(inner.resolve()):
        return folder
    return root_of(inner, split) if _holds_only_folders(folder) and _holds_only_folders(inner) else folder
