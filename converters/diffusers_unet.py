"""Convert a diffusers UNet2DModel: a folder, its weights file, or the name ddpm-cifar10.

The default model is https://huggingface.co/google/ddpm-cifar10-32. Keep `config.json` beside the weights: it records
the settings that cannot be inferred from the shapes of the tensors.

    python converters/diffusers_unet.py ddpm-cifar10 --out models/ddpm-cifar10
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
