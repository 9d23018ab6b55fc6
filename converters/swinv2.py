"""Convert a SwinV2 classifier that transformers saved. Its config.json gives the window and the image size.

https://huggingface.co/microsoft/swinv2-tiny-patch4-window8-256 is such a folder. Its preprocessor_config.json gives
the mean and the standard deviation.

    python converters/swinv2.py swinv2-tiny-patch4-window8-256 --out models/swinv2
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
