"""Loading a score model or a classifier, in two steps.

`open_source` reads what a name, a file, a folder or the user's code stands for. `as_score` or `as_classifier` then
builds the network, in the precision asked for. `load_score` and `load_classifier` take both steps.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxpure.checkpoints.assumptions import warn_of_assumptions
from jaxpure.checkpoints.hub import download, is_hub_id
from jaxpure.checkpoints.libraries import library_of, open_classifier
from jaxpure.checkpoints.loading import (
    CLASSIFIER_OVERRIDES,
    SCORE_OVERRIDES,
    Source,
    check_overrides,
    read_model,
    refuse_missing,
)
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.normalisation import per_channel
from jaxpure.checkpoints.registry import MODELS
from jaxpure.checkpoints.saved_classifiers import library_folder
from jaxpure.checkpoints.settings import DEFAULT_CLASSIFIER, DEFAULT_SCORE
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened, UserFunction, import_model
from jaxpure.models.adapters import Classifier, ScoreModel
from jaxpure.models.tuning import tuned
from jaxpure.names import Named, refuse_missing_code
from jaxpure.protocols import as_pytree, is_torch_module

if TYPE_CHECKING:
    import torch


def _torch_model(name: str, module: Any, in_torch: bool, overrides: Mapping[str, Any], **own: Any) -> TorchModel:
    """The overrides that are given replace the module's `own` normalisation and image size."""
    given = {key: overrides[key] for key in ("mean", "std", "image_size") if overrides.get(key) is not None}
    given |= {key: per_channel(key, given[key], len(given[key])) for key in given.keys() & {"mean", "std"}}
    return TorchModel.of(name, module, in_torch, **own | given)


def _from_library(name: str, folder: Path, origin: dict[str, Any], in_torch: bool, overrides: Any) -> TorchModel:
    own = vars(open_classifier(name, folder))
    origin = origin | {"library": library_of(folder), "classes": own.pop("classes"), "cropping": own.pop("cropping")}
    own["is_normalisation_told"] = all(overrides.get(key) is None for key in CLASSIFIER_OVERRIDES)
    return _torch_model(name, own.pop("module"), in_torch, overrides, origin=origin, **own)


def _refuse_score_overrides(name: str, overrides: Mapping[str, Any]) -> None:
    for key in SCORE_OVERRIDES:
        if overrides.get(key) is not None:
            flag = key.replace("_", "-")
            raise InputError(f"{name} is your own code, which must return the score itself. Leave out --{flag}.")


def open_code(name: str, found: Any, in_torch: bool, **overrides: Any) -> UserFunction | TorchModel:
    """Open the user's own function or PyTorch module, which messages call by that name."""
    _refuse_score_overrides(name, overrides)
    if is_torch_module(found):
        return _torch_model(name, found, in_torch, overrides)
    if given := [key for key in CLASSIFIER_OVERRIDES if overrides.get(key) is not None]:
        warn_of_input(f"{name} normalises its own input, so this is unused: {', '.join(given)}.")
    return UserFunction(name, as_pytree(found))


def is_users_code(source: Named) -> bool:
    """Whether the source is the user's code. A file wins over an import path that is spelt like it."""
    return source.is_code and not (isinstance(source.source, str) and os.path.exists(source.name))


def check_source(source: Named, **overrides: Any) -> None:
    """Refuse what `open_source` would, as far as that shows without importing, downloading or reading a model."""
    if is_users_code(source):
        _refuse_score_overrides(source.name, overrides)
        if isinstance(source.source, str):
            refuse_missing_code(source.source)
    elif not library_folder(Path(source.name).expanduser()):
        refuse_missing(source.name)


def open_source(source: "Named | Source | torch.nn.Module", *, in_torch: bool = False, **overrides: Any) -> Opened:
    """Open a checkpoint, the user's own code, or a classifier that timm or transformers builds.

    What is guessed about a checkpoint is in its `assumed`. The caller tests that, or calls `warn_of_assumptions`.
    """
    if is_torch_module(source):
        source = Named(type(source).__name__, source)
    elif isinstance(source, str | os.PathLike):
        source = Named(os.fspath(source), os.fspath(source))
    elif not isinstance(source, Named):
        raise InputError(f"A model is a name, a path or a torch.nn.Module, not a {type(source).__name__}.")
    name = source.name
    check_overrides(overrides)
    if is_users_code(source):
        _refuse_score_overrides(name, overrides)
        return open_code(name, import_model(source), in_torch, **overrides)
    if is_hub_id(name):
        folder, origin = download(name)
        if library_of(folder):
            return _from_library(name, folder, origin, in_torch, overrides)
    try:
        return read_model(name, **overrides)
    except InputError:
        # Our ports need no PyTorch. They refuse a folder whose configuration describes any other model.
        saved = None if name.lower() in MODELS else library_folder(Path(name).expanduser())
        if saved is None:
            raise
    return _from_library(name, saved, {}, in_torch, overrides)


def as_score(model: Opened, precision: str, kernels: Sequence[str] | None = None) -> ScoreModel:
    """Build `score(x, s)` from the model, and refuse a model of another kind."""
    if isinstance(model, TorchModel) and "library" in model.origin:
        raise InputError(f"{model.source} is a classifier ({model.origin['library']}), not a score model.")
    if not isinstance(model, Model):
        return model.build("score", precision, kernels)
    if model.role != "score model":
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a score model.")
    return ScoreModel(tuned(model.network, precision, kernels), model.schedule, model.assumed, model.stated)


def as_classifier(model: Opened, precision: str = "float32", kernels: Sequence[str] | None = None) -> Classifier:
    """Build `logits(x)` from the model, and refuse a model of another kind."""
    if not isinstance(model, Model):
        return model.build("classifier", precision, kernels)
    if model.mean is None or model.std is None:
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a classifier.")
    return Classifier(tuned(model.network, precision, kernels), model.mean, model.std, model.assumed, model.stated)


def load_score(
    source: "Source | torch.nn.Module" = DEFAULT_SCORE,
    *,
    precision: str = "float32",
    image_size: int | None = None,
    ema: bool | None = None,
    in_torch: bool = False,
    schedule: str | None = None,
    prediction: str | None = None,
    attention_order: str | None = None,
    heads: int | None = None,
    head_width: int | None = None,
) -> ScoreModel:
    """Return `score(x, s)` = ∇ log p_s(x), for NHWC states x on the [-1, 1] scale and a scalar s in (0, 1].

    `source` is a registered name, a checkpoint's file, a diffusers folder or hub id, or a converted folder.
    `precision` is the network's: "float32" (true float32, never TF32), "bfloat16" or "float16"; inputs and
    outputs stay float32. The result is a pytree: pass it to `jax.jit` as an argument. A source of the form
    "package.module:name" gives that function as it is. `ema` says whether to take the moving average of a file that
    has one beside its weights; by default only score_sde's is taken.

    s is on the linear VP schedule for every model: one that was trained on another is asked at its own time with the
    same ratio of noise to signal. `schedule`, such as "cosine:steps=4000" or "sub-vp", and `prediction` ("noise", "v"
    or "x0") say how it was trained, where that is not as its family or its scheduler has it.

    `attention_order` is "new" for a U-Net that guided-diffusion trained with `use_new_attention_order`, and "legacy"
    by default. `heads` gives a fixed number of attention heads, or `head_width` a fixed number of channels per head.

    `source` may also be, or name, a `torch.nn.Module` whose `module(x, s)` returns the score for NCHW states. It is
    translated to JAX at the first call with each image size, and compared with the module. With `in_torch` it stays
    in PyTorch and runs through a callback, which is slower and has no forward-mode derivative.
    """
    overrides = {"image_size": image_size, "ema": ema, "schedule": schedule, "prediction": prediction}
    overrides |= {"attention_order": attention_order, "heads": heads, "head_width": head_width}
    model = open_source(source, in_torch=in_torch, **overrides)
    warn_of_assumptions(model)
    return as_score(model, precision)


def load_classifier(
    source: "Source | torch.nn.Module" = DEFAULT_CLASSIFIER,
    *,
    precision: str = "float32",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    ema: bool | None = None,
    in_torch: bool = False,
) -> Classifier:
    """Return `logits(x)` for NHWC images in [0, 1]; (x - mean) / std is applied inside.

    `source`, `precision`, `ema` and `in_torch` are as for `load_score`, and a hub id is one of timm or transformers.
    `mean` and `std` default to those among the checkpoint's buffers or in a folder, and else to those of its family.
    A `torch.nn.Module` gets NCHW images in [0, 1], unless they are given. A random module is called as
    `logits(keys, x)`, with one key per image.

    >>> import jaxpure, jax.numpy as jnp, torch
    >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 10, 8), torch.nn.Flatten())
    >>> jaxpure.load_classifier(module)(jnp.zeros((2, 8, 8, 3))).shape
    (2, 10)
    """
    model = open_source(source, mean=mean, std=std, ema=ema, in_torch=in_torch)
    warn_of_assumptions(model)
    return as_classifier(model, precision)
