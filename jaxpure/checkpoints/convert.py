"""Converting a checkpoint to a model folder."""

from pathlib import Path

from jaxpure.checkpoints.loading import Source, open_model
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.settings import Overrides
from jaxpure.checkpoints.store import DESCRIPTION, restore_model, save_model
from jaxpure.errors import InputError
from jaxpure.storage import files


def convert(source: Source, out: Path, settings: Overrides) -> Model:
    """Write the model to `out`, which must be new, empty or hold the same model."""
    occupied = InputError(f"{out} exists and does not hold this model. Choose another --out.")
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not (out / DESCRIPTION).exists()):
        raise occupied
    model = open_model(source, **settings.overrides)
    if not files.visible(out):
        save_model(model, out)
    elif restore_model(out).identity() != model.identity():
        raise occupied
    return model
