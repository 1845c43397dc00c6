"""The shared memory that a shader declares, once its specialisation constants are set.

A driver need not check it against the device's limit. The count leaves out padding, and any array whose
length cannot be worked out, so it is never too high.
"""

import operator
import sys
from collections.abc import Callable, Mapping

from gate.runners.backends.vulkan import shaders as spirv

OP_TYPE_BOOL, OP_TYPE_VECTOR, OP_TYPE_MATRIX, OP_TYPE_ARRAY, OP_VARIABLE = 20, 23, 24, 28, 59
OP_SPEC_CONSTANT_OP, OP_COMPOSITE_EXTRACT, OP_SELECT = 52, 81, 169
WORKGROUP = 4  # a storage class
_BOOLEANS = {41: 1, 42: 0, 48: 1, 49: 0}  # OpConstantTrue and False, and OpSpecConstantTrue and False
_POINTER_AT = {61: 2, 62: 0, 65: 2, 66: 2}  # OpLoad, OpStore and the two access chains
_OPERATIONS: dict[int, Callable[..., int]] = {
    **dict.fromkeys((113, 114), int),  # conversions
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    **dict.fromkeys((134, 135), operator.floordiv),
    **dict.fromkeys((137, 138, 139), operator.mod),
    **dict.fromkeys((166, 197), operator.or_),
    **dict.fromkeys((167, 199), operator.and_),
    168: operator.not_,
    OP_SELECT: lambda condition, chosen, other: chosen if condition else other,
    170: operator.eq,
    171: operator.ne,
    **dict.fromkeys((172, 173), operator.gt),
    **dict.fromkeys((174, 175), operator.ge),
    **dict.fromkeys((176, 177), operator.lt),
    **dict.fromkeys((178, 179), operator.le),
    **dict.fromkeys((194, 195), operator.rshift),
    196: lambda value, shift: value << min(shift, 32),
}


def shared_bytes(shader: spirv.Shader, constants: Mapping[int, bytes]) -> int:
    """0 for a module with several entry points, each of which may use other variables."""
    if len(shader.entries) > 1:
        return 0
    values, sizes = _values(shader.code, constants), dict[int, int]()
    variables, used = dict[int, int](), set[int]()
    for opcode, operands in spirv.instructions(shader.code):
        if opcode in (spirv.OP_TYPE_INT, spirv.OP_TYPE_FLOAT):
            sizes[operands[0]] = operands[1] // 8
        elif opcode == OP_TYPE_BOOL:
            sizes[operands[0]] = 4
        elif opcode in (OP_TYPE_VECTOR, OP_TYPE_MATRIX, OP_TYPE_ARRAY):
            count = values.get(operands[2], 0) if opcode == OP_TYPE_ARRAY else operands[2]
            sizes[operands[0]] = sizes.get(operands[1], 0) * count
        elif opcode == spirv.OP_TYPE_STRUCT:
            sizes[operands[0]] = sum(sizes.get(member, 0) for member in operands[1:])
        elif opcode == spirv.OP_TYPE_POINTER and operands[1] == WORKGROUP:
            sizes[operands[0]] = sizes.get(operands[2], 0)
        elif opcode == OP_VARIABLE and operands[2] == WORKGROUP:
            variables[operands[1]] = sizes.get(operands[0], 0)
        elif opcode in _POINTER_AT:
            used.add(operands[_POINTER_AT[opcode]])
    of_used = [size for variable, size in variables.items() if variable in used]
    are_aliased = "workgroupMemoryExplicitLayout" in shader.needs
    return max(of_used, default=0) if are_aliased else sum(of_used)


def _values(code: bytes, constants: Mapping[int, bytes]) -> dict[int, int]:
    """Each constant by its id. One that is negative or overflows is left out, so that signs never matter."""
    values: dict[int, int] = {}
    given: dict[int, int] = {}
    composites: dict[int, tuple[int, ...]] = {}
    for opcode, operands in spirv.instructions(code):
        value = None
        if opcode == spirv.OP_DECORATE and operands[1] == spirv.SPEC_ID and operands[2] in constants:
            given[operands[0]] = int.from_bytes(constants[operands[2]], sys.byteorder)
        elif opcode in (spirv.OP_CONSTANT, spirv.OP_SPEC_CONSTANT) or opcode in _BOOLEANS:
            value = given.get(operands[1], _BOOLEANS[opcode] if opcode in _BOOLEANS else operands[2])
        elif opcode in (spirv.OP_CONSTANT_COMPOSITE, spirv.OP_SPEC_CONSTANT_COMPOSITE):
            composites[operands[1]] = operands[2:]
        elif opcode == OP_SPEC_CONSTANT_OP and operands[2] == OP_COMPOSITE_EXTRACT:
            value = dict(enumerate(map(values.get, composites.get(operands[3], ())))).get(operands[4])
        elif opcode == OP_SPEC_CONSTANT_OP and operands[2] in _OPERATIONS:
            arguments = [values.get(operand) for operand in operands[3:]]
            if None not in arguments and not (134 <= operands[2] <= 139 and arguments[1] == 0):
                value = int(_OPERATIONS[operands[2]](*arguments))
        if value is not None and 0 <= value < 2**31:
            values[operands[1]] = value
    return values
