"""Convert an NCSN++ or DDPM++ of score_sde, using the moving average of its weights.

The deep VP model is `checkpoint_8.pth` in `vp/cifar10_ddpmpp_deep_continuous` of the checkpoint folder linked from
https://github.com/yang-song/score_sde_pytorch. Add --fir or --no-fir if the printed assumption is wrong.

    python converters/score_sde.py checkpoint_8.pth --out models/ddpmpp-deep
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
