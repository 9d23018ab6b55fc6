"""The parity check from its settings: a model, and a reference that is run or read."""

from pathlib import Path
from typing import NamedTuple

from jaxpure.checkpoints.loading import locate, open_model
from jaxpure.checks.parity import Parity, compare, layer_names, read_golden
from jaxpure.checks.settings import ParitySettings
from jaxpure.errors import InputError


class ParityResult(NamedTuple):
    """The names of the two sides, our side's precision, and how they compare."""

    source: str
    reference: str
    precision: str
    parity: Parity


def run_parity(settings: ParitySettings) -> ParityResult:
    """PyTorch is needed unless the reference is a golden file."""
    source, reference = settings.classifier or settings.score, settings.reference
    model = open_model(source, **settings.overrides)
    if reference and reference.lower().endswith(".npz"):
        golden = read_golden(Path(reference))
    else:
        try:
            from jaxpure.checks.recording import record
            from jaxpure.checks.references import reference_module
        except ImportError:
            raise InputError("Parity needs a golden .npz, or PyTorch: install jaxpure's 'reference' extra.") from None
        module, reference = reference_module(model, locate(source)[0], reference)
        golden = record(module, model, layer_names(model), settings.horizon, settings.seed)
    precision = "float32" if settings.precision == "auto" else settings.precision
    return ParityResult(source, reference, precision, compare(model, golden, precision))
