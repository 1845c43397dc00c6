// Functions of one value, in the part of C that is also GLSL. The including file defines FUNCTION.

// Drops the low bits, rounding to nearest even.
FUNCTION uint round_off(uint value, uint bits) {
    return (value + (1u << (bits - 1u)) - 1u + ((value >> bits) & 1u)) >> bits;
}

// Conversions in integers, which no driver's rounding mode can change. They take a float32's bits.
FUNCTION uint bfloat16_bits(uint bits) {
    return (bits & 0x7FFFFFFFu) > 0x7F800000u ? (bits >> 16) | 0x40u : round_off(bits, 16u);
}

FUNCTION uint float16_bits(uint bits) {
    uint sign = (bits >> 16) & 0x8000u, size = bits & 0x7FFFFFFFu, exponent = size >> 23;
    if (size > 0x7F800000u) return sign | 0x7E00u;
    if (exponent >= 143u) return sign | 0x7C00u;
    if (exponent >= 113u) return sign | round_off(size - (112u << 23), 13u);  // may carry into infinity
    if (exponent >= 102u) return sign | round_off((size & 0x7FFFFFu) | 0x800000u, 126u - exponent);
    return sign;
}

// x * sigmoid(logit). The cap keeps the divisor where Vulkan promises an accurate division.
FUNCTION float gated(float x, float logit) { return x / (1.0f + exp(min(-logit, 80.0f))); }

FUNCTION float silu_of(float x) { return gated(x, x); }

// 0.5 * (1 + tanh(t)) is sigmoid(2t), which has no inf / inf at large t.
FUNCTION float gelu_of(float x) { return gated(x, 1.5957691216f * (x + 0.044715f * x * x * x)); }
