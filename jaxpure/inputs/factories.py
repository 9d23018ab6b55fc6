"""Calling a user's function with the options in its name, which is written `my.module:make:strength=0.3`."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxpure.contracts.outputs import described
from jaxpure.errors import InputError, choose
from jaxpure.inputs.user_functions import call_factory
from jaxpure.settings import number, require

_CONSTANTS = {"true": True, "false": False, "none": None}
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The function's parameters that can be given by keyword."""
    return {name: each for name, each in inspect.signature(function).parameters.items() if each.kind in _BY_KEYWORD}


def _value(key: str, text: str, parameter: inspect.Parameter | None) -> Any:
    """Convert an option's text to the type of the parameter's annotation or default, or else infer the type."""
    hints = (parameter.annotation, type(parameter.default)) if parameter else ()
    kind = next((kind for hint in hints for kind in (str, bool, int, float) if hint in (kind, kind.__name__)), None)
    if kind is str:
        return text
    if kind is bool:
        require(text.lower() in ("true", "false", "1", "0"), key, text, "true or false")
        return text.lower() in ("true", "1")
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if kind is not float:
        with contextlib.suppress(ValueError):
            return int(text)
    with contextlib.nullcontext() if kind else contextlib.suppress(InputError):
        return number(key, text)
    return text


def keywords_for(
    name: str, function: Callable[..., Any], written: Mapping[str, str], reserved: Collection[str]
) -> dict[str, Any]:
    """Convert the written options to the function's keywords. The `reserved` parameters cannot be set as options."""
    own = {key.lower(): each for key, each in parameters_of(function).items() if key not in reserved}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    keywords = {}
    for typed, text in written.items():
        key = typed.replace("-", "_")
        if not (own or takes_any):
            raise InputError(f"{name} does not have any options, but it was given {typed}={text}.")
        parameter = own.get(key if takes_any and key not in reserved else choose(f"{name} option", key, own))
        keywords[parameter.name if parameter else key] = _value(key, text, parameter)
    return keywords


def is_factory(found: Any) -> bool:
    """Whether a callable builds a purifier: it requires `score`, requires no argument, or cannot accept (keys, x)."""
    if not isinstance(found, type | types.FunctionType | types.MethodType | functools.partial):
        return False
    signature = inspect.signature(found)
    needed = [name for name, p in signature.parameters.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    try:
        signature.bind("keys", "x")
    except TypeError:
        return "keys" not in needed and "x" not in needed
    return isinstance(found, type) or not needed or "score" in needed


class Factory(NamedTuple):
    """A user's function that builds a purifier, with its options."""

    name: str
    function: Callable[..., Any]
    keywords: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls,
        name: str,
        function: Callable[..., Any],
        written: Mapping[str, str],
        offered: Mapping[str, Any],
        given: Mapping[str, Any],
    ) -> "Factory":
        """Bind the options that are `written` in the name or `given` in Python.

        A factory that has a `score` parameter also receives the `offered` flags for which it has parameters.
        """
        own = parameters_of(function)
        keywords = {key: value for key, value in offered.items() if "score" in own and key in own and value is not None}
        keywords |= keywords_for(name, function, written, ("score",)) | dict(given)
        for key, parameter in own.items():
            if parameter.default is parameter.empty and key != "score" and key not in keywords:
                raise InputError(f"{name} needs a value for its option {key}. Write {name}:{key}=VALUE.")
        return cls(name, function, tuple(keywords.items()))

    @property
    def takes_score(self) -> bool:
        """Whether the factory has a parameter called `score`."""
        return "score" in parameters_of(self.function)

    def make(self, score: Any) -> Any:
        """Call the factory, and return the function or PyTorch module that it builds."""
        made = call_factory(
            self.name, self.function, **dict(self.keywords), **({"score": score} if self.takes_score else {})
        )
        if not callable(made):
            raise InputError(
                f"{self.name} returned {described(made)}. It does not have the form purify(keys, x), so it was called "
                "as a factory, which must return such a function or a torch.nn.Module."
            )
        return made
