// Packed weights, at binding 0 unless WEIGHT_WORD is defined. They are
// read as words, so no 8-bit or 16-bit storage is needed.
layout(constant_id = 0) const int TYPE = 0;
#ifndef WEIGHT_WORD
layout(binding = 0) readonly buffer Packed { uint words[]; };
#define WEIGHT_WORD(index) words[index]
#endif

#define Address uint

uint load32(Address at) { return WEIGHT_WORD(at >> 2); }
uint load16(Address at) { return (load32(at) >> (8u * (at & 2u))) & 0xFFFFu; }
uint load8(Address at) { return (load32(at) >> (8u * (at & 3u))) & 0xFFu; }
float bits_to_float(uint bits) { return uintBitsToFloat(bits); }

// unpackHalf2x16 is allowed to flush subnormals, so those are decoded by hand.
float half_to_float(uint bits) {
    float subnormal = float(bits & 0x3FFu) * ((bits & 0x8000u) == 0u ? exp2(-24.0) : -exp2(-24.0));
    return (bits & 0x7C00u) == 0u ? subnormal : unpackHalf2x16(bits).x;
}

#include "../shared/blocks.h"
