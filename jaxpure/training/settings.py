"""The settings of each training command. A class's docstring is its command's help."""

import dataclasses

from jaxpure.attacks.settings import PGDSettings
from jaxpure.checkpoints.settings import Overrides
from jaxpure.diffusion.levels import STEPS
from jaxpure.inputs.settings import InputSettings
from jaxpure.names import Named
from jaxpure.settings import Range, Settings, require, same_as, setting


@dataclasses.dataclass(kw_only=True)
class Training(Settings):
    """The settings that every training command has."""

    data: str = same_as(
        InputSettings, "data", help="The training images. For a named data set, its training split is used."
    )
    labels: str | None = same_as(InputSettings, "labels")
    label_column: str | None = same_as(InputSettings, "label_column")
    first_label: int | None = same_as(InputSettings, "first_label")
    classes: tuple[int, ...] | None = same_as(InputSettings, "classes")
    images: int | None = setting(None, "Train on the first N images only.", within=Range(1))
    grey: bool = setting(
        False, "Train on one channel. Use this for grey images that are stored with three channels, or as image files."
    )
    batch: int = setting(128, "The number of images per update, over all devices.", within=Range(1))
    seed: int = same_as(InputSettings, "seed")
    precision: str = same_as(
        InputSettings,
        "precision",
        help="The floating-point format of convolutions and dense layers. The weights stay in float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    deterministic: bool = same_as(InputSettings, "deterministic")

    on_accelerators = "bfloat16"
    """The precision that "auto" means on an accelerator."""


@dataclasses.dataclass(kw_only=True)
class ClassifierTraining(Training):
    """Train a small convolutional classifier, like the one that the demo uses."""

    batch: int = same_as(Training, "batch", default=125)
    epochs: int = setting(18, "The number of passes over the training images.", within=Range(1))
    test_data: str | None = setting(
        None, "Labelled images on which to measure the accuracy after training.", metavar="DATA"
    )


@dataclasses.dataclass(kw_only=True)
class AdamTraining(Training):
    """The settings of training with Adam and a moving average of the weights.

    The learning rate warms up over a twentieth of the steps, and then decays to 0 along a cosine.
    """

    size: int | None = setting(None, "Resize and crop the images to this many pixels a side.", within=Range(8))
    steps: int = setting(300_000, "The number of training updates.", within=Range(1))
    learning_rate: float = setting(1e-4, "Adam's peak learning rate.", within=Range(0, open_low=True))
    ema: float = setting(
        0.999,
        "The decay of the exponential moving average of the weights. 0 turns the average off.",
        within=Range(0, 1, open_high=True),
    )


@dataclasses.dataclass(kw_only=True)
class NewNetworkTraining(AdamTraining):
    """The settings of a network whose size the command chooses."""

    width: int = setting(64, "The number of channels of the network's first convolution.", within=Range(4, 1024))


@dataclasses.dataclass(kw_only=True)
class RestorerTraining(NewNetworkTraining):
    """The settings of DISCO's network, whatever it is trained for."""

    blocks: int = setting(16, "The number of residual blocks.", within=Range(1, 64))
    hidden: int = setting(256, "The width of the hidden layers in the network's MLP.", within=Range(4, 4096))


@dataclasses.dataclass(kw_only=True)
class ScoreTraining(NewNetworkTraining):
    """Train a score model on your own images, for use as --score."""

    width: int = same_as(NewNetworkTraining, "width", default=128)
    blocks: int = same_as(
        RestorerTraining, "blocks", default=2, help="The number of residual blocks at each resolution."
    )
    steps: int = same_as(AdamTraining, "steps", default=100_000)
    learning_rate: float = same_as(AdamTraining, "learning_rate", default=2e-4)
    ema: float = same_as(AdamTraining, "ema", default=0.9999)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % 4 == 0, "A score model's width", self.width, "a multiple of 4")


@dataclasses.dataclass(kw_only=True)
class AgainstClassifier(Training):
    """The settings of a training command whose inputs are attacked."""

    classifier: str = same_as(
        InputSettings, "classifier", help="The classifier that the training attack is run against."
    )
    mean: tuple[float, ...] | None = same_as(Overrides, "mean")
    std: tuple[float, ...] | None = same_as(Overrides, "std")
    class_order: str | None = same_as(InputSettings, "class_order")
    in_torch: bool = same_as(InputSettings, "in_torch")
    budget: float = same_as(PGDSettings, "budget", help="The L∞ budget of the training attack.")


@dataclasses.dataclass(kw_only=True)
class ADBMTraining(AgainstClassifier, AdamTraining):
    """Fine-tune a score model for the adbm purifier, so that it removes a perturbation together with the noise."""

    score: Named = same_as(InputSettings, "score", help="The score model to fine-tune.")
    iterations: int = same_as(
        PGDSettings, "iterations", default=3, help="The number of iterations of the training attack."
    )
    steps: int = same_as(AdamTraining, "steps", default=30_000)
    learning_rate: float = same_as(AdamTraining, "learning_rate", default=2e-4)

    def __post_init__(self) -> None:
        super().__post_init__()
        PGDSettings(budget=self.budget)  # Refuses a budget on the 0 to 255 scale.


@dataclasses.dataclass(kw_only=True)
class DiscoTraining(AgainstClassifier, RestorerTraining):
    """Train the network of the disco purifier, which maps attacked images to clean images."""

    iterations: int = same_as(
        PGDSettings, "iterations", default=100, help="The number of iterations of the training attack."
    )
    opposite_steps: int = setting(
        0,
        "The number of steps against the attack's direction that turn a clean image into its training target. "
        "With 0, the target is the clean image.",
        within=Range(0),
    )
    horizon: int = setting(
        0, "Add diffusion noise to each input, at a random noise level from 0 to this value.", within=Range(0, STEPS)
    )
    stretch: float = setting(
        1.0, "Multiply each attack's perturbation by a random factor from 1 to this value.", within=Range(1, 16)
    )
    logit_weight: float = setting(
        0.0,
        "The weight of the L1 error in the classifier's logits, which is added to the L1 error in the pixels.",
        within=Range(0),
    )
    start_from: str | None = setting(
        None, "The folder of a trained network of the same size, whose weights training starts from.", metavar="DIR"
    )

    purpose = "disco"
    on_accelerators = "float32"  # bfloat16 would round the image inside the network by much of the budget.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attack = PGDSettings(budget=self.budget, iterations=self.iterations)


@dataclasses.dataclass(kw_only=True)
class OAPTraining(DiscoTraining):
    """Train the network of the oap purifier, which maps attacked images to a point beyond the clean images."""

    iterations: int = same_as(DiscoTraining, "iterations", default=7)
    opposite_steps: int = same_as(DiscoTraining, "opposite_steps", default=1)

    purpose = "oap"


@dataclasses.dataclass(kw_only=True)
class OAPGuidedTraining(OAPTraining):
    """Train the opposite-path network on noised inputs, for the oap-guided and dual-path purifiers."""

    horizon: int = same_as(DiscoTraining, "horizon", default=100)

    purpose = "oap-guided"


@dataclasses.dataclass(kw_only=True)
class ADPTraining(RestorerTraining):
    """Train the denoiser of the adp purifier (adaptive denoising purification)."""

    noise: float = setting(
        50.0, "The largest standard deviation of the training noise, for images in [0, 1].", within=Range(0.01, 1000)
    )


@dataclasses.dataclass(kw_only=True)
class EnergyTraining(NewNetworkTraining):
    """Train the energy-based model of the ebm purifier, which runs Langevin dynamics."""

    batch: int = same_as(Training, "batch", default=100)
    width: int = same_as(NewNetworkTraining, "width", default=32)
    steps: int = same_as(AdamTraining, "steps", default=250_000)
    langevin_steps: int = setting(
        100, "The number of Langevin steps that each persistent chain takes in one training update.", within=Range(1)
    )
