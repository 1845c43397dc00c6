// Reductions over a workgroup of 64, through shared memory. Every invocation gets the result.
layout(local_size_x = 64) in;

shared float of_invocation[64];
shared float of_eight[8];

float over_workgroup(float value, const bool largest) {
    uint me = gl_LocalInvocationID.x;
    of_invocation[me] = value;
    barrier();
    if (me < 8u) {
        UNROLL for (uint i = 8u; i < 64u; i += 8u) value = largest ? max(value, of_invocation[me + i]) : value + of_invocation[me + i];
        of_eight[me] = value;
    }
    barrier();
    value = of_eight[0];
    UNROLL for (uint i = 1u; i < 8u; i++) value = largest ? max(value, of_eight[i]) : value + of_eight[i];
    return value;
}

float workgroup_sum(float value) { return over_workgroup(value, false); }
float workgroup_max(float value) { return over_workgroup(value, true); }

#define FOR_EACH_ROW(row, rows) for (uint row = gl_WorkGroupID.x; row < (rows); row += gl_NumWorkGroups.x)
#define FOR_EACH_COL(col, cols) for (uint col = gl_LocalInvocationID.x; col < (cols); col += gl_WorkGroupSize.x)
