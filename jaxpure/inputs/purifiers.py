"""Loading a purifier in two steps, like a model: `open_purifier`, and then `PurifierSource.build`."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxpure.checkpoints.loading import Source, open_model, refuse_missing
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import ASSETS
from jaxpure.checkpoints.settings import DEFAULT_SCORE
from jaxpure.contracts.arguments import check_shape_for
from jaxpure.contracts.channels import declared_channels, repeat_grey_channels, shape_taken
from jaxpure.contracts.outputs import Shape, check_function
from jaxpure.errors import InputError
from jaxpure.inputs.factories import Factory, is_factory
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.models import load_score, open_code
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import UserFunction, import_object
from jaxpure.kernels.choice import Kernels
from jaxpure.models.tuning import tuned
from jaxpure.names import Named
from jaxpure.protocols import Purify, Score, Sides, as_pytree, is_torch_module
from jaxpure.purifiers.catalogue import PURIFIERS, options_of
from jaxpure.purifiers.counting import CountedModule, stand_in_score, with_counted_calls
from jaxpure.purifiers.diffusion import warned_of_stride
from jaxpure.purifiers.dual_path import DualPathOptions
from jaxpure.purifiers.options import PurifierOptions, TrainedOptions
from jaxpure.pytorch.adapters import TorchPurifier

if TYPE_CHECKING:
    import torch


def method_of(named: Named) -> str | None:
    """The name of a built-in purifier, even one with a mistyped option, or None for the user's own code."""
    if not isinstance(named.source, str):
        return "none" if named.source is None else None
    is_own = named.is_code and named.source.partition(":")[0].lower() not in PURIFIERS
    return None if is_own else named.source.lower()


@dataclasses.dataclass(kw_only=True)
class UserOptions(PurifierOptions):
    """The user's own purifier: either the callable that was `found`, or the one that the user's `factory` builds."""

    name: str
    found: Any
    factory: Factory | None
    in_torch: bool

    @property
    def diffuses(self) -> bool:
        return self.factory is not None and self.factory.takes_score

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.factory.keywords) if self.factory else {}

    def _opened(self, score: Score | None) -> UserFunction | TorchModel:
        return open_code(self.name, self.factory.make(score) if self.factory else self.found, self.in_torch)

    @functools.cached_property
    def imported(self) -> UserFunction | TorchModel:
        """The purifier built with a placeholder for the score, which is cheap to check, to count and to probe."""
        return self._opened(stand_in_score)

    def make(self, score: Score | None, network: Any) -> Purify:
        return self._opened(score).build("purifier")


@dataclasses.dataclass(frozen=True)
class PurifierSource:
    """A purifier's options, and the trained model that they point to."""

    named: Named
    options: PurifierOptions

    @functools.cached_property
    def trained(self) -> Model | None:
        """The trained model, which is read on first use, after the other settings have been checked."""
        return _trained_model(self.named.name, self.options) if isinstance(self.options, TrainedOptions) else None

    @property
    def outline(self) -> Purify | None:
        """The purifier without its networks, to show which protocols it follows. None if that needs the networks."""
        return (
            None if isinstance(self.options, UserOptions | DualPathOptions) else self.options.make(stand_in_score, None)
        )

    @property
    def imported(self) -> UserFunction | TorchModel | None:
        """The user's function or module, or None for a built-in purifier."""
        return self.options.imported if isinstance(self.options, UserOptions) else None

    def build(self, score: Score | None, kernels: Kernels | None = None) -> Purify:
        """Build the callable pytree. Its own network is in float32, since half precision loses small differences."""
        self.check_channels(declared_channels(score))
        if self.imported and not self.options.diffuses:
            return self.imported.build("purifier", "float32", kernels)
        return self.options.make(score, self.trained and tuned(self.trained.network, "float32", kernels))

    def finish(self, purify: Purify, score: Score | None, shape: Shape) -> Purify:
        """Check the result of `build`, adapt it to images of that shape, and count the calls of its network."""
        label = self.named.label
        check_shape_for(purify, shape)
        built, purify = purify, repeat_grey_channels(label, purify, "purifier", shape)
        if isinstance(built, TorchPurifier):
            check_function(label, purify, "purifier", shape)
            passes = built.network.trial(shape_taken(label, built, "purifier", shape)).network_passes
            return CountedModule.of(purify, passes) if passes else purify
        on_stand_in = self.imported.build("purifier") if self.options.diffuses and self.imported else None
        return with_counted_calls(label, purify, shape, on_stand_in, score)

    def check_channels(self, of_score: int | None) -> None:
        """Refuse a score whose states have a different number of channels than the guide's network expects."""
        if self.trained and self.options.diffuses and of_score not in (None, self.trained.network.config.channels):
            raise InputError(
                f"The score model and the network of {self.named} do not match: one is for grey images and the other "
                "is for colour images."
            )

    def identity(self, sides: Sides, gradients: Gradients) -> dict[str, Any]:
        """The identity that must not change in a run on images of that size. Weights are identified by their hash."""
        if self.imported:
            options = {f"option {key}": value for key, value in self.options.values.items()}
            return identity_of(self.imported, "purifier", sides, gradients) | options
        options = {key: value for key, value in self.options.values.items() if key != "weights"}
        weights = {"sha256": self.trained.digest()} if self.trained else {}
        return {"method": method_of(self.named), **options, **weights}


def _training_command(options: TrainedOptions) -> str:
    return f"'jaxpure train {options.trained_by[0]} --out DIR'"


def _weights_of(name: str, options: TrainedOptions) -> str:
    """The path of a trained purifier's weights. A purifier never runs with random weights."""
    weights, command = options.weights, _training_command(options)
    if weights is None and options.shipped:
        return str(ASSETS / "purifiers" / options.shipped)
    if not (weights and Path(weights).expanduser().exists()):
        missing = f", and {weights} does not exist" if weights else ""
        raise InputError(
            f"The purifier {name} needs trained weights{missing}. Train them with {command}, and then give "
            f"{name}:weights=DIR."
        )
    return weights


def _trained_model(name: str, options: TrainedOptions) -> Model:
    weights, command = _weights_of(name, options), _training_command(options)
    model = open_model(weights)
    if model.role not in options.trained_by:
        raise InputError(
            f"{weights} contains a {model.role} network, which the purifier {name} cannot use. Train a suitable "
            f"network with {command}."
        )
    if options.weights is None:
        model.network.is_shipped = True
    return model


def purifier_options(named: Named, offered: Mapping[str, Any], in_torch: bool = False, **given: Any) -> PurifierOptions:
    """Return the options of a built-in purifier, or `UserOptions` for the user's function, factory or module."""
    if method_of(named) is not None:
        return options_of(named, offered, **given)
    found = import_object(named)
    factory = Factory.of(named.name, found, named.options, offered, given) if is_factory(found) else None
    if not factory and (named.options or given):
        raise InputError(
            f"The purifier {named.name} does not have any options. To give it options, write a factory: a function "
            "that accepts them and returns the purifier."
        )
    return UserOptions(name=named.name, found=found, factory=factory, in_torch=in_torch)


def open_purifier(named: Named, offered: Mapping[str, Any], in_torch: bool = False, **given: Any) -> PurifierSource:
    """Read a purifier's options, and refuse a trained purifier whose weights do not exist."""
    options = purifier_options(named, offered, in_torch, **given)
    if isinstance(options, TrainedOptions):
        refuse_missing(_weights_of(named.name, options))
    return PurifierSource(named, options)


def load_purifier(
    name: "str | torch.nn.Module", score: Score | Source = DEFAULT_SCORE, *, in_torch: bool = False, **options: Any
) -> Purify:
    """Load a built-in purifier, or your own, as the function `purify(keys, x)`.

    Args:
        name: A purifier name that `jaxpure list` shows, which may include options, as in `"gdmp:distance=ssim"`. The
            forms `"package.module:name"` and `"file.py:name"` import your own purifier, or a factory that builds it.
            For example, `"my.module:make:strength=0.3"` calls the factory `make` with that option, and also with the
            score if it has a parameter `score`. `name` may also be, or refer to, a `torch.nn.Module` that maps NCHW
            images to purified images. The module's random operations draw their noise from each image's key.
        score: A function `score(x, s)`, or any source that `load_score` accepts. A source is loaded only if the
            purifier needs a score model.
        in_torch: Whether to run PyTorch modules in PyTorch through a callback, instead of translating them to JAX. A
            callback is slower, and does not support forward-mode derivatives.
        **options: The purifier's options, such as `horizon=100`, as an alternative to writing them in `name`. A trained
            purifier has the option `weights`, which is a folder that `jaxpure train` wrote. `disco`, `oap`,
            `oap-guided` and `dual-path` come with weights for CIFAR-10.

    Returns:
        The function `purify(keys, x)`, which is a pytree. `x` has the shape `(batch, height, width, channels)` and
        values in [0, 1], and `keys` holds one random key per image, as `image_keys` returns them. The output is the
        purified images, with the same shape and pixel scale.

    Raises:
        InputError: If the name or an option is unknown, an option has an invalid value, or a trained purifier does not
            have weights.

    Examples:
        Load a purifier that does not need a score model:

        >>> import jaxpure
        >>> images, labels = jaxpure.load_data("demo-images", 2)
        >>> keys = jaxpure.image_keys(0, [0, 1])
        >>> blur = jaxpure.load_purifier("blur", sigma=0.7)
        >>> blur(keys, images).shape
        (2, 32, 32, 3)

        Load guided diffusion, with the score of a standard normal distribution as a toy model:

        >>> purify = jaxpure.load_purifier("gdmp:distance=ssim", lambda x, s: -x, horizon=4)
        >>> purify(keys, images).shape
        (2, 32, 32, 3)
    """
    if not isinstance(name, str) and not is_torch_module(name):
        raise InputError(f"A purifier must be a name or a torch.nn.Module, not a {type(name).__name__}.")
    named = Named.parse(name) if isinstance(name, str) else Named(type(name).__name__, name)
    keywords = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.items()}
    source = open_purifier(named, {}, in_torch, **keywords)
    if not source.options.diffuses:
        return source.build(None)
    is_loaded = callable(score) and not is_torch_module(score)
    purify = source.build(as_pytree(cast(Score, score)) if is_loaded else load_score(score, in_torch=in_torch))
    return purify if source.imported else warned_of_stride(purify)
