"""Convert an unconditional DDPM++ of EDM. The source code that is embedded in the pickle is never run.

`edm-cifar10-32x32-uncond-vp.pkl` is among the pretrained models linked from https://github.com/NVlabs/edm, under a
licence for non-commercial use.

    python converters/edm.py edm-cifar10-32x32-uncond-vp.pkl --out models/edm
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
