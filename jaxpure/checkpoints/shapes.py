"""Reading an architecture from a checkpoint's keys and shapes: what the families share."""

import re
from collections.abc import Sequence
from typing import Any

from jaxpure.checkpoints.reading import Tensors


def indices(tensors: Tensors, pattern: str) -> list[int]:
    """The distinct numbers that the pattern's group matches at the start of a key, in order."""
    return sorted({int(match[1]) for key in tensors if (match := re.match(pattern, key))})


def encoder_levels(widths: list[int], attends: list[bool], level_count: int) -> dict[str, Any]:
    """The shape of an encoder whose levels each hold equally many blocks, with one block between levels."""
    period = (len(widths) + 1) // level_count
    return {
        "widths": tuple(widths[::period]),
        "blocks": period - 1,
        "attention_levels": tuple(level for level, flag in enumerate(attends[::period]) if flag),
    }


def size_attending_at_16(attention_levels: Sequence[int]) -> int:
    """The published models of score_sde and improved-diffusion first attend at 16x16."""
    return 16 << attention_levels[0] if attention_levels else 32
