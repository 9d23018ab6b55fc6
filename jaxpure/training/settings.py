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
    """The settings that every training has."""

    data: str = same_as(InputSettings, "data", help="The images; of a named data set, the training split.")
    labels: str | None = same_as(InputSettings, "labels")
    label_column: str | None = same_as(InputSettings, "label_column")
    first_label: int | None = same_as(InputSettings, "first_label")
    classes: tuple[int, ...] | None = same_as(InputSettings, "classes")
    images: int | None = setting(None, "Train on the first N images only.", within=Range(1))
    grey: bool = setting(False, "Train on one channel, for grey images that are stored in three, or as pictures.")
    batch: int = setting(128, "Images per update, over all devices.", within=Range(1))
    seed: int = same_as(InputSettings, "seed")
    precision: str = same_as(
        InputSettings,
        "precision",
        help="The format of convolutions and dense layers; the weights stay float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    deterministic: bool = same_as(InputSettings, "deterministic")

    on_accelerators = "bfloat16"
    """The precision that "auto" means on an accelerator."""


@dataclasses.dataclass(kw_only=True)
class ClassifierTraining(Training):
    """Train a small convolutional classifier, like the one that the demo uses."""

    batch: int = same_as(Training, "batch", default=125)
    epochs: int = setting(18, "Passes over the images.", within=Range(1))
    test_data: str | None = setting(None, "Images to measure the final accuracy on.", metavar="DATA")


@dataclasses.dataclass(kw_only=True)
class AdamTraining(Training):
    """Adam, warmed up over a twentieth of the steps and then decayed to 0 along a cosine, with a moving average."""

    size: int | None = setting(None, "Scale and crop the images to this size.", within=Range(8))
    steps: int = setting(300_000, "Updates.", within=Range(1))
    learning_rate: float = setting(1e-4, "Adam's peak learning rate.", within=Range(0, open_low=True))
    ema: float = setting(
        0.999, "The decay of the weights' moving average; 0 for none.", within=Range(0, 1, open_high=True)
    )


@dataclasses.dataclass(kw_only=True)
class NewNetworkTraining(AdamTraining):
    """The settings of a network whose size the command chooses."""

    width: int = setting(64, "Channels of the first convolution.", within=Range(4, 1024))


@dataclasses.dataclass(kw_only=True)
class RestorerTraining(NewNetworkTraining):
    """The settings of DISCO's network, whatever it is trained for."""

    blocks: int = setting(16, "Residual blocks.", within=Range(1, 64))
    hidden: int = setting(256, "The width of the MLP.", within=Range(4, 4096))


@dataclasses.dataclass(kw_only=True)
class ScoreTraining(NewNetworkTraining):
    """Train a score model on your own images, for --score."""

    width: int = same_as(NewNetworkTraining, "width", default=128)
    blocks: int = same_as(RestorerTraining, "blocks", default=2)
    steps: int = same_as(AdamTraining, "steps", default=100_000)
    learning_rate: float = same_as(AdamTraining, "learning_rate", default=2e-4)
    ema: float = same_as(AdamTraining, "ema", default=0.9999)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % 4 == 0, "A score model's width", self.width, "a multiple of 4")


@dataclasses.dataclass(kw_only=True)
class AgainstClassifier(Training):
    """The settings of a training whose inputs are attacked."""

    classifier: str = same_as(InputSettings, "classifier", help="The classifier to attack.")
    mean: tuple[float, ...] | None = same_as(Overrides, "mean")
    std: tuple[float, ...] | None = same_as(Overrides, "std")
    class_order: str | None = same_as(InputSettings, "class_order")
    in_torch: bool = same_as(InputSettings, "in_torch")
    budget: float = same_as(PGDSettings, "budget", help="The L∞ radius of the training attack.")


@dataclasses.dataclass(kw_only=True)
class ADBMTraining(AgainstClassifier, AdamTraining):
    """Fine-tune a score model for the adbm purifier, so that it removes a perturbation together with the noise."""

    score: Named = same_as(InputSettings, "score", help="The score model to begin with.")
    iterations: int = same_as(PGDSettings, "iterations", default=3, help="The steps of the training attack.")
    steps: int = same_as(AdamTraining, "steps", default=30_000)
    learning_rate: float = same_as(AdamTraining, "learning_rate", default=2e-4)

    def __post_init__(self) -> None:
        super().__post_init__()
        PGDSettings(budget=self.budget)  # Refuses a budget on the 0 to 255 scale.


@dataclasses.dataclass(kw_only=True)
class DiscoTraining(AgainstClassifier, RestorerTraining):
    """Train DISCO: from attacked images to clean ones."""

    iterations: int = same_as(PGDSettings, "iterations", default=100, help="The steps of the training attack.")
    opposite_steps: int = setting(0, "Steps against the attack from the clean image to the target.", within=Range(0))
    horizon: int = setting(0, "Noise each input to a level from 0 to this.", within=Range(0, STEPS))
    stretch: float = setting(1.0, "Multiply each perturbation by a factor from 1 to this.", within=Range(1, 16))
    logit_weight: float = setting(
        0.0, "The weight of the L1 error in the classifier's logits, beside that in the pixels.", within=Range(0)
    )
    start_from: str | None = setting(None, "A trained network of the same size to begin with.", metavar="DIR")

    purpose = "disco"
    on_accelerators = "float32"  # The network carries the image, which bfloat16 rounds by much of the budget.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attack = PGDSettings(budget=self.budget, iterations=self.iterations)


@dataclasses.dataclass(kw_only=True)
class OAPTraining(DiscoTraining):
    """Train the opposite adversarial path: from attacked images to beyond the clean ones."""

    iterations: int = same_as(DiscoTraining, "iterations", default=7)
    opposite_steps: int = same_as(DiscoTraining, "opposite_steps", default=1)

    purpose = "oap"


@dataclasses.dataclass(kw_only=True)
class OAPGuidedTraining(OAPTraining):
    """Train the same on noised inputs, for oap-guided and dual-path."""

    horizon: int = same_as(DiscoTraining, "horizon", default=100)

    purpose = "oap-guided"


@dataclasses.dataclass(kw_only=True)
class ADPTraining(RestorerTraining):
    """Train the denoiser of adaptive denoising purification."""

    noise: float = setting(50.0, "The largest noise level, on the 0 to 1 scale.", within=Range(0.01, 1000))


@dataclasses.dataclass(kw_only=True)
class EnergyTraining(NewNetworkTraining):
    """Train the energy of Langevin purification."""

    batch: int = same_as(Training, "batch", default=100)
    width: int = same_as(NewNetworkTraining, "width", default=32)
    steps: int = same_as(AdamTraining, "steps", default=250_000)
    langevin_steps: int = setting(100, "The steps of each chain in an update.", within=Range(1))
