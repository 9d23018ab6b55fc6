"""Convert a CIFAR ResNet. Add --mean and --std for one that was trained with other normalisation.

Those with parameter-free shortcuts are in `pretrained_models` of https://github.com/akamaster/pytorch_resnet_cifar10;
those with projections are release assets of https://github.com/chenyaofo/pytorch-cifar-models.

    python converters/cifar_resnet.py resnet56-4bfd9763.th --out models/resnet56
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
