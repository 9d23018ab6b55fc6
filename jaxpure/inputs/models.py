"""Loading a score model or a classifier, in two steps.

`open_source` reads the model that a name, a file, a folder or the user's code refers to. `as_score` or `as_classifier`
then builds the network in the requested precision. `load_score` and `load_classifier` perform both steps.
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
            raise InputError(
                f"--{flag} does not apply to {name}, because your own code must return the score itself. Leave out "
                f"--{flag}."
            )


def open_code(name: str, found: Any, in_torch: bool, **overrides: Any) -> UserFunction | TorchModel:
    """Open the user's own function or PyTorch module. `name` identifies it in messages."""
    _refuse_score_overrides(name, overrides)
    if is_torch_module(found):
        return _torch_model(name, found, in_torch, overrides)
    if given := [key for key in CLASSIFIER_OVERRIDES if overrides.get(key) is not None]:
        warn_of_input(
            f"{name} is a function that must normalise its own input, so these settings have no effect: "
            f"{', '.join(given)}."
        )
    return UserFunction(name, as_pytree(found))


def is_users_code(source: Named) -> bool:
    """Whether the source is the user's code. An existing file has priority over an import path with the same text."""
    return source.is_code and not (isinstance(source.source, str) and os.path.exists(source.name))


def check_source(source: Named, **overrides: Any) -> None:
    """Make those checks of `open_source` that do not need to import, download or read a model."""
    if is_users_code(source):
        _refuse_score_overrides(source.name, overrides)
        if isinstance(source.source, str):
            refuse_missing_code(source.source)
    elif not library_folder(Path(source.name).expanduser()):
        refuse_missing(source.name)


def open_source(source: "Named | Source | torch.nn.Module", *, in_torch: bool = False, **overrides: Any) -> Opened:
    """Open a checkpoint, the user's own code, or a classifier that timm or transformers builds.

    A checkpoint's guessed settings are listed in its `assumed`. The caller tests them, or calls `warn_of_assumptions`.
    """
    if is_torch_module(source):
        source = Named(type(source).__name__, source)
    elif isinstance(source, str | os.PathLike):
        source = Named(os.fspath(source), os.fspath(source))
    elif not isinstance(source, Named):
        raise InputError(f"A model must be a name, a path or a torch.nn.Module, not a {type(source).__name__}.")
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
        # The built-in networks do not need PyTorch, but refuse a folder whose configuration describes another model.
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
    """Load a diffusion model as the function `score(x, s)` = ∇ log p_s(x).

    The states `x` are NHWC floats on the scale from −1 to 1. The diffusion time `s` is a scalar in (0, 1], where 1 is
    pure noise. For every checkpoint, `s` is a time on the linear variance-preserving (VP) schedule. A network that was
    trained with another schedule is evaluated at the time on its own schedule that has the same signal-to-noise ratio.

    A score that you have written as a JAX function does not need loading: pass it directly to `diffusion_purifier` or
    `load_purifier`.

    Args:
        source: A model name that `jaxpure list` shows, a checkpoint file, a diffusers folder, a Hugging Face Hub id,
            a converted model folder, or a `torch.nn.Module`. The forms `"package.module:name"` and `"file.py:name"`
            import your own JAX function or PyTorch module, and a JAX function is used as it is. A module is called as
            `module(x, s)` and must return the score for NCHW states. It is translated to JAX on the first call with
            each image size, and the translation is compared with the module.
        precision: The number format inside the network: `"float32"` (true float32, never TF32), `"bfloat16"` or
            `"float16"`. Inputs and outputs stay in float32.
        image_size: The image size at which the model was trained, if that is not the default of its architecture.
        ema: Whether to use the exponential moving average of the weights, for a checkpoint that stores both. By
            default, the average is used only for score_sde checkpoints.
        in_torch: Whether to run a PyTorch module in PyTorch through a callback, instead of translating it. A callback
            is slower, and does not support forward-mode derivatives.
        schedule: The noise schedule with which the network was trained, such as `"cosine:steps=4000"` or `"sub-vp"`.
            The default comes from the model's scheduler configuration or from its architecture.
        prediction: What the network was trained to predict: `"noise"`, `"v"` or `"x0"`. The default comes from the
            model's scheduler configuration, and is otherwise the noise.
        attention_order: `"new"` for a U-Net that guided-diffusion trained with `use_new_attention_order`. The default
            is `"legacy"`.
        heads: The number of attention heads, for a network in which that number is fixed.
        head_width: The number of channels per attention head, for a network in which that number is fixed. Give at
            most one of `heads` and `head_width`.

    Returns:
        The function `score(x, s)`, whose output has the shape of `x`. It is a pytree that holds the weights, so pass it
        to `jax.jit` as an argument.

    Raises:
        InputError: If the source does not exist, cannot be read or is not a score model, or if a setting does not
            apply to it.

    Examples:
        Load the default CIFAR-10 model, which is downloaded on first use:

        >>> import jaxpure, jax.numpy as jnp
        >>> score = jaxpure.load_score("ddpm-cifar10")  # doctest: +SKIP

        Load a PyTorch module, here the exact score of a standard normal distribution:

        >>> import torch
        >>> class NormalScore(torch.nn.Module):
        ...     def forward(self, x, s):
        ...         return -x
        >>> score = jaxpure.load_score(NormalScore())
        >>> output = score(jnp.ones((2, 8, 8, 3)), 0.1)
        >>> output.shape, float(output.mean())
        ((2, 8, 8, 3), -1.0)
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
    """Load a classifier as the function `logits(x)`.

    The images `x` are NHWC floats in [0, 1]. The normalisation `(x - mean) / std` is applied inside the function, so
    attacks and purifiers always work with unnormalised pixels.

    Args:
        source: A model name that `jaxpure list` shows, a checkpoint file, a converted or trained model folder, the
            folder or Hugging Face Hub id of a timm or transformers model, or a `torch.nn.Module`. The forms
            `"package.module:name"` and `"file.py:name"` import your own JAX function or PyTorch module. A module
            receives NCHW images, which are in [0, 1] unless `mean` or `std` is given.
        precision: The number format inside the network: `"float32"`, `"bfloat16"` or `"float16"`.
        mean: The mean with which the classifier was trained, on the [0, 1] pixel scale: one value, or one for each
            channel. The default comes from the checkpoint's buffers or the model's folder, or else from its
            architecture.
        std: The standard deviation with which the classifier was trained. Its form and its default are as for `mean`.
        ema: Whether to use the exponential moving average of the weights, for a checkpoint that stores both.
        in_torch: Whether to run a PyTorch module in PyTorch through a callback, instead of translating it to JAX. A
            callback is slower, and does not support forward-mode derivatives.

    Returns:
        The function `logits(x)`, which is a pytree and maps images of shape `(batch, height, width, channels)` to
        logits of shape `(batch, classes)`. A PyTorch module that draws random numbers is called as `logits(keys, x)`
        instead, with one key per image.

    Raises:
        InputError: If the source does not exist, cannot be read or is not a classifier, or if a setting does not apply
            to it.

    Examples:
        Classify four images with the small classifier that comes with jaxpure:

        >>> import jaxpure
        >>> images, labels = jaxpure.load_data("demo-images", 4)
        >>> logits = jaxpure.load_classifier("demo-classifier")
        >>> logits(images).shape
        (4, 10)

        Load a PyTorch module:

        >>> import torch
        >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 10, 32), torch.nn.Flatten())
        >>> jaxpure.load_classifier(module)(images).shape
        (4, 10)
    """
    model = open_source(source, mean=mean, std=std, ema=ema, in_torch=in_torch)
    warn_of_assumptions(model)
    return as_classifier(model, precision)
