"""Keeping a module in full float32 precision. By default PyTorch rounds a convolution's operands to TF32 on a GPU.

PyTorch's switches apply to the whole process, and have an older and a newer interface. The older one raises an error
when it is read while the two disagree, and `cudnn.flags` and `torch.compile` read it, so both are set.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mkldnn


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    exact: Any


def _attribute(owner: Any, name: str, exact: Any) -> _Switch:
    return _Switch(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name), exact)


_OPERATIONS = (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul)
# The older switches come first, since each of them also writes some of the newer ones.
_SWITCHES = (
    _attribute(cudnn, "allow_tf32", False),
    _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    *(_attribute(operation, "fp32_precision", "ieee") for operation in _OPERATIONS),
)


def _current() -> dict[_Switch, Any]:
    """The value of each switch, without the older ones that the user's own settings have made unreadable."""
    values = {}
    for switch in _SWITCHES:
        with contextlib.suppress(RuntimeError):
            values[switch] = switch.read()
    return values


class _Holder:
    """Each device runs callbacks on its own thread. The first one to enter sets the switches, and the last restores."""

    def __init__(self) -> None:
        self._lock, self._entered = threading.Lock(), 0
        self._users_values: dict[_Switch, Any] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._entered:
                self._users_values = _current()
                for switch in self._users_values:
                    switch.write(switch.exact)
            self._entered += 1
        try:
            yield
        finally:
            with self._lock:
                self._entered -= 1
                if not self._entered:
                    for switch, value in self._users_values.items():
                        switch.write(value)


without_tf32 = _Holder()
"""A context in which PyTorch does not round the operands of float32 products or convolutions to TF32 or bfloat16."""
