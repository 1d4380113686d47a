// Ternary weights on the device, at two bits each. `src/gpu/cuda/pack.rs` writes these.
//
// A tile is 16 rows and a step is 32 columns: one left operand of the int8 tensor-core product.
// Eight steps of a tile make a record. Lane 4g + t owns four fragments of four weights in a step:
// fragment j is in row g + 8 (j % 2), from column 16 (j / 2) + 4t on.
//
// A fragment is unpacked to four bytes of 64 times the trit. Two's complement trits in the top
// bits of a byte are just that, so there is no offset to correct and no branch on a weight.
#pragma once
#include "device.cuh"

constexpr int STEPS = 8;
constexpr int RECORD_COLUMNS = 32 * STEPS;
constexpr int TWO_BIT_RECORD = 1024;
constexpr u32 TRIT_BITS = 0xc0c0c0c0;
constexpr u32 LOW_BITS = 0x55555555;  // Those that say whether a two-bit weight is present.
constexpr float TRIT_UNIT = 1.0f / 64;

struct Ternary {
    const char* records;      // By expert, then tile, then from left to right.
    const u32* starts;        // BITCOS: where each record starts, in 16 bytes, and the last ends.
    const float* row_scales;  // By tile, as the pairs of rows g and g + 8.
    const char* scales;       // By record and segment, as the same pairs. Null if rows have one.
    // Unless scale groups are multiples of 128 and rows of 4, each group is padded to whole steps.
    // Then these give the place of each column and the activation group of each step.
    const int* slots;
    const int* step_groups;
    int tiles;  // In one expert.
    int records_per_tile;
    int scale_bytes;     // For one record.
    int half_scales;     // Whether `scales` are F16 rather than F32.
};

// The scales of rows g and g + 8 in a segment, from those of a record.
DEVICE float2 scale_pair(const Ternary& w, const char* scales, int segment, int g = lane() / 4) {
    int pair = segment * 8 + g;
    float2 own = {1, 1};
    if (w.scale_bytes != 0 && !w.half_scales) own = reinterpret_cast<const float2*>(scales)[pair];
    if (w.scale_bytes != 0 && w.half_scales)
        own = from_halves(reinterpret_cast<const u32*>(scales)[pair]);
    return own;
}

DEVICE float2 row_scale_pair(const Ternary& w, size_t tile, int g) {
    return __ldg(reinterpret_cast<const float2*>(w.row_scales) + tile * 8 + g);
}

// A lane's weights in a record. In each half, the first two words are rows g and g + 8 of two
// steps, and the others are the same rows of the next two. A word has its row's four fragments from
// left to right, from the top two bits of its bytes down.
struct Weights {
    uint4 halves[2];
};

DEVICE void unpack_step(const uint4& half, int step, u32 (&fragments)[4]) {
    UNROLL for (int j = 0; j < 4; ++j)
        fragments[j] = word(half, step / 2 * 2 + j % 2) << (step % 2 * 4 + j / 2 * 2) & TRIT_BITS;
}

// A record is the first half of every lane's weights, and then the second.
struct TwoBit {
    static constexpr int TABLE_BYTES = 0;
    static constexpr bool IS_REGULAR = true;

    DEVICE static void fill_table(char*) {}

    // Where a record starts, in 16 bytes.
    DEVICE static u32 start(const Ternary&, u32 record) { return record * (TWO_BIT_RECORD / 16); }

    // `own_piece` is 16 bytes into the record for each lower lane.
    DEVICE static Weights read(const char* own_piece, const char*) {
        const uint4* pieces = reinterpret_cast<const uint4*>(own_piece);
        return {pieces[0], pieces[32]};
    }
};
