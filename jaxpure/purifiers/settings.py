"""The choice of a purifier, and the options that several purifiers share and that commands offer as flags."""

import dataclasses

from jaxpure.diffusion.levels import check_horizon, check_stride
from jaxpure.names import Named
from jaxpure.settings import Settings, setting


@dataclasses.dataclass(kw_only=True)
class SharedOptions(Settings):
    """Options that are also flags. A flag applies to each purifier that has the option, unless its name sets it."""

    purifier: Named = setting(
        "diffusion",
        "The purifier: a name from 'jaxpure list', which options may follow as in gdmp:distance=ssim, or your "
        "own as package.module:name or file.py:name.",
        has_options=True,
    )
    horizon: int = setting(
        100,
        "The noise level at which purification starts, from 1 to 1000. A paper's t* = 0.1 is 100.",
        check=check_horizon,
    )
    sampler: str = setting("euler", "The sampler of the reverse process. 'jaxpure list' shows the samplers.")
    stride: int = setting(
        1,
        "The number of noise levels that one step crosses. A larger stride gives fewer, longer steps.",
        check=check_stride,
    )
    weights: str | None = setting(
        None,
        "The weights of a trained purifier, as the folder that 'jaxpure train' wrote. Default: the built-in "
        "weights for CIFAR-10, if the purifier has any.",
        metavar="DIR",
    )
