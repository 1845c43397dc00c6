"""Setting a shader's workgroup size through its specialisation constants, and checking it."""

import math
import sys
from collections.abc import Mapping, Sequence

from gate.runners.backends.base import KernelFault
from gate.runners.backends.staging import ResolvedLaunch
from gate.runners.backends.vulkan.shaders import LocalSize


def constants_for(step: ResolvedLaunch, axes: Sequence[LocalSize]) -> dict[int, bytes]:
    """The launch's constants, with those that make the workgroup size its `block`."""
    constants, name = dict(step.constants), step.source.name
    if step.block is None:
        return constants
    for letter, axis, wanted in zip("xyz", axes, step.block, strict=True):
        problem = None
        if not 0 < wanted < 2**32:
            problem = "that is no workgroup size"
        elif axis.constant_id is not None:
            constants.setdefault(axis.constant_id, wanted.to_bytes(4, sys.byteorder))
            if (size := _size(axis, constants)) != wanted:
                problem = f"constant {axis.constant_id}, which sets it in {name}, is already {size}"
        elif axis.default is None:
            problem = f"gate cannot tell how {name} sets it; use constants= instead"
        elif axis.default != wanted:
            problem = f"{name} fixes local_size_{letter} at {axis.default}"
        if problem:
            raise KernelFault("launch_error", f"block is {wanted} along {letter}, and {problem}")
    return constants


def check_size(
    name: str,
    axes: Sequence[LocalSize],
    constants: Mapping[int, bytes],
    *,
    max_sizes: Sequence[int],
    max_invocations: int,
) -> None:
    """Refuse a size that was never set, or is past the device's limits. Drivers check neither."""
    sizes = [size for axis in axes if (size := _size(axis, constants)) is not None]
    if len(sizes) < len(axes):
        return
    ids = [axis.constant_id for axis in axes if axis.constant_id is not None]
    if ids and math.prod(sizes) == 1 and not any(index in constants for index in ids):
        message = f"{name} takes its workgroup size from specialisation constant {ids[0]}, which is left at 1"
        raise KernelFault("launch_error", f"{message}: give block= the size that your host code sets")
    for letter, size, limit in zip("xyz", sizes, max_sizes, strict=True):
        if not 0 < size <= limit:
            message = f"the workgroup size of {name} is {size} along {letter}"
            raise KernelFault("launch_error", f"{message}, and the device allows 1 to {limit}")
    if math.prod(sizes) > max_invocations:
        message = f"a workgroup of {name} has {math.prod(sizes)} invocations"
        raise KernelFault("launch_error", f"{message}, and the device allows {max_invocations}")


def check_whole_subgroups(
    name: str, axes: Sequence[LocalSize], constants: Mapping[int, bytes], subgroup_size: int
) -> None:
    """A cooperative matrix is spread over a whole subgroup (VUID 10163)."""
    if (size := _size(axes[0], constants)) and size % subgroup_size:
        message = f"{name} uses cooperative matrices, so its workgroup size along x must be a multiple of"
        raise KernelFault(
            "launch_error", f"{message} the device's subgroup size, {subgroup_size}; it is {size}"
        )


def _size(axis: LocalSize, constants: Mapping[int, bytes]) -> int | None:
    if axis.constant_id is not None and axis.constant_id in constants:
        return int.from_bytes(constants[axis.constant_id], sys.byteorder)
    return axis.default
