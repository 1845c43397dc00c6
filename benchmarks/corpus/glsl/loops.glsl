#define EACH_ELEMENT(i, count) \
    for (uint i = gl_GlobalInvocationID.x; i < (count); i += gl_NumWorkGroups.x * gl_WorkGroupSize.x)
#define EACH_ROW(row) for (uint row = gl_WorkGroupID.x; row < rows; row += gl_NumWorkGroups.x)
#define EACH_IN_ROW(i, row) \
    for (uint i = row * cols + gl_LocalInvocationID.x; i < (row + 1) * cols; i += gl_WorkGroupSize.x)

const float LOWEST = -3.4028234e38;

// By its bits, since a driver may assume that arithmetic meets no infinity.
bool is_masked(float value) { return floatBitsToUint(value) == 0xFF800000u; }

float silu(float value) { return value / (1.0 + exp(min(-value, 80.0))); }
float gelu_argument(float value) { return 0.7978845608 * value * (1.0 + 0.044715 * value * value); }
