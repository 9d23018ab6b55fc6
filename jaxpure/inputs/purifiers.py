"""Loading a purifier, in the two steps of a model: `open_purifier`, then `build`."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxpure.checkpoints.loading import Source, load_score, open_code, open_model
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.settings import DEFAULT_SCORE
from jaxpure.contracts.channels import declared_channels
from jaxpure.contracts.outputs import Shape
from jaxpure.errors import InputError
from jaxpure.inputs.factories import Factory, is_factory
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import UserFunction, identity_of, import_object, is_import_path
from jaxpure.kernels.choice import Kernels
from jaxpure.models.tuning import tuned
from jaxpure.protocols import Purify, Score, as_pytree, is_torch_module
from jaxpure.purifiers.catalogue import PURIFIERS, options_of, split_name
from jaxpure.purifiers.counting import counted, stand_in_score
from jaxpure.purifiers.diffusion import warned_of_stride
from jaxpure.purifiers.options import PurifierOptions, TrainedOptions

if TYPE_CHECKING:
    import torch


def is_user_purifier(text: str) -> bool:
    """Whether it is "package.module:name" or "file.py:name", and not one of ours with a mistyped option."""
    name = split_name(text)[0]
    return is_import_path(name) and name.split(":")[0].lower() not in PURIFIERS


@dataclasses.dataclass(kw_only=True)
class UserOptions(PurifierOptions):
    """The user's own purifier: what was `found`, or what their `factory` makes."""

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
        """If it needs the score, it has a stand-in, which makes it cheap to check, to count and to recognise."""
        return self._opened(stand_in_score)

    def make(self, score: Score | None, network: Any) -> Purify:
        return self._opened(score).build("purifier") if self.diffuses else network


@dataclasses.dataclass(frozen=True)
class PurifierSource:
    """What a purifier's name stands for: its options, and the trained model that they point to."""

    name: str
    options: PurifierOptions
    trained: Model | None = None

    @property
    def imported(self) -> UserFunction | TorchModel | None:
        """The user's function or module, if it is one."""
        return self.options.imported if isinstance(self.options, UserOptions) else None

    def network(self, kernels: Kernels | None = None) -> Any:
        """Its own network, in float32 on every device: its work is in differences that half precision loses."""
        if isinstance(self.options, UserOptions):
            return None if self.options.diffuses else self.options.imported.build("purifier", "float32", kernels)
        return tuned(self.trained.network, "float32", kernels) if self.trained else None

    def build(self, score: Score | None, kernels: Kernels | None = None) -> Purify:
        """The callable pytree. It needs a score only if `options.diffuses`."""
        self.check_channels(declared_channels(score))
        purify = self.options.make(score, self.network(kernels))
        return purify if isinstance(self.options, UserOptions) else warned_of_stride(purify)

    def counted(self, purify: Purify, score: Score | None, shape: Shape) -> Purify:
        """What `build` gave for that score, with its true cost on images of that shape."""
        on_stand_in = self.imported.build("purifier") if self.options.diffuses and self.imported else None
        return counted(self.name, purify, shape, on_stand_in, score)

    def check_channels(self, of_score: int | None) -> None:
        """Refuse a score whose states the guide's network does not take."""
        if self.trained and self.options.diffuses and of_score not in (None, self.trained.network.config.channels):
            raise InputError(f"Of the score model and the network of {self.name}, one is for grey and one for colour.")

    def identity(self, size: int) -> dict[str, Any]:
        """What must stay the same for a run on images of that size. The hash stands for the path of the weights."""
        if self.imported:
            return identity_of(self.imported, "purifier", size) | {
                f"option {k}": v for k, v in self.options.values.items()
            }
        options = {key: value for key, value in dataclasses.asdict(self.options).items() if key != "weights"}
        weights = {"sha256": self.trained.digest()} if self.trained else {}
        return {"method": split_name(self.name)[0].lower(), **options, **weights}


def _trained_model(name: str, options: TrainedOptions) -> Model:
    """A purifier never runs on random weights."""
    weights, command = options.weights, f"'jaxpure train {options.trained_by[0]} --out DIR'"
    if not (weights and Path(weights).expanduser().exists()):
        missing = f", and {weights} does not exist" if weights else ""
        raise InputError(
            f"{name} needs trained weights{missing}. Make them with {command}, then give {name}:weights=DIR."
        )
    model = open_model(weights)
    if model.role not in options.trained_by:
        raise InputError(f"{weights} holds a {model.role} network, which {name} cannot use. Make one with {command}.")
    return model


def open_purifier(
    name: "str | torch.nn.Module", defaults: Mapping[str, Any] = {}, in_torch: bool = False, **keywords: Any
) -> PurifierSource:
    """A named purifier, with options as for `options_of`, or the user's own function, factory or PyTorch module."""
    if not isinstance(name, str) and not is_torch_module(name):
        raise InputError(f"A purifier is a name or a torch.nn.Module, not a {type(name).__name__}.")
    if not isinstance(name, str) or is_user_purifier(name):
        bare, written = split_name(name) if isinstance(name, str) else (type(name).__name__, {})
        found = import_object(bare) if isinstance(name, str) else name
        factory = Factory.of(bare, found, written, defaults, keywords) if is_factory(found) else None
        if not factory and (written or keywords):
            raise InputError(f"The purifier {bare} has no options. A factory that returns it could have some.")
        own = UserOptions(name=bare, found=found, factory=factory, in_torch=in_torch)
        return PurifierSource(name if isinstance(name, str) else bare, own)
    options = options_of(name, defaults, **keywords)
    trained = _trained_model(split_name(name)[0], options) if isinstance(options, TrainedOptions) else None
    return PurifierSource(name, options, trained)


def load_purifier(
    name: "str | torch.nn.Module", score: Score | Source = DEFAULT_SCORE, *, in_torch: bool = False, **options: Any
) -> Purify:
    """Return `purify(keys, x)` for a name that `jaxpure list` shows, with options as keywords or in the name.

    `score` is a function or a source for `load_score`, and is loaded only if the purifier needs it. Trained
    purifiers take `weights`, the folder of `jaxpure train`. The result is a pytree, from [0, 1] to [0, 1].

    "my.module:make:strength=0.3" calls a factory with its options, and with the score if it has a parameter `score`.
    `name` may also be, or name, a `torch.nn.Module` from NCHW images to purified ones. Its random operators draw from
    each image's key. `in_torch` is as for `load_score`.

    >>> import jaxpure, jax.numpy as jnp
    >>> purify = jaxpure.load_purifier("gdmp:distance=ssim", lambda x, s: -x, horizon=4)
    >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
    (2, 8, 8, 3)
    """
    keywords = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.items()}
    source = open_purifier(name, {}, in_torch, **keywords)
    if not source.options.diffuses:
        return source.build(None)
    is_loaded = callable(score) and not is_torch_module(score)
    return source.build(as_pytree(cast(Score, score)) if is_loaded else load_score(score, in_torch=in_torch))
