"""Identifying a module by what it computes: a hash of every operator that it dispatches on one image.

Code, globals, attributes, hooks and modes reach a result only through those operators, their arguments and the memory
that they read. So two modules with the same fingerprint compute the same function on images of that size, unless Python
reads a tensor's values and could take another path for another image. A module that does so has no fingerprint.
"""

import contextlib
import hashlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxpure.pytorch.comparison import MAX_OPERATORS
from jaxpure.pytorch.generators import seeded
from jaxpure.pytorch.reads import TO_PYTHON, reads_values
from jaxpure.pytorch.straight_through import FloorDivisionAsDiv
from jaxpure.pytorch.trial import Shape, Trial, examples

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LEAVING_TORCH = {
    *TO_PYTHON,
    *("__dlpack__", "__repr__", "__reduce_ex__", "apply_", "map_", "map2_"),
    *("data_ptr", "const_data_ptr", "storage", "_typed_storage", "untyped_storage"),
}
"""The functions that show a tensor's values to Python without dispatching an operator that says so."""


class Fingerprint(NamedTuple):
    """The hash, and the tensors other than weights that the module read and did not compute, such as its attributes."""

    sha256: str
    constants: list[Tensor]


class _Operators(TorchDispatchMode):
    """Hashes each operator with its arguments. A tensor is a view of a numbered storage, so aliases are followed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Without this setting, the first operator imports Dynamo, which takes longer than the run."""
        return False

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.hash = hashlib.sha256()
        self.count = 0
        self.is_complete = True
        self.constants: list[Tensor] = []
        # A weak reference frees the memory, and keeps a later storage from taking the same address.
        self._storages: dict[StorageWeakRef, int] = {}
        self.note([(name, type(tensor).__name__, self._described(tensor)) for name, tensor in weights.items()])
        self.constants.clear()

    def note(self, *facts: Any) -> None:
        self.hash.update(repr(facts).encode())

    def _view(self, tensor: Tensor, is_result: bool) -> tuple[Any, ...]:
        storage, contents = tensor.untyped_storage(), None
        if (reference := StorageWeakRef(storage)) not in self._storages:
            self._storages[reference] = len(self._storages)
            if not is_result:
                memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                contents = hashlib.sha256(memory.numpy()).hexdigest()
                self.constants.append(tensor)
        layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        return self._storages[reference], contents, layout, tensor.requires_grad

    def _described(self, value: Any, is_result: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [self._described(each, is_result) for each in value]
        if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and value.is_cpu:
            return self._view(value, is_result)
        self.is_complete &= type(value) in _PLAIN
        return value if self.is_complete else None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.count += 1
        with torch._C.DisableTorchFunction():
            self.is_complete &= operator.namespace in ("aten", "profiler") and not reads_values(operator, args)
            self.note(str(operator), torch.is_grad_enabled(), self._described([args, *kwargs.items()]))
            if torch.Tag.nondeterministic_seeded in operator.tags:  # The module may have set the generator.
                self.hash.update(torch.get_rng_state().numpy())
            results = operator(*args, **kwargs)
            self.note(self._described(results, is_result=True))
        return results


class _Functions(TorchFunctionMode):
    """Adds the names of the functions that Python calls, since not all of them dispatch an operator."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        self._operators.note(name, getattr(getattr(function, "__self__", None), "__name__", None))
        self._operators.is_complete &= name not in _LEAVING_TORCH
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _observed(trial: Trial, operators: _Operators, with_autograd: bool) -> Iterator[None]:
    """Parts under `torch.compile` run eagerly here. There can be none unless Dynamo has been imported."""
    with (
        seeded(trial.generators, 0),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext(),
        torch.set_grad_enabled(with_autograd),
        operators,
        _Functions(operators),
    ):
        yield


def _gradient(output: Tensor, x: Tensor) -> Tensor | None:
    if not output.requires_grad:
        return None
    cotangent = torch.from_numpy(np.random.default_rng(0).standard_normal(output.shape, np.float32))
    # Given tensors in place of edges, `grad` would switch `_Functions` off for hooks and custom backward passes.
    return torch.autograd.grad([get_gradient_edge(output)], [get_gradient_edge(x)], [cotangent], allow_unused=True)[0]


def _fingerprint(trial: Trial, shape: Shape, weights: Mapping[str, Tensor]) -> Fingerprint | None:
    caller, operators = trial.caller, _Operators(weights)
    x, *times = examples(caller.role, shape)[0]
    operators.note(caller.role, caller.form, trial.batches, sorted(trial.draws_from))
    # As in the comparison, the module runs once for its output and once for its gradient. The runs may differ.
    with _observed(trial, operators, caller.form.needs_autograd):
        output = caller(x, *times)
    if not operators.is_complete or operators.count > MAX_OPERATORS:
        return None
    leaf = x.clone().requires_grad_()
    with _observed(trial, operators, with_autograd=True), FloorDivisionAsDiv():
        gradient = _gradient(caller(leaf, *times), leaf)
    # The results themselves cover what no mode sees, such as compiled code that writes to a tensor.
    operators.note([None if each is None else each.detach().numpy().tobytes() for each in (output, gradient)])
    return Fingerprint(operators.hash.hexdigest(), operators.constants) if operators.is_complete else None


def fingerprint(trial: Trial, shape: Shape, weights: Mapping[str, Tensor]) -> Fingerprint | None:
    """The fingerprint of the module's forward pass, backward pass and trial, or None if one run cannot identify it."""
    try:
        return _fingerprint(trial, shape, weights)
    except Exception:  # The user's code may raise anything. The comparison then reports it.
        return None
