// Decoding GGUF weights, in the part of C that is also GLSL.
//
// Every block format gives each run of 16 weights one scale and one bias:
//     weight = scale * code + bias, where the code is a signed byte.
// The file that includes this one defines TYPE, FUNCTION, UNROLL, the type Address, and the functions
// load8, load16, load32, half_to_float and bits_to_float.

#define F32 0
#define F16 1
#define BF16 2
#define Q4_0 3
#define Q4_1 4
#define Q5_0 5
#define Q5_1 6
#define Q8_0 7
#define IQ4_NL 8
#define MXFP4 9
#define Q2_K 10
#define Q3_K 11
#define Q4_K 12
#define Q5_K 13
#define Q6_K 14

#define RUN 16u

struct Run {
    uint codes[4];  // four to a word
    float scale;
    float bias;
};

struct Weights {
    float at[16];
};

FUNCTION uint block_bytes() {
    if (TYPE == Q4_0 || TYPE == IQ4_NL) return 18u;
    if (TYPE == Q4_1) return 20u;
    if (TYPE == Q5_0) return 22u;
    if (TYPE == Q5_1) return 24u;
    if (TYPE == Q8_0) return 34u;
    if (TYPE == MXFP4) return 17u;
    if (TYPE == Q2_K) return 84u;
    if (TYPE == Q3_K) return 110u;
    if (TYPE == Q4_K) return 144u;
    if (TYPE == Q5_K) return 176u;
    if (TYPE == Q6_K) return 210u;
    return TYPE == F32 ? 4u : 2u;
}

FUNCTION uint load_word(Address at) {
    if (block_bytes() % 4u == 0u) return load32(at);
    if (block_bytes() % 2u == 0u) return load16(at) | load16(at + 2u) << 16;
    return load8(at) | load8(at + 1u) << 8 | load8(at + 2u) << 16 | load8(at + 3u) << 24;
}

FUNCTION float load_half(Address at) { return half_to_float(load16(at)); }

FUNCTION int signed_byte(uint word, uint index) { return int(word << (24u - 8u * index)) >> 24; }

// The field of `bits` bits at `shift` in each of four bytes.
FUNCTION uint fields(Address at, uint shift, uint bits) {
    return (load_word(at) >> shift) & (0x01010101u * ((1u << bits) - 1u));
}

// Looks four nibbles up in a table of 16 bytes.
FUNCTION uint look_up(uint nibbles, uint first, uint second, uint third, uint fourth) {
    uint codes = 0u;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint index = (nibbles >> (8u * i)) & 15u;
        uint word = index < 8u ? (index < 4u ? first : second) : (index < 12u ? third : fourth);
        codes |= ((word >> (8u * (index & 3u))) & 255u) << (8u * i);
    }
    return codes;
}

// A block of 32 is two runs. Its low nibbles are the first, and its high nibbles the second.
FUNCTION Run small_block_run(Address block, uint part) {
    Run run;
    if (TYPE == MXFP4) {  // a power of two, halved because the table is doubled
        uint exponent = load8(block);
        run.scale = bits_to_float(exponent < 2u ? 0x00200000u << exponent : (exponent - 1u) << 23);
    } else {
        run.scale = load_half(block);
    }
    run.bias = TYPE == Q4_0 ? -8.0f * run.scale : TYPE == Q5_0 ? -16.0f * run.scale : 0.0f;
    if (TYPE == Q4_1 || TYPE == Q5_1) run.bias = load_half(block + 2u);

    Address nibbles = block + (block_bytes() - 16u);
    uint fifth_bits = 0u;
    if (TYPE == Q5_0 || TYPE == Q5_1) fifth_bits = load16(nibbles - 4u + 2u * part);
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint codes = TYPE == Q8_0 ? load_word(block + 2u + 16u * part + 4u * i) : fields(nibbles + 4u * i, 4u * part, 4u);
        codes |= ((((fifth_bits >> (4u * i)) & 15u) * 0x00204081u) & 0x01010101u) << 4;  // one bit to each byte
        if (TYPE == IQ4_NL) codes = look_up(codes, 0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u);
        if (TYPE == MXFP4) codes = look_up(codes, 0x03020100u, 0x0C080604u, 0xFDFEFF00u, 0xF4F8FAFCu);
        run.codes[i] = codes;
    }
    return run;
}

// A superblock of 256 is 16 runs. Its codes lie in planes of 32 bytes, so two runs make a group.
FUNCTION Run superblock_run(Address block, uint part) {
    Run run;
    uint group = part >> 1;
    if (TYPE == Q2_K) {
        uint both = load8(block + part);
        run.scale = load_half(block + 80u) * float(both & 15u);
        run.bias = -load_half(block + 82u) * float(both >> 4);
    } else if (TYPE == Q3_K) {
        uint low = (load8(block + 96u + (part & 7u)) >> (4u * (part >> 3))) & 15u;
        uint high = (load8(block + 104u + (part & 3u)) >> (2u * (part >> 2))) & 3u;
        run.scale = load_half(block + 108u) * float(int(low | high << 4) - 32);
        run.bias = -4.0f * run.scale;
    } else if (TYPE == Q6_K) {
        run.scale = load_half(block + 208u) * float(signed_byte(load8(block + 192u + part), 0u));
        run.bias = -32.0f * run.scale;
    } else {  // six bits each; the last four groups keep their top two in the bytes of the first four
        uint scale = load8(block + 4u + (group & 3u)), least = load8(block + 8u + (group & 3u));
        uint low = load8(block + 12u + (group & 3u));
        run.scale = load_half(block) * float(group < 4u ? scale & 63u : (low & 15u) | (scale >> 6) << 4);
        run.bias = -load_half(block + 2u) * float(group < 4u ? least & 63u : (low >> 4) | (least >> 6) << 4);
    }
    UNROLL for (uint i = 0u; i < 4u; i++) {
        Address lane = block + (16u * (part & 1u) + 4u * i);
        uint codes;
        if (TYPE == Q2_K) {
            codes = fields(lane + 16u + 32u * (group >> 2), 2u * (group & 3u), 2u);
        } else if (TYPE == Q3_K) {
            codes = fields(lane + 32u + 32u * (group >> 2), 2u * (group & 3u), 2u) | fields(lane, group, 1u) << 2;
        } else if (TYPE == Q4_K) {
            codes = fields(lane + 16u + 32u * (group >> 1), 4u * (group & 1u), 4u);
        } else if (TYPE == Q5_K) {
            codes = fields(lane + 48u + 32u * (group >> 1), 4u * (group & 1u), 4u) | fields(lane + 16u, group, 1u) << 4;
        } else {
            codes = fields(lane + 64u * (group >> 2) + 32u * (group & 1u), 2u * (group & 2u), 4u);
            codes |= fields(lane + 128u + 32u * (group >> 2), 2u * (group & 3u), 2u) << 4;
        }
        run.codes[i] = codes;
    }
    return run;
}

FUNCTION Run load_run(Address row, uint index) {
    if (TYPE >= Q2_K) return superblock_run(row + (index >> 4) * block_bytes(), index & 15u);
    return small_block_run(row + (index >> 1) * block_bytes(), index & 1u);
}

FUNCTION float load_float(Address row, uint col) {
    Address at = row + col * block_bytes();
    return TYPE == F32 ? bits_to_float(load32(at)) : TYPE == F16 ? load_half(at) : bits_to_float(load16(at) << 16);
}

// The weights of a run that starts inside its row. A float row may end inside the run; zeros follow.
FUNCTION Weights load_weights(Address row, uint index, uint cols) {
    Weights weights;
    if (TYPE <= BF16) {
        UNROLL for (uint i = 0u; i < RUN; i++) {
            weights.at[i] = 0.0f;
            if (RUN * index + i < cols) weights.at[i] = load_float(row, RUN * index + i);
        }
    } else {
        Run run = load_run(row, index);
        UNROLL for (uint i = 0u; i < RUN; i++) {
            weights.at[i] = run.scale * float(signed_byte(run.codes[i >> 2], i & 3u)) + run.bias;
        }
    }
    return weights;
}

// A dot product of four signed bytes, for cards without the instruction.
FUNCTION int plain_dot4(uint a, uint b) {
    int sum = 0;
    UNROLL for (uint i = 0u; i < 4u; i++) sum += signed_byte(a, i) * signed_byte(b, i);
    return sum;
}
