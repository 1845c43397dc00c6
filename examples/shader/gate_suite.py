"""A shader, as GLSL (which needs glslc on PATH) and as SPIR-V (which needs nothing). Run `gate run` here."""

import gate

NEEDS = ["shaderFloat16", "storageBuffer16BitAccess", "shaderRoundingModeRTEFloat16"]


@gate.kernel(
    op="convert", backend="vulkan", types=["F16"], needs=NEEDS, name="from_glsl", source="to_f16.comp"
)
@gate.kernel(
    op="convert", backend="vulkan", types=["F16"], needs=NEEDS, name="from_spirv", source="to_f16.spv"
)
def to_f16(case, x, out):
    return gate.Launch(grid=min(-(-case.cols // 256), 65_535), args=[x, out, case.cols])
