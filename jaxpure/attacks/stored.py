"""What the files under `attacked/` have in common, in a study's folder and in an evaluation's."""

import re
from pathlib import Path

import numpy as np

from jaxpure.attacks.ball import Ball


def named_by_rows(folder: Path, rows: range, suffix: str) -> Path:
    """The file for those rows."""
    return folder / f"{rows.start:06d}-{rows.stop:06d}{suffix}"


def files_by_rows(folder: Path, suffix: str) -> dict[range, Path]:
    """The files that `named_by_rows` named. Any other, such as a copy, is passed over."""
    matches = (re.fullmatch(r"([0-9]{6,10})-([0-9]{6,10})", path.stem) for path in sorted(folder.glob(f"*{suffix}")))
    all_rows = (range(int(match[1]), int(match[2])) for match in matches if match)
    return {rows: named_by_rows(folder, rows, suffix) for rows in all_rows if rows}


def could_be_attacks(images: np.ndarray, clean: np.ndarray, ball: Ball) -> bool:
    """Whether the images are finite, in [0, 1] and within the budget of the clean ones, up to rounding."""
    if images.shape != clean.shape or images.dtype != np.float32 or not ((images >= 0) & (images <= 1)).all():
        return False
    return bool((ball.length(images - clean) <= ball.budget * (1 + 1e-4) + 1e-5).all())
