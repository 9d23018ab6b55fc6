"""The noise schedule that a score network was trained on. `adapters.ScoreModel` hides it from the samplers."""

import dataclasses
import hashlib
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Table = Float[np.ndarray, " steps"]

VE_LEVELS = (0.01, 50.0)
"""The lowest and highest noise levels of score_sde's VE models, on the [0, 1] scale."""
_MOST_BETA = 0.999


def _laplace(t: Table) -> Table:
    log_snr = np.sign(t - 0.5) * np.log(1 - 2 * abs(t - 0.5) + 1e-6) / 2
    return (1 + np.exp(-log_snr)) ** -0.5


RAMPS: dict[str, Callable[[float, float, int], Table]] = {
    "linear": np.linspace,
    "scaled-linear": lambda start, end, steps: np.linspace(start**0.5, end**0.5, steps) ** 2,
    "sigmoid": lambda start, end, steps: start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, steps))),
}
"""The schedules that give the β of each step, from its first and last value."""
CURVES: dict[str, Callable[[Table], Table]] = {
    "cosine": lambda t: np.cos((t + 0.008) / 1.008 * np.pi / 2) ** 2,
    "exp": lambda t: np.exp(-12 * t),
    "laplace": _laplace,
}
"""The schedules that give ᾱ up to a factor, for t from 0 to 1."""
CONTINUOUS = ("sub-vp", "ve", "edm")
"""The schedules without a table. Each of them fixes what its network predicts."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`name` is in `RAMPS`, `CURVES` or `CONTINUOUS`, or is "table" for `betas` that are written out.

    `zero_snr` moves √ᾱ so that it ends at 0 (Lin et al. 2024). `prediction` is "noise", "v" or "x0". Model folders
    store these fields.
    """

    name: str = "linear"
    steps: int = 1000
    beta_start: float = 0.0001
    beta_end: float = 0.02
    zero_snr: bool = False
    betas: tuple[float, ...] = ()
    prediction: str = "noise"

    @property
    def is_the_samplers(self) -> bool:
        """Whether the schedule's noise levels are those that the samplers step through."""
        return self == Schedule(prediction=self.prediction)

    def __str__(self) -> str:
        """The schedule in the form that --schedule accepts, which does not include the prediction."""
        if self.is_the_samplers or self.name in CONTINUOUS:
            return self.name
        text = f"{self.name}:steps={self.steps}"
        if self.name in RAMPS:
            text += f":beta_start={self.beta_start}:beta_end={self.beta_end}"
        if self.betas:
            text += f":sha256={hashlib.sha256(np.array(self.betas).tobytes()).hexdigest()[:12]}"
        return text + ":zero_snr=true" * self.zero_snr

    def in_words(self) -> str:
        """The schedule and the prediction in words, for a message."""
        if self.name in CONTINUOUS:
            return self.name
        levels = "linear β from 0.0001 to 0.02 in 1,000 steps" if self.is_the_samplers else self
        return f"{self.prediction} prediction under {levels}"

    def _betas(self) -> Table:
        if self.name in RAMPS:
            return RAMPS[self.name](self.beta_start, self.beta_end, self.steps)
        if self.name in CURVES:
            curve = CURVES[self.name](np.linspace(0, 1, self.steps + 1))
            return np.minimum(1 - curve[1:] / curve[:-1], _MOST_BETA)
        return np.array(self.betas)

    def log_ratios(self) -> Table:
        """log √((1 - ᾱ) / ᾱ) at each index of a table, except for final indices that have no signal left."""
        signal = np.cumprod(1 - self._betas())
        if self.zero_snr:
            root = np.sqrt(signal)
            signal = (root[0] * (root - root[-1]) / (root[0] - root[-1])) ** 2
        signal = signal[signal > 0]
        return (np.log1p(-signal) - np.log(signal)) / 2

    def index_at(self, ratio: Float[Array, " n"]) -> Float[Array, " n"]:
        """The fractional index of a table at which σ/α is `ratio`, clipped to the ends of the table."""
        table, wanted = self.log_ratios(), jnp.log(ratio)
        starts, lengths = (jnp.asarray(each.astype(ratio.dtype)) for each in (table[:-1], np.diff(table)))
        # jnp.interp would search in a loop, which costs an accelerator a dozen launches.
        below = (starts[1:] <= wanted[:, None]).sum(1)
        return below + jnp.clip((wanted - starts[below]) / lengths[below], 0, 1)
