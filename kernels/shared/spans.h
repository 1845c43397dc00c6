// What one lane of a matrix-vector kernel takes from a row at a time: a span, of one or two groups of
// 32 weights. Like blocks.h, this is in the part of C that is also GLSL.
//
// With ALIGNED, the type is Q4_0, Q8_0, Q4_K or a float, and a span is read in whole words or vectors.
// Otherwise blocks.h reads it field by field, which suits any type at any address.
// The including file defines ALIGNED, the type uvec4, and the functions word_at and vector_at.

#define GROUP 32u
#define GROUPS_IN_SPAN (!ALIGNED ? 1u : TYPE == Q4_0 || TYPE == Q4_K ? 2u : 1u)  // for 32 bytes of codes
#define SPAN (GROUP * GROUPS_IN_SPAN)

struct Span {
    Address row;
    uint index;
    uint words[12];  // of aligned blocks: loaded apart from their decoding, so that many are in flight
};

FUNCTION Span load_span(Address row, uint index) {
    Span span;
    span.row = row;
    span.index = index;
    if (ALIGNED && TYPE == Q4_K) {  // the superblock's scales, then a quarter of its codes
        Address block = row + index / 4u * block_bytes();
        UNROLL for (uint i = 0u; i < 3u; i++) {
            uvec4 vector = vector_at(block, i == 0u ? 0u : 2u * (index % 4u) + i);
            span.words[4u * i] = vector.x;
            span.words[4u * i + 1u] = vector.y;
            span.words[4u * i + 2u] = vector.z;
            span.words[4u * i + 3u] = vector.w;
        }
    } else if (ALIGNED && TYPE > BF16) {  // a pair of Q4_0 blocks, or one of Q8_0 and two bytes of its partner
        Address first = row + ((index * GROUPS_IN_SPAN * block_bytes()) & ~3u);
        UNROLL for (uint i = 0u; i < 9u; i++) span.words[i] = word_at(first, i);
    }
    return span;
}

// The first block of a pair starts on a word, so its codes straddle words. Those of the second do not.
FUNCTION Run paired_block_run(Span span, uint group, uint part) {
    bool second = (span.index * GROUPS_IN_SPAN + group) % 2u == 1u;
    uint head = 4u * group;
    Run run;
    run.scale = half_to_float(second ? span.words[head] >> 16 : span.words[head] & 0xFFFFu);
    run.bias = TYPE == Q4_0 ? -8.0f * run.scale : 0.0f;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint at = head + i + (TYPE == Q8_0 ? 4u * part : 0u);
        uint word = second ? span.words[at + 1u] : span.words[at] >> 16 | span.words[at + 1u] << 16;
        run.codes[i] = TYPE == Q8_0 ? word : (word >> (4u * part)) & 0x0F0F0F0Fu;
    }
    return run;
}

// The six-bit scales and minima are unpacked four at a time.
FUNCTION Run q4_k_run(Span span, uint group, uint part) {
    uint scales = span.words[1], minima = span.words[2], low = span.words[3];
    bool late = span.index % 4u >= 2u;
    scales = late ? (low & 0x0F0F0F0Fu) | ((scales >> 2) & 0x30303030u) : scales & 0x3F3F3F3Fu;
    minima = late ? ((low >> 4) & 0x0F0F0F0Fu) | ((minima >> 2) & 0x30303030u) : minima & 0x3F3F3F3Fu;
    uint pair = 16u * (span.index % 2u);
    Run run;
    run.scale = half_to_float(span.words[0] & 0xFFFFu) * float((scales >> pair >> (8u * group)) & 255u);
    run.bias = -half_to_float(span.words[0] >> 16) * float((minima >> pair >> (8u * group)) & 255u);
    UNROLL for (uint i = 0u; i < 4u; i++) run.codes[i] = (span.words[4u + 4u * part + i] >> (4u * group)) & 0x0F0F0F0Fu;
    return run;
}

// The first or second run of a group, in a block type.
FUNCTION Run run_of(Span span, uint group, uint part) {
    if (!ALIGNED) return load_run(span.row, 2u * span.index + part);
    return TYPE == Q4_K ? q4_k_run(span, group, part) : paired_block_run(span, group, part);
}

// The weight at `index` in a span of a float type. A row may end inside the span; zeros follow.
FUNCTION float float_of(Span span, uint index, uint cols) {
    uint col = SPAN * span.index + index, byte = index * block_bytes();
    if (!ALIGNED) return col < cols ? load_float(span.row, col) : 0.0f;
    uvec4 vector = vector_at(span.row + SPAN * span.index * block_bytes(), byte / 16u);
    uint words[4] = {vector.x, vector.y, vector.z, vector.w};
    uint bits = words[byte % 16u / 4u] >> (8u * (byte % 4u));
    return TYPE == F16 ? half_to_float(bits & 0xFFFFu) : bits_to_float(TYPE == F32 ? bits : bits << 16);
}
