"""Convert an unconditional U-Net of improved-diffusion.

`cifar10_uncond_50M_500K.pt` is linked from https://github.com/openai/improved-diffusion. A model with scale-shift norms
is taken as trained on the cosine schedule in 4,000 steps, and any other on the linear one. --schedule replaces that.

    python converters/improved_diffusion.py cifar10_uncond_50M_500K.pt --out models/iddpm
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
