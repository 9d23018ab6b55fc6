"""The settings of the parity check and of the benchmark."""

import dataclasses

from jaxpure.checkpoints.settings import Overrides
from jaxpure.diffusion.levels import STEPS
from jaxpure.errors import InputError
from jaxpure.inputs.settings import InputSettings
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, Settings, same_as, setting

TASKS = ("sample", "gradient", "latency", "injection")
RUNTIMES = ("onnxruntime", "openvino")
"""The inference runtimes that can be timed. They take no gradient."""
MODULE_IMAGE_SIZE = 32
"""The image size for a PyTorch module or a diffusers U-Net that states none, unless --image-size is given."""


@dataclasses.dataclass(kw_only=True)
class ParitySettings(Overrides):
    """The model is the classifier if one is given, and else the score model."""

    score: str = same_as(InputSettings, "score", help="A name, checkpoint, folder, hub id or PyTorch module.")
    classifier: str | None = same_as(
        InputSettings, "classifier", default=None, help="A classifier to check in its place."
    )
    reference: str | None = setting(
        None, "diffusers, twin, a golden .npz or package.module:name. Default: the family's."
    )
    horizon: int = same_as(SharedOptions, "horizon", default=20, help="The steps of the compared purification.")
    precision: str = same_as(InputSettings, "precision")
    seed: int = same_as(InputSettings, "seed")


@dataclasses.dataclass(kw_only=True)
class BenchSettings(Settings):
    """What to time."""

    score: str = same_as(
        InputSettings,
        "score",
        help="A model, or random weights: random-ddpmpp-deep, random-ddpm-cifar10, random-ddpm-256 or random-adm-256.",
    )
    against: tuple[str, ...] | None = setting(
        None,
        "Also time these. PyTorch is timed eager and at its best.",
        choices=("torch", *RUNTIMES),
        may_be_empty=True,
    )
    reference: str | None = setting(None, "package.module:name, a function that returns a torch module.")
    purifier: str | None = setting(None, "Time this purifier, on images of the score model's size.")
    tasks: tuple[str, ...] = setting(TASKS, "What to time.", choices=TASKS)
    batch: tuple[int, ...] | None = setting(
        None, "Batches to try. Default: by device.", within=Range(1), may_be_empty=True
    )
    steps: int | None = setting(None, "The chain's length. Default: by device and task.", within=Range(1, STEPS))
    precision: str = same_as(InputSettings, "precision")
    image_size: int | None = same_as(InputSettings, "image_size")
    in_torch: bool = same_as(InputSettings, "in_torch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference and not self.against:
            self.against = ("torch",)
        if self.runtimes and self.tasks == ("gradient",):
            raise InputError(f"{self.runtimes[0]} takes no gradient. Give another task, or leave it out of --against.")
        if self.purifier:
            self.tasks = tuple(task for task in self.tasks if task != "injection")
            if self.against:
                raise InputError("Only the plain chain is timed in PyTorch. Give --purifier or --against, not both.")
            if not self.tasks:
                raise InputError("The injection task times the plain chain. Give --purifier another task.")

    @property
    def against_torch(self) -> bool:
        """Whether PyTorch is timed too, which --reference alone implies."""
        return "torch" in (self.against or ())

    @property
    def runtimes(self) -> list[str]:
        """The inference runtimes that are timed too."""
        return [name for name in self.against or () if name in RUNTIMES]
