"""Counting the arithmetic in a program's matrix products and convolutions, as it was lowered for this device."""

import math
import re
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxpure.kernels.cpu.arithmetic import MULTIPLICATIONS

_HIDES_PRODUCTS = re.compile("jaxpure_|callback|cudnn")


def _shapes(values: Any) -> list[list[int]]:
    return [value.type.shape for value in values]


def _dot(operation: Any) -> float:
    numbers = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
    depth = math.prod(operation.operands[0].type.shape[axis] for axis in numbers.lhs_contracting_dimensions)
    return math.prod(operation.result.type.shape) * depth


def _convolution(operation: Any) -> float:
    """The gaps that the transpose of a strided convolution puts between its input's pixels are not multiplied."""
    attributes, kernel = operation.attributes, operation.operands[1].type.shape
    outputs = kernel[stablehlo.ConvDimensionNumbers(attributes["dimension_numbers"]).kernel_output_feature_dimension]
    spread = math.prod(attributes["lhs_dilation"]) if "lhs_dilation" in attributes else 1
    return math.prod(operation.result.type.shape) * math.prod(kernel) / outputs / spread


def _custom_call(operation: Any) -> float:
    target = operation.attributes["call_target_name"].value
    if target in MULTIPLICATIONS:
        return MULTIPLICATIONS[target](_shapes(operation.operands), _shapes(operation.results))
    return math.nan if _HIDES_PRODUCTS.search(target) else 0


_COUNTS = {"stablehlo.dot_general": _dot, "stablehlo.convolution": _convolution, "stablehlo.custom_call": _custom_call}


def _constant(value: Any) -> float:
    is_constant = isinstance(value, ir.OpResult) and value.owner.operation.name == "stablehlo.constant"
    return int(value.owner.attributes["value"][0]) if is_constant else math.nan


def _turns(loop: Any) -> float:
    """The iterations of a scan, which counts up in ones between two constants. Any other loop gives NaN."""
    condition, body = (list(region.blocks[0].operations)[-1] for region in loop.regions)
    comparison = condition.operands[0].owner
    if not isinstance(comparison, stablehlo.CompareOp) or "LT" not in str(comparison.comparison_direction):
        return math.nan
    counter, end = comparison.operands
    if not isinstance(counter, ir.BlockArgument):
        return math.nan
    increment = body.operands[counter.arg_number].owner
    if not isinstance(increment, stablehlo.AddOp) or _constant(increment.rhs) != 1:
        return math.nan
    return _constant(end) - _constant(loop.operands[counter.arg_number])


def matrix_flops(lowered: jax.stages.Lowered) -> float:
    """The floating-point operations in the products of one call, which are two for each multiplication.

    A Winograd convolution is counted by the multiplications that it really performs, which are fewer than a direct
    convolution's. Padding is counted, and so is the work that a gradient recomputes. The result is NaN if a callback,
    a library's kernel or a loop of unknown length hides a product.
    """
    module: Any = lowered.compiler_ir("stablehlo")
    functions = {each.name.value: each for each in module.body.operations if each.operation.name == "func.func"}

    def in_region(region: Any) -> float:
        return sum(in_operation(each.operation) for block in region.blocks for each in block.operations)

    def in_operation(operation: Any) -> float:
        if operation.name in _COUNTS:
            return _COUNTS[operation.name](operation)
        if operation.name == "func.call":
            return in_region(functions[operation.attributes["callee"].value].body)
        inside = [in_region(region) for region in operation.regions]
        if operation.name == "stablehlo.case":
            return inside[0] if len(set(inside)) == 1 else math.nan
        return sum(inside) * _turns(operation) if operation.name == "stablehlo.while" and any(inside) else sum(inside)

    return 2.0 * in_region(functions["main"].body)
