"""Convert one of score_sde's own Flax checkpoints, using its moving average.

They are in the checkpoint folder linked from https://github.com/yang-song/score_sde. Add --schedule sub-vp for those
under `subvp`, whose shapes are the same as those under `vp`.

    python converters/score_sde_flax.py checkpoint_26 --out models/ddpmpp
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
