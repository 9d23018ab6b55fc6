"""Diffusion-based adversarial purification in JAX and Flax.

The names in `__all__` are the public Python interface. They are imported on first use, so that the command
line starts without waiting for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxpure import blocks as blocks
    from jaxpure.api.data import load_data as load_data
    from jaxpure.api.results import load_run as load_run
    from jaxpure.api.running import run as run
    from jaxpure.attacks.pgd import pgd as pgd
    from jaxpure.checks.audit import audit as audit
    from jaxpure.diffusion.noise import image_keys as image_keys
    from jaxpure.errors import InputError as InputError
    from jaxpure.evaluation.evaluate import evaluate as evaluate
    from jaxpure.inputs.models import load_classifier as load_classifier
    from jaxpure.inputs.models import load_score as load_score
    from jaxpure.inputs.purifiers import load_purifier as load_purifier
    from jaxpure.purifiers.diffusion import diffusion_purifier as diffusion_purifier
    from jaxpure.pytorch.to_torch import to_torch as to_torch
    from jaxpure.study.gains import gains as gains

__version__ = "0.2.0"

_MODULES = {
    "InputError": "errors",
    "audit": "checks.audit",
    "diffusion_purifier": "purifiers.diffusion",
    "evaluate": "evaluation.evaluate",
    "gains": "study.gains",
    "image_keys": "diffusion.noise",
    "load_classifier": "inputs.models",
    "load_data": "api.data",
    "load_purifier": "inputs.purifiers",
    "load_run": "api.results",
    "load_score": "inputs.models",
    "pgd": "attacks.pgd",
    "run": "api.running",
    "to_torch": "pytorch.to_torch",
}
__all__ = sorted([*_MODULES, "blocks"])


def __getattr__(name: str) -> Any:
    if name == "blocks":
        return importlib.import_module("jaxpure.blocks")
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxpure' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxpure.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
