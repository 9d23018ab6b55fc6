"""Running the parity check: loading the model, and running its PyTorch reference or reading stored outputs."""

from pathlib import Path
from typing import NamedTuple

from jaxpure.checkpoints.assumptions import warn_of_assumptions
from jaxpure.checkpoints.loading import locate
from jaxpure.checks.parity import Check, Parity, compare, layer_names, read_golden
from jaxpure.checks.settings import MODULE_IMAGE_SIZE, ParitySettings
from jaxpure.errors import InputError
from jaxpure.inputs.models import open_source
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import UserFunction
from jaxpure.protocols import Role


class ParityResult(NamedTuple):
    """The names of the model and of its reference, the precision that the model ran in, and the comparison."""

    source: str
    reference: str
    precision: str
    parity: Parity


def _translation_parity(model: TorchModel, settings: ParitySettings) -> ParityResult:
    """Compare a PyTorch module with its translation, as the module's first call does."""
    from jaxpure.pytorch.comparison import GRADIENT_TOLERANCE
    from jaxpure.pytorch.trial import OUTPUT_TOLERANCE, usual_shape

    if settings.reference or settings.precision not in ("auto", "float32"):
        raise InputError(
            f"{model.source} is a PyTorch module, so it is compared with its own translation to JAX, in float32. "
            "Leave out --reference and --precision."
        )
    size = model.image_size or MODULE_IMAGE_SIZE
    role: Role = "classifier" if settings.classifier else "score"
    agreement = model.network(role).translator.unchecked(usual_shape(model.source, model.module, role, size)).agreement
    checks = [Check("output", agreement.output, OUTPUT_TOLERANCE)]
    if agreement.gradient is not None:
        checks.append(Check("input gradient (L2)", agreement.gradient, GRADIENT_TOLERANCE))
    return ParityResult(f"The translation at {size}x{size}", model.source, "float32", Parity(checks, []))


def run_parity(settings: ParitySettings) -> ParityResult:
    """Compare a model with its reference. PyTorch is needed unless the reference is a golden file."""
    source, reference = settings.classifier or settings.score, settings.reference
    model = open_source(source, **settings.overrides)
    warn_of_assumptions(model)
    if isinstance(model, UserFunction):
        raise InputError(f"{source} is a JAX function, but 'jaxpure parity' needs a checkpoint or a PyTorch module.")
    if isinstance(model, TorchModel):
        return _translation_parity(model, settings)
    if reference and reference.lower().endswith(".npz"):
        golden = read_golden(Path(reference))
    else:
        try:
            from jaxpure.checks.recording import record
            from jaxpure.checks.references import reference_module
        except ImportError:
            raise InputError(
                "Running the reference model needs PyTorch. Install jaxpure's 'reference' extra, or give --reference "
                "an .npz file of stored reference outputs."
            ) from None
        module, reference = reference_module(model, locate(source, settings.ema)[0], reference)
        golden = record(module, model, layer_names(model), settings.horizon, settings.seed)
    precision = "float32" if settings.precision == "auto" else settings.precision
    return ParityResult(source, reference, precision, compare(model, golden, precision))
