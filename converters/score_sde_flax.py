"""Convert one of score_sde's own Flax checkpoints, using the moving average of its weights.

The checkpoints are in the folder linked from https://github.com/yang-song/score_sde. Add --schedule sub-vp for a
checkpoint under `subvp`, because its tensors have the same shapes as those of a checkpoint under `vp`.

    python converters/score_sde_flax.py checkpoint_26 --out models/ddpmpp
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
