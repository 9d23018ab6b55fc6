"""A user's own attack."""

import dis
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.defence import Defence
from jaxpure.contracts.outputs import described
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError, RunError
from jaxpure.inputs.factories import keywords_for
from jaxpure.inputs.user_functions import import_object
from jaxpure.protocols import Images, Keys
from jaxpure.purifiers.catalogue import split_name


@jax.jit
def _defended(defence: Defence, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
    return defence(keys, x)


def _plain(values: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted((key, value) for key, value in values.items() if isinstance(value, int | float | str))


def _visible_parts(function: Any) -> list[Any]:
    """Its source, and the numbers and texts that it is bound to or reads from outside without changing them."""
    if isinstance(function, functools.partial):
        return [_plain(dict(enumerate(function.args))), _plain(function.keywords), *_visible_parts(function.func)]
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        return [_plain(getattr(function.__self__, "__dict__", {})), *_visible_parts(function.__func__)]
    if not inspect.isfunction(function):
        return _visible_parts(function.__call__) if inspect.ismethod(function.__call__) else []
    try:
        source: Any = inspect.getsource(function)
    except OSError:  # It was typed at a prompt.
        source = (function.__code__.co_code, _plain(dict(enumerate(function.__code__.co_consts))))
    outer = inspect.getclosurevars(function)
    changed = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("STORE_")}
    read = {name: value for name, value in {**outer.globals, **outer.nonlocals}.items() if name not in changed}
    return [source, _plain(read), _plain(function.__kwdefaults__ or {})]


class UserAttack(NamedTuple):
    """`function(logits, keys, x, labels, *, norm, budget)`. It is called outside `jit`, so it may be any Python."""

    name: str
    function: Callable[..., Any]
    keywords: Mapping[str, Any]

    @classmethod
    def open(cls, text: str, target: int | None) -> "UserAttack":
        """From "package.module:name:option=value". One that is to aim at a `target` must take that keyword."""
        name, written = split_name(text)
        function = import_object(name)
        keywords = keywords_for(name, function, written, ("logits", "keys", "x", "labels", "norm", "budget", "target"))
        keywords |= {} if target is None else {"target": target}
        try:
            inspect.signature(function).bind(*range(4), norm=None, budget=None, **keywords)
        except TypeError as error:
            call = f"attack(logits, keys, x, labels, *, {', '.join(['norm', 'budget', *keywords])})"
            raise InputError(f"{name} cannot be called as {call}: {error}.") from None
        return cls(name, function, keywords)

    def identity(self) -> dict[str, Any]:
        """A hash of what can be seen without running it, since an attack may take hours and draw as it likes."""
        return {"sha256": hashlib.sha256(repr(_visible_parts(self.function)).encode()).hexdigest()}

    def __call__(self, view: Defence, keys: Keys, data: Dataset, ball: Ball) -> Float[np.ndarray, "batch h w c"]:
        """What it returns, which is finite and of the right shape, but may lie anywhere."""
        logits, x, labels = jax.tree_util.Partial(_defended, view), jnp.asarray(data.floats()), jnp.asarray(data.labels)
        found = self.function(logits, keys, x, labels, norm=ball.norm, budget=ball.budget, **self.keywords)
        if getattr(found, "shape", None) != x.shape or np.asarray(found).dtype.kind != "f":
            raise InputError(f"{self.name} returns {described(found)}, but must return floats of shape {x.shape}.")
        images = np.asarray(found, np.float32)
        for image in data.ids[~np.isfinite(images).all((1, 2, 3))]:
            raise RunError(f"{self.name} returns values that are not finite for image {image}. It was not scored.")
        return images
