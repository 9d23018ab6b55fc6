"""The values reported in "When Does Diffusion Purification Amplify Perturbations?" (anonymous, 2026)."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

TRAJECTORY = {200: {"first": 2.1, "peak": 26.0, "peak_t": 138, "final": 10.7}}

# (horizon, ε): early, late, ρ
_INJECTION = {
    (100, 1e-4): (61875.0, 27438.7, 2.255),
    (100, 3e-4): (20684.0, 9168.0, 2.256),
    (100, 1e-3): (6196.8, 2756.3, 2.248),
    (200, 1e-4): (92413.8, 40378.6, 2.289),
    (200, 3e-4): (30738.3, 13445.7, 2.286),
    (200, 1e-3): (9193.7, 4015.9, 2.289),
    (300, 1e-4): (119105.0, 50518.9, 2.358),
    (300, 3e-4): (39642.4, 16797.8, 2.360),
    (300, 1e-3): (11865.5, 5010.7, 2.368),
    (400, 1e-4): (146817.0, 59682.4, 2.460),
    (400, 3e-4): (49254.0, 19901.4, 2.475),
    (400, 1e-3): (14764.8, 5913.4, 2.497),
}
INJECTION = {key: dict(zip(("early", "late", "rho"), row, strict=True)) for key, row in _INJECTION.items()}

_OUTCOMES = ("clean", "attacked", "damage", "both")
_HORIZON = {
    100: (0.896, 0.886, 0.076, 0.840),
    200: (0.815, 0.796, 0.165, 0.710),
    300: (0.638, 0.642, 0.342, 0.490),
    400: (0.476, 0.460, 0.514, 0.310),
}
HORIZON = {
    key: {"input_clean": 0.946, "input_attacked": 0.0} | dict(zip(_OUTCOMES, row, strict=True))
    for key, row in _HORIZON.items()
}

# (horizon, α, K)
_DAMPING = {
    (200, 0.5, 20): (0.776, 0.786, 0.205, 0.686),
    (200, 0.5, 40): (0.776, 0.800, 0.203, 0.688),
    (200, 0.5, 60): (0.820, 0.790, 0.154, 0.710),
    (200, 0.5, 80): (0.802, 0.808, 0.180, 0.708),
    (200, 0.7, 20): (0.782, 0.794, 0.197, 0.680),
    (200, 0.7, 40): (0.784, 0.784, 0.190, 0.690),
    (200, 0.7, 60): (0.796, 0.790, 0.184, 0.698),
    (200, 0.7, 80): (0.820, 0.766, 0.163, 0.692),
    (200, 0.9, 20): (0.778, 0.802, 0.203, 0.702),
    (200, 0.9, 40): (0.784, 0.814, 0.197, 0.700),
    (200, 0.9, 60): (0.788, 0.786, 0.184, 0.676),
    (200, 0.9, 80): (0.788, 0.772, 0.195, 0.686),
}
DAMPING = {key: dict(zip(_OUTCOMES, row, strict=True)) for key, row in _DAMPING.items()}


def horizon_step(measure: str, previous: int, horizon: int) -> float:
    """The size of a measure's change between two horizons of Table 2; for other horizons, of its smallest step."""
    steps = [(previous, horizon)] if previous in HORIZON and horizon in HORIZON else itertools.pairwise(HORIZON)
    return round(min(abs(HORIZON[last][measure] - HORIZON[first][measure]) for first, last in steps), 3)


def damping_spread(measure: str) -> float:
    """A measure's largest value in Table 3 minus its smallest. The table has no undamped row."""
    values = [row[measure] for row in DAMPING.values()]
    return round(max(values) - min(values), 3)


class Published(NamedTuple):
    """The paper's values that apply to a run, by experiment. They are empty if its settings differ."""

    trajectory: dict[Any, dict[str, Any]]
    injection: dict[Any, dict[str, Any]]
    horizon: dict[Any, dict[str, Any]]
    damping: dict[Any, dict[str, Any]]

    @classmethod
    def of(cls, experiments: Collection[str]) -> "Published":
        """Select the paper's values for the named experiments."""
        everything: Any = zip(cls._fields, (TRAJECTORY, INJECTION, HORIZON, DAMPING), strict=True)
        return cls(*(values if name in experiments else {} for name, values in everything))
