"""Convert a WideResNet in RobustBench's layout, which accepts images in [0, 1] without normalisation.

https://github.com/RobustBench/robustbench saves the WRN-28-10 as `models/cifar10/Linf/Standard.pt` when asked for
the model Standard.

    python converters/wideresnet.py Standard.pt --out models/wrn-28-10
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
