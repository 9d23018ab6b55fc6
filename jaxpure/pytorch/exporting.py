"""From a module to a `Program`, through `torch.export` and its decompositions."""

import contextlib
import io
import logging
import operator
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from jaxpure.errors import cause_of, raised_by_user
from jaxpure.pytorch.calls import Call, Named, Result
from jaxpure.pytorch.modules import copy_with_same_weights
from jaxpure.pytorch.operators.table import OPERATORS
from jaxpure.pytorch.program import Program, Untranslatable
from jaxpure.pytorch.reads import Recording, Replaying

_aten = torch.ops.aten
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_ASSERTION, _ITEM = _aten._assert_tensor_metadata.default, _aten._local_scalar_dense.default


def operator_name(target: Any) -> str:
    """The operator's name as a key of `OPERATORS`."""
    return str(target).removeprefix("aten.")


class _DataIsDetached(TorchFunctionMode):
    """Replaces `x.data`, which would leave the trace, by `x.detach()`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if function == Tensor.data.__get__ else function(*args, **(kwargs or {}))


class _Traced(nn.Module):
    def __init__(self, module: nn.Module, replaying: Replaying | None) -> None:
        super().__init__()
        self.module, self._replaying = module, replaying or contextlib.nullcontext()

    def forward(self, *inputs: Tensor) -> Tensor:
        with _DataIsDetached(), self._replaying:
            return self.module(*inputs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence `torch.export`, which warns of PyTorch's internals, and on failure prints the graph so far."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _insert_after(node: fx.Node, function: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        added = node.graph.call_function(function, (node,))
    added.meta = dict(node.meta)
    return added


def _keep_what_decomposing_drops(exported: torch.export.ExportedProgram) -> None:
    """Decomposition forgets `no_grad`, and removes unread random calls, which would shift the later noise samples."""
    graphs = [part for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule)]
    for part in graphs:
        for node in list(part.graph.nodes):
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                for output in [user for user in node.users if isinstance(user.meta.get("val"), Tensor)]:
                    detached = _insert_after(output, _aten.detach.default)
                    output.replace_all_uses_with(detached, lambda user, own=detached: user is not own)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_random and isinstance(node.meta.get("val"), Tensor):
                _insert_after(node, _ASSERTION).meta["val"] = None
        part.recompile()


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Dropout, decomposed so that it takes the same noise sample as PyTorch's own does on a CPU."""
    kept = torch.ones_like(x) * (p < 1) if train is False or p in (0, 1) else _aten.bernoulli.p(x, 1 - p)
    return x * kept / (1 if train is False or p == 1 else 1 - p), kept.bool()


def _decomposed(traced: _Traced, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    try:
        with _quietly():
            exported = torch.export.export(traced, inputs, strict=False)
            _keep_what_decomposing_drops(exported)
            table = torch.export.default_decompositions()
            for kept in [each for each in table if operator_name(each) in OPERATORS]:
                del table[kept]
            table[_aten.native_dropout.default] = _dropout
            table.update(get_decompositions([_aten.grid_sampler_2d.default]))
            return exported.run_decompositions(table)
    except GuardOnDataDependentSymNode as error:
        _, _, line = (raised_by_user(error) or "").partition("\n")
        raise Untranslatable(f"has control flow that depends on the values in a tensor.\n{line}".strip()) from error
    except Exception as error:  # Exporting runs the user's code, and fails in many ways of its own.
        raise Untranslatable(f"cannot be exported by torch.export. {cause_of(error)}") from error


def _results(node: fx.Node) -> dict[int, Result]:
    def result(node: fx.Node) -> Result:
        tensor, readers = node.meta["val"], [user for user in node.users if user.target is not _ASSERTION]
        dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
        return Result(node.name, tuple(tensor.shape), dtype, len(readers) > 1)

    if isinstance(node.meta.get("val"), Tensor):
        return {0: result(node)}
    return {user.args[1]: result(user) for user in node.users if user.users}


def _strided_places(node: fx.Node) -> np.ndarray:
    """Which entry of its input each entry of an `as_strided` view is."""
    source, view = node.args[0].meta["val"], node.meta["val"]
    memory = torch.full((source.untyped_storage().nbytes() // source.element_size(),), -1, device="cpu")
    entries = memory.as_strided(source.shape, source.stride(), source.storage_offset()).numpy()
    entries[...] = np.arange(source.numel()).reshape(source.shape)
    places = memory.as_strided(view.shape, view.stride(), view.storage_offset()).numpy()
    if (places < 0).any():
        raise Untranslatable("reads memory outside a tensor, with aten.as_strided.")
    return places


def _name_in_python(node: fx.Node) -> str:
    """The function that the module called, such as torch.linalg.svd, of which the node may be only a part."""
    _, called = node.meta.get("torch_fn") or (None, str(getattr(node.target, "__name__", node.target)))
    name = called.removesuffix(".default").rpartition(".")[2].strip("_")
    return re.sub("^(linalg|special|fft)_", r"\1.", name) + "()"


def _call(node: fx.Node) -> Call:
    """The node as a `Call`, with the defaults of its schema filled in, since a graph leaves them out."""
    if operator_name(node.target) not in OPERATORS:
        return Call(_name_in_python(node), [], {}, _results(node))
    arguments, options = [], {}
    for place, formal in enumerate(node.target._schema.arguments):
        given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        given = _with_names(given)
        if not formal.kwarg_only:
            arguments.append(given)
        elif formal.name not in _PLACEMENT:
            options[formal.name] = given
    if node.target is _aten.as_strided.default:
        arguments[1:] = [_strided_places(node)]
    return Call(operator_name(node.target), arguments, options, _results(node))


def _with_names(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_with_names(each) for each in argument]
    return Named(argument.name) if isinstance(argument, fx.Node) else argument


def _calls(graph: fx.Graph) -> list[Call]:
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    return [_call(node) for node in nodes if node.target not in (operator.getitem, _ASSERTION)]


def _program(
    module: nn.Module, inputs: tuple[Tensor, ...], weights: Mapping[str, Tensor], replaying: Replaying | None = None
) -> Program:
    traced = _Traced(copy_with_same_weights(module), replaying)
    exported = _decomposed(traced, inputs)
    if exported.range_constraints or any(node.target is _ITEM for node in exported.graph.nodes):
        raise Untranslatable(
            "reads a Python number or a shape from the values in a tensor, as item() or indexing with a boolean mask "
            "does."
        )
    calls, signature = _calls(exported.graph), exported.graph_signature
    names = {id(tensor): name for name, tensor in weights.items()}
    held = dict([*traced.named_parameters(remove_duplicate=False), *traced.named_buffers(remove_duplicate=False)])
    read, constants = {}, {}
    for spec in (spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT):
        tensor = held[spec.target] if spec.target in held else exported.constants[spec.target]
        if id(tensor) in names:
            read[spec.arg.name] = names[id(tensor)]
        elif isinstance(tensor, Tensor):
            constants[spec.arg.name] = tensor.numpy(force=True).copy()
        else:  # A generator, or a custom operator's object. The module is refused for either, so a zero will do.
            constants[spec.arg.name] = np.zeros(())
    (output,) = (spec.arg.name for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    return Program(list(signature.user_inputs), read, constants, calls, output)


class Exported(NamedTuple):
    """A program, and the reasons to refuse it. If there is a reason, the program serves only to find further ones."""

    program: Program
    reasons: list[str]


def export(module: nn.Module, inputs: tuple[Tensor, ...], weights: Mapping[str, Tensor]) -> Exported:
    """Export the module at the shapes of `inputs`. The program reads `weights` by name; other tensors are constants.

    If the export fails, the module is run on real tensors, and is exported again with the constant values that Python
    read in that run.
    """
    try:
        return Exported(_program(module, inputs, weights), [])
    except Untranslatable as error:
        failure = error
    recording = Recording(inputs)
    with contextlib.suppress(Exception), recording.dependence, recording:  # The export's error is then raised.
        module(*inputs)
    constant = {place: read for place, read in recording.reads.items() if read.line is None}
    if constant:
        try:
            return Exported(_program(module, inputs, weights, Replaying(constant)), [])
        except Untranslatable as error:
            failure = error
    if len(constant) == len(recording.reads):
        raise failure
    replaying = Replaying(recording.reads)
    try:
        return Exported(_program(module, inputs, weights, replaying), _reasons_of(replaying))
    except Untranslatable as error:
        raise Untranslatable(*_reasons_of(replaying), *error.args) from error


def _reasons_of(replaying: Replaying) -> list[str]:
    reason = (
        "reads tensor values in Python that depend on the image or on noise, as an if statement, item(), numpy() or "
        "indexing with a boolean mask does."
    )
    return ["\n  ".join([reason, *replaying.lines])] if replaying.lines else []
