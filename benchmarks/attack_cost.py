"""An attack's cost in each gradient mode, relative to one purification, and how close each gradient is to exact."""

import jaxpure
from benchmarks.common import default_setting, parser


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--stride", type=int, default=10)
    options = arguments.parse_args()
    score, images = default_setting(options.score)
    logits = jaxpure.load_classifier("demo-classifier")
    purify = jaxpure.diffusion_purifier(score, 100, sampler="posterior", stride=options.stride)
    modes = ["bpda", "exact", "strided", "surrogate", "adjoint"]
    result = jaxpure.evaluate(
        purify, logits, images, logits(images).argmax(-1), gradient=modes, iterations=1, eot=2, draws=1, surrogate=2
    )
    print(result.cost.to_string(index=False), result.gradient, result.adjoint, sep="\n")


if __name__ == "__main__":
    main()
