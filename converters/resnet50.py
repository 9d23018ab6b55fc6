"""Convert an ImageNet ResNet-50, -101 or -152 whose layers are named as in torchvision or timm.

Give the state dict, or a timm folder such as https://huggingface.co/timm/resnet50.a1_in1k. A folder's configuration
gives the mean, the standard deviation and the image size. For a state dict, ImageNet's usual values are assumed.

    python converters/resnet50.py resnet50-11ad3fa6.pth --out models/resnet50
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
