// A token's activations in shared memory, and their product with a span. With INT8 they are quantised
// on the way in, which spares a launch. This too is in the part of C that is also GLSL.
//
// The including file defines THREAD, SHARED, KEPT_COLS (a multiple of STAGED_COLS), the type vec4, and
// the functions barrier and either byte_to_float or, with INT8, float_to_bits and dot4.

#define STAGERS 256u  // the threads that stage, a run each
#define STAGED_COLS (RUN * STAGERS)
#define KEPT_SPANS (KEPT_COLS / SPAN)
#define RUNS_IN_SPAN (SPAN / RUN)

struct Activations {
    vec4 at[4];  // one run
};

#ifdef INT8

SHARED uvec4 x_codes[RUNS_IN_SPAN][KEPT_SPANS];  // in this order, neighbouring lanes read different banks
SHARED float x_scales[KEPT_COLS / GROUP];
SHARED float peaks[STAGERS];

FUNCTION float peak_of(vec4 x) { return max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w))); }

// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the low bits.
FUNCTION uint code_of(float value) { return float_to_bits(value + 12582912.0f) & 255u; }

FUNCTION uint codes_of(vec4 x, float steps) {
    return code_of(x.x * steps) | code_of(x.y * steps) << 8 | code_of(x.z * steps) << 16 | code_of(x.w * steps) << 24;
}

FUNCTION int add_dots(int sum, uvec4 a, uvec4 b) { return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum)))); }

// All threads call this together, each stager with its own run of the columns from `col` on.
FUNCTION void stage(Activations x, uint col) {
    uint run = col % KEPT_COLS / RUN + THREAD;
    if (THREAD < STAGERS) peaks[THREAD] = max(max(peak_of(x.at[0]), peak_of(x.at[1])), max(peak_of(x.at[2]), peak_of(x.at[3])));
    barrier();  // after which, too, nobody is reading what this replaces
    if (THREAD < STAGERS) {
        float peak = max(peaks[THREAD], peaks[THREAD ^ 1u]), steps = peak > 1e-36f ? 127.0f / peak : 0.0f;
        uvec4 codes = {codes_of(x.at[0], steps), codes_of(x.at[1], steps), codes_of(x.at[2], steps), codes_of(x.at[3], steps)};
        x_codes[run % RUNS_IN_SPAN][run / RUNS_IN_SPAN] = codes;
        if (run % 2u == 0u) x_scales[run / 2u] = peak / 127.0f;
    }
    barrier();
}

#define Products int

// Adds the products of a run's codes with the activations at `part` of the span in `slot`.
FUNCTION int add_products(int sum, Run run, uint slot, uint part) {
    uvec4 codes = {run.codes[0], run.codes[1], run.codes[2], run.codes[3]};
    return add_dots(sum, codes, x_codes[part][slot]);
}

// Adds those activations themselves, which go with the weights' bias.
FUNCTION int add_x(int sum, uint slot, uint part) {
    uvec4 ones = {0x01010101u, 0x01010101u, 0x01010101u, 0x01010101u};
    return add_dots(sum, ones, x_codes[part][slot]);
}

FUNCTION float x_scale(uint slot, uint group) { return x_scales[GROUPS_IN_SPAN * slot + group]; }

#else

SHARED vec4 x_values[KEPT_SPANS][4u * RUNS_IN_SPAN + 1u];  // a spare vector spreads lanes over the banks
SHARED float x_sums[KEPT_COLS / RUN];

FUNCTION void stage(Activations x, uint col) {
    uint run = col % KEPT_COLS / RUN + THREAD;
    barrier();
    if (THREAD < STAGERS) {
        float sum = 0.0f;
        UNROLL for (uint i = 0u; i < 4u; i++) {
            x_values[run / RUNS_IN_SPAN][4u * (run % RUNS_IN_SPAN) + i] = x.at[i];
            sum += x.at[i].x + x.at[i].y + x.at[i].z + x.at[i].w;
        }
        if (TYPE > BF16) x_sums[run] = sum;
    }
    barrier();
}

FUNCTION float add_dot(float sum, vec4 a, vec4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

FUNCTION float code_at(uint codes, uint index) {
    return byte_to_float(codes, index, TYPE == Q8_0 || TYPE == IQ4_NL || TYPE == MXFP4);
}

#define Products float

FUNCTION float add_products(float sum, Run run, uint slot, uint part) {
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint word = run.codes[i];
        vec4 codes = {code_at(word, 0u), code_at(word, 1u), code_at(word, 2u), code_at(word, 3u)};
        sum = add_dot(sum, codes, x_values[slot][4u * part + i]);
    }
    return sum;
}

FUNCTION float add_x(float sum, uint slot, uint part) { return sum + x_sums[RUNS_IN_SPAN * slot + part]; }

FUNCTION float x_scale(uint slot, uint group) { return 1.0f; }

FUNCTION float floats_times_x(Span span, uint cols) {
    float sum = 0.0f;
    UNROLL for (uint i = 0u; i < GROUP; i += 4u) {
        vec4 w = {float_of(span, i, cols), float_of(span, i + 1u, cols), float_of(span, i + 2u, cols), float_of(span, i + 3u, cols)};
        sum = add_dot(sum, w, x_values[span.index % KEPT_SPANS][i / 4u]);
    }
    return sum;
}

#endif

// Turns the products of some weights' codes into those of the weights.
FUNCTION float scaled(Run run, Products products, Products x_sum) {
    return TYPE == Q8_0 ? run.scale * float(products) : run.scale * float(products) + run.bias * float(x_sum);
}

// One group of a span, times the staged activations of its columns.
FUNCTION float group_times_x(Span span, uint group, uint cols) {
#ifndef INT8
    if (TYPE <= BF16) return floats_times_x(span, cols);
#endif
    uint slot = span.index % KEPT_SPANS, part = 2u * group;
    Run first = run_of(span, group, 0u), second = run_of(span, group, 1u);
    Products zero = Products(0), products = add_products(zero, first, slot, part), x_sum = add_x(zero, slot, part);
    if (TYPE == Q2_K || TYPE == Q3_K || TYPE == Q6_K) {  // each run has a scale of its own
        float rest = scaled(second, add_products(zero, second, slot, part + 1u), add_x(zero, slot, part + 1u));
        return x_scale(slot, group) * (scaled(first, products, x_sum) + rest);
    }
    return x_scale(slot, group) * scaled(first, add_products(products, second, slot, part + 1u), add_x(x_sum, slot, part + 1u));
}
