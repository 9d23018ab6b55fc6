"""What the files under `attacked/` have in common, in a study's folder and in an evaluation's."""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.ball import Ball

UNFINISHED_KEYS = ("search.tick", "between_stages")
"""One of them is in an evaluation's file until its attack ends."""


def named_by_rows(folder: Path, rows: range, suffix: str) -> Path:
    """The file for those rows."""
    return folder / f"{rows.start:06d}-{rows.stop:06d}{suffix}"


def files_by_rows(folder: Path, suffix: str) -> dict[range, Path]:
    """The files that `named_by_rows` named. Any other, such as a copy, is passed over."""
    matches = (re.fullmatch(r"([0-9]{6,10})-([0-9]{6,10})", path.stem) for path in sorted(folder.glob(f"*{suffix}")))
    all_rows = (range(int(match[1]), int(match[2])) for match in matches if match)
    return {rows: named_by_rows(folder, rows, suffix) for rows in all_rows if rows}


def beyond(distance: Any, budget: Any) -> Any:
    """Whether it exceeds the budget by more than float32's rounding."""
    return distance > budget * (1 + 1e-4) + 1e-5


def with_room_for_bytes(ball: Ball, shape: tuple[int, ...]) -> Ball:
    """Widened by as much as rounding to 8 bits can move an image of that shape."""
    return Ball(ball.budget + float(ball.length(jnp.full((1, *shape), 0.5 / 255))[0]), ball.norm)


def could_be_attacks(images: np.ndarray, clean: np.ndarray, ball: Ball) -> bool:
    """Whether the images are finite, in [0, 1] and within the budget of the clean ones, up to rounding."""
    if images.shape != clean.shape or images.dtype != np.float32 or not ((images >= 0) & (images <= 1)).all():
        return False
    return not beyond(np.asarray(ball.length(images - clean)), ball.budget).any()
