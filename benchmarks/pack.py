"""Pack the score model, the classifier and the images that `benchmarks.everything` needs to run offline.

The checkout, the pack and the results of earlier calls must together fit within --limit. To save space, the score
model's weights are rounded. This script measures the effect, and every table that is made from the pack states it.
"""

import argparse
import dataclasses
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxpure
from benchmarks.common import parser
from benchmarks.packed import RESULTS_BYTES, ROLES, add_manifest, write_content
from benchmarks.rounding import Arrays, decode, encode
from benchmarks.scripts import ROOT, run_script
from jaxpure.checkpoints.model import Model, variables
from jaxpure.checkpoints.store import DESCRIPTION, save_model
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.chain import noised
from jaxpure.diffusion.noise import norms
from jaxpure.errors import InputError
from jaxpure.inputs.models import as_score
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits
from jaxpure.storage import files
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study

_MEASURED_IMAGES, _HORIZON, _STRIDE = 32, 100, 10
_BYTES_PER_FILE = 1024
"""A bound on a file's header and padding in a tar archive."""


def checkout_bytes() -> int:
    """The size of the files in this checkout that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    except (OSError, subprocess.CalledProcessError):
        raise InputError(f"git cannot list the files of {ROOT}, which count toward the limit.") from None
    return sum(path.stat().st_size + _BYTES_PER_FILE for name in names if (path := ROOT / name).is_file())


def _weights(model: Model) -> Arrays:
    return {name: np.asarray(variable.get_value()) for name, variable in variables(model.network).items()}


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: variable.shape for name, variable in variables(model.network).items()}


def _with_weights(model: Model, weights: Arrays) -> Model:
    network = nnx.clone(model.network)
    for name, variable in variables(network).items():
        variable.set_value(jax.numpy.asarray(weights[name]))
    return dataclasses.replace(model, network=network)


def _described(model: Model) -> dict[str, Any]:
    """The description that the model's folder would have, and the shapes of its weights."""
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, Path(folder, "model"))
        return {"model": files.read_json(Path(folder, "model", DESCRIPTION)), "shapes": _shapes(model)}


def rounding_errors(exact: Model, rounded: Model, logits: Logits, data: Dataset) -> dict[str, float]:
    """How far the rounded model is from the exact one in float32, on the chain that `benchmarks.fast_paths` uses."""
    keys, images = jaxpure.image_keys(0, data.ids), data.floats()

    @jax.jit
    def run(purify: Any) -> tuple[jax.Array, jax.Array]:
        return purify.score(noised(purify.sampler, _HORIZON, keys, images), _HORIZON / 1000), purify(keys, images)

    def outputs(model: Model) -> tuple[jax.Array, jax.Array, np.ndarray]:
        score = as_score(model, "float32")
        psi, purified = run(jaxpure.diffusion_purifier(score, _HORIZON, sampler="posterior", stride=_STRIDE))
        return psi, 2 * purified - 1, predict_all(logits, np.asarray(purified), data.ids)

    before, after = (np.concatenate([*map(np.ravel, _weights(model).values())]) for model in (exact, rounded))
    (psi, x, classes), (rounded_psi, rounded_x, rounded_classes) = outputs(exact), outputs(rounded)
    return {
        "weights": float(np.linalg.norm(after - before) / np.linalg.norm(before)),
        "evaluation": float((norms(rounded_psi - psi) / norms(psi)).mean()),
        "chain": float(norms(rounded_x - x).mean()),
        "changed_predictions": int((rounded_classes != classes).sum()),
        "images": len(data),
    }


def _note(errors: dict[str, float]) -> str:
    return (
        f"The score model's weights are rounded, by {errors['weights']:.1e} in relative L2. That changes one "
        f"network evaluation by {errors['evaluation']:.1e}, and {errors['changed_predictions']} of {errors['images']} "
        f"predictions after a {_HORIZON // _STRIDE}-step chain."
    )


def _account(pack: Path, checkout: int, limit: float) -> str:
    """The sizes of everything that is copied to the other machine. Refuse a total over `limit` MiB."""
    sizes = {"the pack": pack.stat().st_size, "the checkout": checkout, "room for results": RESULTS_BYTES}
    total = sum(sizes.values()) / 2**20
    account = f"{total:.2f} MiB: " + ", ".join(f"{name} {size / 2**20:.2f}" for name, size in sizes.items()) + "."
    if not total <= limit:
        raise InputError(f"{account} That is over {limit:g} MiB. Lower --images, or raise --limit.")
    return account


def _arguments() -> argparse.Namespace:
    options = parser(__doc__)
    options.add_argument(
        "--out", type=Path, required=True, help="The pack file to write, in a folder that git ignores."
    )
    options.add_argument("--classifier", default="cifar10-resnet56")
    options.add_argument("--data", default="cifar10")
    options.add_argument("--images", type=int, default=1000, help="Pack the first N images. The paper uses 1000.")
    options.add_argument("--limit", type=float, default=64, metavar="MIB")
    return options.parse_args()


def main() -> None:
    arguments = _arguments()
    if arguments.out.is_dir():
        raise InputError(f"{arguments.out} is a folder. Give --out the name of a file.")
    checkout = checkout_bytes()
    flags = {name: getattr(arguments, name) for name in (*ROLES, "data", "images")}
    with tempfile.TemporaryDirectory() as folder:  # Opening a study checks that the three fit each other.
        description = open_study(parse_study({"horizon": {}, "batch": 1}, flags), Path(folder)).description
    inputs, data = description.inputs, description.inputs.data
    for role in (role for role in ROLES if not isinstance(inputs.models[role], Model)):
        raise InputError(f"{flags[role]} is a model in code, but a pack needs a checkpoint of a built-in model family.")
    if data.images.dtype != np.uint8:
        raise InputError(f"{arguments.data} holds floating-point images, but a pack needs 8-bit images.")

    exact, classifier = (inputs.models[role] for role in ROLES)
    encoded = {role: encode(_weights(inputs.models[role]), rounds=role == "score") for role in ROLES}
    with files.atomic(arguments.out) as partial:
        write_content(partial, encoded, data.images)
        _account(partial, checkout, arguments.limit)  # Before the measuring, which is slow.
        print("Measuring what the rounding changes.", flush=True)
        rounded = _with_weights(exact, decode(encoded["score"], _shapes(exact)))
        errors = rounding_errors(exact, rounded, inputs.logits, data[:_MEASURED_IMAGES])
        manifest = {
            "score": _described(rounded),
            "classifier": _described(classifier),
            "names": {name: Path(flags[name]).name for name in (*ROLES, "data")},
            "data_sha256": description.identities["data"]["sha256"],
            "image_shape": data.image_shape,
            "labels": data.require_labels().tolist(),
            "rounding": errors,
            "note": _note(errors),
        }
        add_manifest(partial, manifest)
        account = _account(partial, checkout, arguments.limit)
    print(f"{manifest['note']} The chain's output changes by {errors['chain']:.2g} in L2.\n{account}")


if __name__ == "__main__":
    run_script(main)
