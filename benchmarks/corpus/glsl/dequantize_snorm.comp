#version 450
#include "loops.glsl"

layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer W { uint w[]; };
layout(binding = 1) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Arguments { uint count; };

void main() {
    EACH_ELEMENT(i, count) {
        uint block = i / 32 * 34, code = block + 2 + i % 32;  // in bytes
        float scale = unpackHalf2x16(w[block / 4])[block / 2 % 2];
        result[i] = scale * round(127.0 * unpackSnorm4x8(w[code / 4])[code % 4]);
    }
}
