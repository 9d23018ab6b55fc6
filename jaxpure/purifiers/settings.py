"""The choice of a purifier, and the options that several purifiers have and commands offer as flags."""

import dataclasses

from jaxpure.diffusion.levels import check_horizon, check_stride
from jaxpure.names import Named
from jaxpure.settings import Settings, setting


@dataclasses.dataclass(kw_only=True)
class SharedOptions(Settings):
    """A flag's value goes to each purifier that has the option, unless the purifier's name sets it."""

    purifier: Named = setting(
        "diffusion",
        "As 'jaxpure list' shows, with options as in gdmp:distance=ssim, package.module:name or file.py:name.",
        has_options=True,
    )
    horizon: int = setting(100, "The step of 1000 to start from.", check=check_horizon)
    sampler: str = setting("euler", "The reverse process, as 'jaxpure list' shows.")
    stride: int = setting(1, "Take fewer steps, each this long.", check=check_stride)
    weights: str | None = setting(
        None,
        "The folder of 'jaxpure train', for a trained purifier. Default: ours for CIFAR-10, if any.",
        metavar="DIR",
    )
