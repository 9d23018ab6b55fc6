"""Convert a CIFAR ResNet. Add --mean and --std for one that was trained with another normalisation.

ResNets with parameter-free shortcuts are in the folder `pretrained_models` of
https://github.com/akamaster/pytorch_resnet_cifar10. ResNets with projection shortcuts are release assets of
https://github.com/chenyaofo/pytorch-cifar-models.

    python converters/cifar_resnet.py resnet56-4bfd9763.th --out models/resnet56
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
