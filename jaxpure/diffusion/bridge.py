"""The sampler of the adversarial diffusion bridge model (ADBM, Li et al. 2025), following its released code."""

import numpy as np

from jaxpure.diffusion.discrete import DDIM
from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images


class ADBM(DDIM):
    """DDIM on a schedule whose β starts at 1e-6. It clips the estimate of x₀, but not the predicted noise."""

    summary = "ADBM's deterministic sampler, which is DDIM on ADBM's own noise schedule"
    estimates_clean = False
    alpha_bar = np.concatenate([[1.0], np.cumprod(1 - np.linspace(1e-6, 0.02, STEPS))])

    def signal_variance(self, level: int) -> float:
        """The authors noise an image one level further than the level that their first step assumes."""
        return self.alpha_bar[min(level + 1, STEPS)]

    def limit(self, estimate: Images, step: Step) -> Images:
        """Clip only the estimate's contribution as x₀. The step also derives the predicted noise from this result."""
        return estimate + step.signal_after / step.estimate_rate * (estimate.clip(-1, 1) - estimate)
