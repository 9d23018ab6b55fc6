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
"""The inference runtimes that can be timed. They do not compute gradients."""
MODULE_IMAGE_SIZE = 32
"""The image size for a PyTorch module or a diffusers U-Net that does not state one, unless --image-size is given."""


@dataclasses.dataclass(kw_only=True)
class ParitySettings(Overrides):
    """The settings of the parity check. It checks the classifier if one is given, and otherwise the score model."""

    score: str = same_as(
        InputSettings,
        "score",
        help="The score model to check: a built-in name, checkpoint, folder, hub id or PyTorch module.",
    )
    classifier: str | None = same_as(
        InputSettings, "classifier", default=None, help="A classifier to check instead of the score model."
    )
    reference: str | None = setting(
        None,
        "What to compare the model with: diffusers, twin (jaxpure's PyTorch version of NCSN++ and DDPM++), an .npz "
        "file of stored reference outputs, or a function that returns a PyTorch module, as package.module:name. "
        "Default: the built-in reference of the model's family.",
    )
    horizon: int = same_as(
        SharedOptions, "horizon", default=20, help="The number of steps of the purification that is compared."
    )
    precision: str = same_as(InputSettings, "precision")
    seed: int = same_as(InputSettings, "seed")


@dataclasses.dataclass(kw_only=True)
class BenchSettings(Settings):
    """The settings of the benchmark: the model, the tasks and the implementations to time."""

    score: str = same_as(
        InputSettings,
        "score",
        help="The score model to time. These names give full-size networks with random weights: random-ddpmpp-deep, "
        "random-ddpm-cifar10, random-ddpm-256 and random-adm-256.",
    )
    against: tuple[str, ...] | None = setting(
        None,
        "Other implementations to time beside jaxpure. PyTorch is timed both in eager mode and with torch.compile.",
        choices=("torch", *RUNTIMES),
        may_be_empty=True,
    )
    reference: str | None = setting(
        None,
        "The PyTorch model to time beside jaxpure, as package.module:name of a function that returns the module. "
        "Default: the built-in reference of the model's family.",
    )
    purifier: str | None = setting(
        None, "A purifier to time instead of the plain reverse chain, on images of the score model's size."
    )
    tasks: tuple[str, ...] = setting(
        TASKS,
        "The tasks to time: the reverse chain (sample), its gradient, the chain on a single image (latency), and the "
        "injection experiment.",
        choices=TASKS,
    )
    batch: tuple[int, ...] | None = setting(
        None, "The batch sizes to try. Default: depends on the device and the task.", within=Range(1), may_be_empty=True
    )
    steps: int | None = setting(
        None, "The number of steps in the chain. Default: depends on the device and the task.", within=Range(1, STEPS)
    )
    precision: str = same_as(InputSettings, "precision")
    image_size: int | None = same_as(InputSettings, "image_size")
    in_torch: bool = same_as(InputSettings, "in_torch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference and not self.against:
            self.against = ("torch",)
        if self.runtimes and self.tasks == ("gradient",):
            raise InputError(
                f"{self.runtimes[0]} does not compute gradients, so it cannot run the gradient task. Add another task "
                f"to --tasks, or leave {self.runtimes[0]} out of --against."
            )
        if self.purifier:
            self.tasks = tuple(task for task in self.tasks if task != "injection")
            if self.against:
                raise InputError(
                    "Only the plain reverse chain can be timed in other implementations. Give --purifier or "
                    "--against, not both."
                )
            if not self.tasks:
                raise InputError(
                    "The injection task uses the plain reverse chain, so it cannot time a --purifier. Add another "
                    "task to --tasks."
                )

    @property
    def against_torch(self) -> bool:
        """Whether PyTorch is timed too, which --reference alone implies."""
        return "torch" in (self.against or ())

    @property
    def runtimes(self) -> list[str]:
        """The inference runtimes that are timed too."""
        return [name for name in self.against or () if name in RUNTIMES]
