"""Clean accuracy after a purifier, for each sampler and stride."""

import itertools

import numpy as np

import jaxpure
from benchmarks.common import parser
from jaxpure.attacks.defence import Defence
from jaxpure.data.loading import load_data
from jaxpure.devices.memory import default_batch
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.scoring import Scorer
from jaxpure.intervals import wilson


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--classifier", default="cifar10-resnet56")
    arguments.add_argument("--data", default="cifar10")
    arguments.add_argument("--purifier", default="diffusion")
    arguments.add_argument("--images", type=int, default=128)
    arguments.add_argument("--samplers", nargs="+", default=["euler", "ddpm", "ddim", "posterior"])
    arguments.add_argument("--strides", nargs="+", type=int, default=[5, 10, 20, 100])
    options = arguments.parse_args()
    score, logits = jaxpure.load_score(options.score), jaxpure.load_classifier(options.classifier)
    data = load_data(options.data).select(options.images, 0, None)
    print("sampler,stride,images,clean,clean_low,clean_high")
    for sampler, stride in itertools.product(options.samplers, options.strides):
        defence = Defence(jaxpure.load_purifier(options.purifier, score, sampler=sampler, stride=stride), logits)
        scorer = Scorer(defence, seed=0, draws=1, width=default_batch(data.image_size))
        predicted = scorer(data.ids, data.floats(), Stream.SCORING).logits[0].argmax(-1)
        print(sampler, stride, len(data), *np.round(wilson(predicted == data.labels), 4), sep=",", flush=True)


if __name__ == "__main__":
    main()
