"""A job's per-image measurements, as the tables from which every summary and figure is made."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

Records = dict[str, pd.DataFrame]
"""Tables by name, with a row per image and measurement."""

Tables = Mapping[str, pd.DataFrame]
"""A read-only mapping of records or of their summaries."""


def image_table(ids: np.ndarray, rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Build a table from rows whose values are constants, or arrays with one entry per image."""
    rows = list(rows)

    def column(key: str) -> Any:
        values = [row[key] for row in rows]
        if np.ndim(values[0]) > 1:
            return [picture.ravel() for pictures in values for picture in pictures[: len(ids)]]
        return np.concatenate([np.broadcast_to(value, len(ids)) for value in values])

    return pd.DataFrame({"image": np.tile(ids, len(rows))} | {key: column(key) for key in rows[0]})


def joined(results: Sequence[Records]) -> Records:
    """Concatenate the tables that have the same name."""
    names = dict.fromkeys(name for records in results for name in records)
    return {
        name: pd.concat([records[name] for records in results if name in records], ignore_index=True) for name in names
    }
