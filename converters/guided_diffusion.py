"""Convert an unconditional ADM U-Net.

`256x256_diffusion_uncond.pt` is linked from https://github.com/openai/guided-diffusion. Add --head-width or --heads
if the model was not trained with 64 channels per attention head, and --attention-order new if it was trained with
`use_new_attention_order`.

    python converters/guided_diffusion.py 256x256_diffusion_uncond.pt --out models/adm-256
"""

import sys

from jaxpure.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
