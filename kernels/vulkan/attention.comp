#version 450
// One workgroup for each query of each head, with an online softmax over 64 keys at a time.
// Each invocation scores one key; then each of the first ones sums one run of the output's columns.
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer Keys { uint key_words[]; };
layout(binding = 1) readonly buffer Values { uint value_words[]; };
layout(binding = 2) readonly buffer Queries { float q[]; };
layout(binding = 3) readonly buffer Mask { float mask[]; };
layout(binding = 4) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { Place in_k, in_v, in_q, in_mask, in_out; uint kv_heads, group, batch, keys, cols; };

bool reading_values;
#define WEIGHT_WORD(index) (reading_values ? value_words[index] : key_words[index])
#include "weights.glsl"

shared float weight_of[64];

float score_of(uint query, uint slot) {
    reading_values = false;
    float score = 0.0;
    for (uint run = 0u; RUN * run < cols; run++) {
        Weights weights = load_weights(row_of(in_k, slot), run, cols);
        UNROLL for (uint i = 0u; i < RUN; i++) {
            if (RUN * run + i < cols) score += weights.at[i] * q[row_of(in_q, query) + RUN * run + i];
        }
    }
    return score * inversesqrt(float(cols));
}

void main() {
    uint me = gl_LocalInvocationID.x;
    FOR_EACH_ROW(query, kv_heads * group * batch) {
        uint first_slot = query / batch / group * keys, biases = row_of(in_mask, query % batch);
        float peak = LOWEST, total = 0.0, sums[RUN];
        UNROLL for (uint i = 0u; i < RUN; i++) sums[i] = 0.0;
        for (uint first = 0u; first < keys; first += 64u) {
            // A masked slot is never read: it may hold anything.
            bool live = first + me < keys && !is_minus_infinity(mask[biases + first + me]);
            float logit = LOWEST;
            if (live) logit = score_of(query, first_slot + first + me) + mask[biases + first + me];
            float higher = max(peak, workgroup_max(logit)), fade = peak == LOWEST ? 0.0 : exp(peak - higher);
            peak = higher;
            weight_of[me] = live ? exp(logit - peak) : 0.0;
            total = total * fade + workgroup_sum(weight_of[me]);
            if (RUN * me < cols) {
                reading_values = true;
                UNROLL for (uint i = 0u; i < RUN; i++) sums[i] *= fade;
                for (uint slot = 0u; slot < min(64u, keys - first); slot++) {
                    if (weight_of[slot] == 0.0) continue;
                    Weights values = load_weights(row_of(in_v, first_slot + first + slot), me, cols);
                    UNROLL for (uint i = 0u; i < RUN; i++) sums[i] += weight_of[slot] * values.at[i];
                }
            }
        }
        UNROLL for (uint i = 0u; i < RUN; i++) {
            if (RUN * me + i < cols) result[row_of(in_out, query) + RUN * me + i] = sums[i] / max(total, 1.0);
        }
    }
}
