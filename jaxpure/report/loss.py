"""The loss plot of a training run."""

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxpure.activity import doing
from jaxpure.report.drawing import BLUE, SKY, Drawn, grid, styled


@doing("Plotting the loss")
def write_loss_plot(folder: Path, losses: Float[np.ndarray, " steps"]) -> None:
    """Write `loss.png` and `loss.pdf`. The first steps may lie outside the axes, so that the later ones can be read."""
    window, series = max(1, len(losses) // 50), pd.Series(losses, np.arange(1, len(losses) + 1))
    with styled():
        figure, axes = grid(1, 1, 2.2)
        axis = axes[0, 0]
        axis.plot(series, color=SKY, linewidth=0.4, label="each step")
        axis.plot(series.rolling(window, 1, center=True).mean(), color=BLUE, label=f"moving mean, window of {window}")
        low, high = series.quantile([0.005, 0.98])
        if high > low:
            axis.set_ylim(low - 0.1 * (high - low), high + 0.3 * (high - low))
        axis.set(xlabel="Step", ylabel="Training loss")
        axis.legend()
        Drawn("loss", "", figure).save(folder)
