#extension GL_EXT_control_flow_attributes : require

#define FUNCTION
#define UNROLL [[unroll]]

// Loops over `count` items with all the invocations of the dispatch.
#define FOR_EACH(index, count) \
    for (uint index = gl_GlobalInvocationID.x; index < (count); index += gl_NumWorkGroups.x * gl_WorkGroupSize.x)

// Drivers may assume that arithmetic meets no infinity, so a mask is recognised by its bits.
#define LOWEST (-3.4028234e38)
bool is_minus_infinity(float value) { return floatBitsToUint(value) == 0xFF800000u; }

// Where an array starts in its binding, and how far apart its rows are, in elements.
struct Place {
    uint offset;
    uint stride;
};

uint row_of(Place place, uint row) { return place.offset + row * place.stride; }

#ifdef ROUND_FLOAT16_TO_NEAREST
// RoundingModeRTE. Without it a driver may truncate, as NVIDIA's do on Volta and Turing.
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4467], 4462, 16);
#endif
