"""The kernels that a compiled GPU program launches in one step of its chain, and the bytes that they move.

The count assumes that a kernel reads each of its operands once and writes its results. It ignores caches, and the bytes
that cuDNN moves inside a call.
"""

import math
import re
from typing import NamedTuple

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_CONTROL = {"while", "conditional", "call"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")


class Instruction(NamedTuple):
    """`size` is the bytes of its results, and `calls` names the computations that it runs."""

    name: str
    operation: str
    size: int
    operands: list[str]
    calls: list[str]
    convolves: bool


Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    name: str
    bytes_moved: int


def _size(shapes: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays)


def _parsed(text: str) -> dict[str, Computation]:
    module: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            current = module[header[1]] = {}
        elif module and (found := _INSTRUCTION.match(line)):
            name, shapes, operation, operands, attributes = found.groups("")
            calls = re.findall(r"%([\w.-]+)", attributes.partition("metadata=")[0].partition("control-pred")[0])
            operands = [operands] if operation == "parameter" else re.findall(r"%([\w.-]+)", operands)
            convolves = "__cudnn$conv" in attributes
            current[name] = Instruction(name, operation, _size(shapes), operands, calls, convolves)
    return module


def _fusion_bytes(fusion: Instruction, inside: Computation) -> int:
    """An operand that is only sliced counts by its slices, and one that is updated in place by the update."""
    total = fusion.size
    for parameter in (each for each in inside.values() if each.operation == "parameter"):
        views = {parameter.name}
        for each in inside.values():
            views |= {each.name} if each.operation == "bitcast" and each.operands[0] in views else set()
        users = [each for each in inside.values() if views & set(each.operands) and each.name not in views]
        first_of = [user.operation if user.operands[0] in views else None for user in users]
        if first_of == ["dynamic-update-slice"]:
            total += inside[users[0].operands[1]].size - parameter.size
        elif users and set(first_of) <= _SLICES:
            total += min(parameter.size, sum(user.size for user in users))
        else:
            total += parameter.size
    return total


def _kernels(module: dict[str, Computation], name: str) -> list[Kernel]:
    found, computation = [], module[name]
    for each in computation.values():
        if each.operation in _CONTROL:
            found += [kernel for called in each.calls for kernel in _kernels(module, called)]
        elif each.operation == "fusion":
            found.append(Kernel(each.name, _fusion_bytes(each, module[each.calls[0]])))
        elif each.operation not in _NO_KERNEL and not each.operation.endswith("-done"):
            found.append(Kernel(each.name, each.size + sum(computation[other].size for other in each.operands)))
    return found


def step_kernels(text: str) -> list[Kernel]:
    """The kernels of one iteration of each innermost loop that convolves. A gradient has two such loops."""
    module = _parsed(text)

    def within(instruction: Instruction) -> list[Instruction]:
        controlled = instruction.calls if instruction.operation in _CONTROL else []
        return [inner for name in controlled for each in module[name].values() for inner in (each, *within(each))]

    def is_chain(instruction: Instruction) -> bool:
        return instruction.operation == "while" and any(each.convolves for each in within(instruction))

    chains = [each for computation in module.values() for each in computation.values() if is_chain(each)]
    innermost = [chain for chain in chains if not any(map(is_chain, within(chain)))]
    if not innermost:
        raise ValueError("The program has no loop with a cuDNN convolution.")
    return [kernel for chain in innermost for name in chain.calls for kernel in _kernels(module, name)]
