"""Convert an unconditional U-Net of improved-diffusion.

`cifar10_uncond_50M_500K.pt` is linked from https://github.com/openai/improved-diffusion. A model with scale-shift norms
is assumed to have been trained on the cosine schedule with 4,000 steps, and any other model on the linear schedule.
Add --schedule if that assumption is wrong.

    python converters/improved_diffusion.py cifar10_uncond_50M_500K.pt --out models/iddpm
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
