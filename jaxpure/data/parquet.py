"""Reading parquet files as the Hugging Face Hub stores them: a column of encoded images, and columns of labels."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxpure.data import label_columns
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.labels import LabelFile, Labels, numbered
from jaxpure.data.limits import check_expansion
from jaxpure.data.pictures import EncodedPicture, read_picture, stack_pictures
from jaxpure.data.splits import files_of_split
from jaxpure.data.tables import Column
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input

_log = logging.getLogger("jaxpure")
_CACHED_BYTES = 2**30
_UNLABELLED = -1
_SHARD = re.compile(r"(\d+-of-(?P<total>\d+)(-[0-9a-f]+)?|\d+)?\.parquet$", re.IGNORECASE)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated or not a parquet file: {str(error).splitlines()[0]}") from None


def _is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_field(path: Path, schema: pa.Schema) -> pa.Field:
    fields = [
        field
        for field in schema
        if _is_binary(field.type) or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    fields = [field for field in fields if field.name.lower() in ("image", "img")] or fields
    if len(fields) != 1:
        raise InputError(
            f"{path} must have exactly one column of encoded images, or one such column named 'image'. "
            f"Its columns are {', '.join(schema.names)}."
        )
    return fields[0]


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """The class names of each column that the hub's metadata declares as a `ClassLabel`."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: tuple(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


class _RowGroup(NamedTuple):
    """The unit in which a parquet file is read. `size` is in bytes, uncompressed."""

    path: Path
    number: int
    rows: int
    size: int


class _Shards:
    """The files of one split, whose rows are counted through all of them."""

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self.name, self._paths, self._groups = name, paths, []
        for path in paths:
            with _opened(path) as file:
                schema, metadata = file.schema_arrow, file.metadata
            if path is paths[0]:
                self._schema = schema
            if not schema.equals(self._schema) or _class_names(schema) != _class_names(self._schema):
                raise InputError(
                    f"{path} has different columns or classes from {paths[0]}. Give the files of a single data set."
                )
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                check_expansion(f"A row group of {path}", group.total_byte_size)
                self._groups.append(_RowGroup(path, number, group.num_rows, group.total_byte_size))
        self._image = _image_field(paths[0], self._schema)
        self._starts = np.cumsum([0, *(group.rows for group in self._groups)])
        self.count = int(self._starts[-1])
        if not self.count:
            raise InputError(f"{name} does not contain any images.")
        check_expansion(f"The list of images in {name}", 64 * self.count)
        cached = max(1, _CACHED_BYTES // max(1, *(group.size for group in self._groups)))
        self._encoded = functools.lru_cache(cached)(self._read_encoded)

    @property
    def identity(self) -> str:
        """A string that identifies the images without reading them."""
        return f"{[path.stat().st_size for path in self._paths]} {[(group.rows, group.size) for group in self._groups]}"

    def _column(self, name: str) -> pa.ChunkedArray:
        """A column of all files. "image.path" is a field of the column "image", which is read without the others."""
        tables = []
        for path in self._paths:
            with _opened(path) as file:
                tables.append(file.read([name]).flatten())
        return pa.concat_tables(tables).column(name)

    def _read_encoded(self, group: _RowGroup) -> pa.ChunkedArray:
        name = self._image.name if _is_binary(self._image.type) else f"{self._image.name}.bytes"
        with _opened(group.path) as file:
            return file.read_row_group(group.number, [name]).flatten().column(name)

    def encoded(self, row: int) -> EncodedPicture:
        """Return the encoded image file in that row."""
        index = int(np.searchsorted(self._starts, row, "right")) - 1
        content = self._encoded(self._groups[index])[row - int(self._starts[index])].as_py()
        if content is None:
            raise InputError(
                f"Row {row} of {self.name} does not contain an image. Save the data set with its images embedded."
            )
        return EncodedPicture(content, f"Row {row} of {self.name}")

    def file_names(self) -> np.ndarray | None:
        """The original file name of each image, or None unless every image has a distinct name."""
        if _is_binary(self._image.type) or self._image.type.get_field_index("path") < 0:
            return None
        names = self._column(f"{self._image.name}.path").to_pylist()
        return np.array(names, object) if all(names) and len(set(names)) == len(names) else None

    def _label_column(self, chosen: str | None) -> str | None:
        columns = [Column(number, name, np.empty(0)) for number, name in enumerate(self._schema.names, 1)]
        if chosen:
            return label_columns.chosen_column(self.name, columns, chosen).heading
        declared = _class_names(self._schema)
        columns = [
            column
            for column, field in zip(columns, self._schema, strict=True)
            if not (pa.types.is_nested(field.type) or _is_binary(field.type))
            and (field.name in declared or label_columns.is_headed_as_labels(column))
        ]
        if {column.heading for column in columns} == {"fine_label", "coarse_label"}:
            _log.info(
                "Reading the labels of %s from its column fine_label. For the superclasses, give --label-column "
                "coarse_label.",
                self.name,
            )
            return "fine_label"
        return label_columns.one_of(self.name, columns).heading if columns else None

    def labels(self, chosen: str | None) -> Labels:
        """Read the labels from the `chosen` column, or else from the usual one. The Hub marks a missing label by -1."""
        if not (name := self._label_column(chosen)):
            return Labels()
        kind = self._schema.field(name).type
        if pa.types.is_nested(kind) or _is_binary(kind):
            raise InputError(
                f"The column {name} of {self.name} has the type {kind}, but it must hold one label for each image."
            )
        column = self._column(name)
        values = np.array(column.to_pylist())
        missing = column.null_count + int(np.sum(values == _UNLABELLED))
        if missing == self.count:
            return Labels()
        if missing:
            raise InputError(
                f"{missing:,} of the {self.count:,} images of {self.name} do not have a label in the column {name}. "
                "Remove those rows."
            )
        labels = numbered(self.name, values).checked(self.name, self.count)
        names = _class_names(self._schema).get(name)
        if names and labels.names is None:
            if values.astype(float).max() >= len(names):
                raise InputError(f"{self.name} has labels up to {values.max()}, but names only {len(names)} classes.")
            return labels._replace(names=names)
        return labels


def _one_set(folder: Path, names: list[str]) -> _Shards:
    """The shards of a split, which must not be of several configurations."""
    patterns = sorted({_SHARD.sub("*.parquet", name) for name in names})
    if len(patterns) > 1:
        listed = ", ".join(f"'{folder / pattern}'" for pattern in patterns)
        raise InputError(f"{folder} contains several sets of parquet files. Give one of: {listed}.")
    return _Shards(str(folder), [folder / name for name in names])


def _shards_of_split(folder: Path, files: Sequence[Path], split: str, column: str | None, has_labels: bool) -> _Shards:
    names = [path.relative_to(folder).as_posix() for path in files]
    if not (groups := files_of_split(names, split)):
        pattern = folder / _SHARD.sub("*.parquet", names[0])
        raise InputError(
            f"{folder} does not have a parquet file for the {split} split. Give the files that you want to read, such "
            f"as '{pattern}'."
        )
    # The labels of a test split are often withheld, and then those of the validation split are the published ones.
    labelled = (group for group in groups if has_labels or _one_set(folder, group).labels(column).numbers is not None)
    names = next(labelled, groups[0]) if len(groups) > 1 else groups[0]
    shards = _one_set(folder, names)
    _log.info("%s contains parquet files. Reading %s.", folder, _SHARD.sub("*.parquet", names[0]))
    if (match := _SHARD.search(names[0])) and match["total"] and int(match["total"]) != len(names):
        warn_of_input(f"{folder} contains {len(names)} of the {int(match['total'])} shards of its split.")
    return shards


def read_parquet(
    source: Path, files: Sequence[Path], split: str, crop: int | None, labels: LabelFile | None, column: str | None
) -> Dataset:
    """Read the `files`, or only those of the split if `source` is a folder. With `crop`, images may have any size."""
    if source.is_dir():
        shards = _shards_of_split(source, files, split, column, labels is not None)
    else:
        shards = _Shards(str(source), files)
    names = shards.file_names()
    found = labels.for_ordered(shards.count, names) if labels else shards.labels(column)
    if crop:
        images = Cropped(lambda row: read_picture(shards.encoded(row)), shards.count, crop, shards.identity)
        data = Dataset.on_demand(shards.name, images, *found)
    else:
        data = Dataset.from_arrays(shards.name, stack_pictures(source, shards.count, shards.encoded), *found)
    return dataclasses.replace(data, files=names)
