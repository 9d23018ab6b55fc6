"""Convert a U-Net in the layout of DDIM and SDEdit.

`celeba_hq.ckpt` is SDEdit's CelebA-HQ model, which DiffPure uses too. Add --image-size if the model's attention is not
at 16x16.

    python converters/ddim.py celeba_hq.ckpt --out models/celeba-hq
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
