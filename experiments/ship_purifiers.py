"""Copy trained purifiers into the package, as the weights that ship.

The dual path's palettes are training images, which the package must not hold. The demo's generated images replace them.
"""

import argparse
import dataclasses
import shutil
from pathlib import Path

from flax import nnx

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import ASSETS
from jaxpure.checkpoints.store import save_model
from jaxpure.data.loading import load_data
from jaxpure.training.restorer import palettes_of


def ship(model: Model, target: Path) -> None:
    """Replace the package's model folder `target`."""
    shutil.rmtree(target, ignore_errors=True)
    target.parent.mkdir(exist_ok=True)
    save_model(model, target)
    (target / "weights/commit_success.txt").write_text("")  # Orbax writes this machine's path into it.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="Those of 'jaxpure train disco', 'oap' and 'oap-guided'.")
    palettes = palettes_of(load_data("demo-images", "test"), seed=0)
    for folder in parser.parse_args().folders:
        model = open_model(folder)
        if model.network.palettes is not None:
            model.network.palettes = nnx.Variable(palettes)
            model.network.config = dataclasses.replace(model.network.config, palettes=len(palettes))
        ship(model, ASSETS / "purifiers" / model.role)


if __name__ == "__main__":
    main()
