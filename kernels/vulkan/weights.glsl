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

// Decoded by hand: unpackHalf2x16 may flush subnormals, and Mesa 22.3.6 crashes on it without F16C.
float half_to_float(uint bits) {
    uint size = bits & 0x7FFFu, wide = (size << 13) + ((size >= 0x7C00u ? 224u : 112u) << 23);
    if (size < 0x400u) wide = floatBitsToUint(float(size) * (1.0 / 16777216.0));
    return uintBitsToFloat(wide | (bits & 0x8000u) << 16);
}

#include "../shared/blocks.h"
