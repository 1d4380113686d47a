// Norms a product's input, and rounds it to int8.
//
// A token's time is mostly the latency of this, and a branch costs as much as ten sums do. So each
// common kind of row has straight code of its own, which is chosen before the input is awaited.
// The norm's gain changes no code, and is left for later, so that no warp waits for the squares.
#pragma once
#include "layouts.cuh"
#include "operands.cuh"

// The columns that the workers take at a time. A warp then has one group.
constexpr int SLAB = 4 * WORKERS;

// Adding 1.5 x 2^23 rounds ties to even, into the low bits.
DEVICE u32 four_codes(float4 x, float factor) {
    auto code = [&](float value) { return __float_as_uint(fmaf(value, factor, 12582912)); };
    return __byte_perm(__byte_perm(code(x.x), code(x.y), 0x40),
                       __byte_perm(code(x.z), code(x.w), 0x40), 0x5410);
}

// The least that a group's largest magnitude is taken to be. Before a norm's gain, none is too
// small to matter.
DEVICE float least_range(bool is_normed) { return is_normed ? 1e-30f : 1e-5f; }

// Where a code goes so that lane 4g + t of a GEMV finds its 16 of every 64 side by side.
DEVICE int lane_order(int slot) { return (slot & ~60) | (slot & 12) << 2 | (slot & 48) >> 2; }

// How codes are stored: as bytes, as bytes in a padded matrix's slots, or bit by bit.
enum Form { BYTES, SLOTTED_BYTES, PLANES };

// What a code takes in `PLANES`.
constexpr int PLANE_BYTES = 2;

// What a bit is worth that is in this column of the one-bit product. Codes are in ones' complement
// there, so the eight worths add up to zero.
DEVICE int worth_of_column(int column) {
    return column == 7 ? -127 : 1 << (column % 4 * 2 + column / 4);
}

// Converts the codes of a warp's group into right operands of the one-bit product, two for each
// lane.
//
// A weight is its low bit less twice its high bit. A bit of its code is put opposite the low bit,
// and the complement opposite the high bit, which the product counts twice. That is the weight
// times the bit, plus twice the high bit. The excess is the same in all columns, and so cancels.
DEVICE uint2 spread_planes(u32 codes, u32 own_lane) {
    // A negative byte becomes 255, and 255 times this number is -1.
    u32 negatives;
    asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(negatives) : "r"(codes));
    codes += negatives * 0x01010101;
    // Four lanes have the fragments of one word of weights. They transpose pairs of bits, after
    // which each has two bits of all their codes, in the places of the weights.
    UNROLL for (int gap = 4; gap <= 8; gap *= 2) {
        bool takes_higher = own_lane & gap;
        u32 lower_places = gap == 4 ? 0x33333333 : 0x0f0f0f0f;
        u32 other = __shfl_xor_sync(ALL_LANES, codes, gap);
        codes = merge(codes, __funnelshift_l(other, other, takes_higher ? gap / 2 : 32 - gap / 2),
                      takes_higher ? lower_places : ~lower_places);
    }
    return {~LOW_BITS - (codes & LOW_BITS), ~LOW_BITS - (codes >> 1 & LOW_BITS)};
}

// Where a thread's first such word of a slab goes, so that lane 4g + t of a GEMV finds those of
// column g side by side for a record. The second goes four columns further.
DEVICE int plane_place(u32 own_thread) {
    u32 column = ~own_thread / 4 % 4, t = own_thread % 4, word = own_thread / 16 % 4;
    return own_thread / 64 * RECORD_COLUMNS * PLANE_BYTES + (column * 4 + t) * 16 + word * 4;
}

// Rounded activations. A GEMV has them a row after another, in lane order. A GEMM has them by
// group: the first group of all `rows`, then the second, and so on. Piece c of the 16-byte pieces
// of row r's group is then at c ^ (r % 8), so that a column of pieces spans all banks of shared
// memory.
struct Rounded {
    char* codes;
    float* group_scales;
    float* token_scales;
    int codes_per_row;
    int rows;  // With the padding to whole blocks. Zero if they are not by group.
};

struct Round {
    Input in;
    Rounded rounded;
    const int* slots;
};

// Where a row's codes and scales go.
struct RoundedPlaces {
    char* codes;
    float* group_scales;
    bool in_lane_order = true;
    u32 group_stride = 1;  // From one of its groups to the next.
    u32 swizzle = 0;

    DEVICE static RoundedPlaces of(const Rounded& all, size_t row) {
        if (all.rows)
            return {all.codes + row * GROUP, all.group_scales + row, false, u32(all.rows),
                    u32(row) % 8 * 16};
        return {all.codes + row * all.codes_per_row,
                all.group_scales + row * (all.codes_per_row / GROUP)};
    }

    DEVICE int place(u32 slot) const {
        return in_lane_order ? lane_order(slot)
                             : slot / GROUP * group_stride * GROUP + (slot % GROUP ^ swizzle);
    }
};

// What is left to multiply a row by once it is rounded.
struct Remainder {
    float token_scale;
    float squares;  // This thread's share of those that the norm's gain comes from.
};

// One row on its way. A value is its code times its group's scale, the token's scale and
// `norm_gain`. One of the two scales is 1, so that per-token sums can stay integers.
struct Rounder {
    const Input& in;
    u32 row;
    int end;           // Of the codes. It is a multiple of GROUP.
    const int* slots;  // Where each column goes, or null for its own place.
    RoundedPlaces to;

    // This awaits the work item, and has `other.set_up()` run while the input is on its way. Only a
    // row that has slots need not be whole fours.
    template <Form FORM, class Other>
    DEVICE Remainder round(const WorkItem& item, Other& other) const {
        if constexpr (FORM == SLOTTED_BYTES) {
            if (in.per_token) return round<FORM, 1, true>(item, other);
            return round<FORM, 1, false>(item, other);
        } else if (in.per_token) {
            if (end <= 2 * SLAB) return round<FORM, 2, true>(item, other);
            return round<FORM, 4, true>(item, other);
        } else if (in.norm) {
            if (end <= 2 * SLAB) return round<FORM, 2, false>(item, other);
            return round<FORM, 3, false>(item, other);
        } else {
            if (end <= 3 * SLAB) return round<FORM, 3, false, false>(item, other);
            return round<FORM, 6, false, false>(item, other);
        }
    }

    // Takes `SLABS` slabs at a time, whose loads are all in flight together.
    template <Form FORM, int SLABS, bool PER_TOKEN, bool MAY_NORM = true, class Other>
    DEVICE Remainder round(const WorkItem& item, Other& other) const {
        constexpr bool ALIGNED = FORM != SLOTTED_BYTES;
        // Only the largest batches can be followed by more.
        constexpr bool IS_ALL = ALIGNED && (SLABS == 2 || (SLABS == 3 && !MAY_NORM));
        u32 own_thread = thread();
        int own = own_thread * 4, left = in.columns - own;
        const float* values = item.mailbox.source(in.values + u64(row) * u32(in.columns)) + own;
        auto weights_at = [&](int column) {
            bool has_weights = MAY_NORM && in.norm && column < left;
            if (!ALIGNED && has_weights) return load_four<false>(in.norm + own, column, left);
            return MAY_NORM && ALIGNED ? load_if(has_weights, in.norm + own + column, 1)
                                       : float4{1, 1, 1, 1};
        };
        float4 x[SLABS], weights[SLABS];
        auto start_batch = [&](int from) {
            UNROLL for (int i = 0; i < SLABS; ++i)
                x[i] = load_four<ALIGNED>(values + from, i * SLAB, left - from);
            UNROLL for (int i = 0; i < SLABS; ++i) weights[i] = weights_at(from + i * SLAB);
        };
        item.await();
        start_batch(0);
        other.set_up();
        float smallest = least_range(in.norm), highest = smallest, range = 0, squares = 0;
        char* own_codes =
            to.codes + pinned(FORM == PLANES ? plane_place(own_thread) : to.place(own));
        float* own_scale = to.group_scales + item.warp * to.group_stride;
        int codes_left = end - own;

        for (int from = 0;;) {
            if (ALIGNED) item.mailbox.complete(x, values + from, SLAB);
            ROLLED for (int at = SLABS * SLAB; PER_TOKEN && !IS_ALL && from == 0 && at < end;
                        at += SLAB) {
                float4 later[] = {load_four<ALIGNED>(values, at, left)};
                if (ALIGNED) item.mailbox.complete(later, values + at, 0);
                highest = larger(highest, largest(later[0] * weights_at(at)));
            }
            UNROLL for (int i = 0; MAY_NORM && i < SLABS; ++i)
                squares += dot(x[i], x[i]), x[i] = x[i] * weights[i];
            if (PER_TOKEN) {
                UNROLL for (int i = 0; i < SLABS; ++i) highest = larger(highest, largest(x[i]));
                // Later batches write the same maximum again.
                float* of_warp = block_sums[1].of_warp;
                of_warp[item.warp] = max_magnitude(highest);
                sync_workers();
                range = max_magnitude(of_warp[own_thread % WORKER_WARPS]);
            }
            uint2 words[SLABS];
            float scales[SLABS];
            UNROLL for (int i = 0; i < SLABS; ++i) {
                if (!PER_TOKEN) range = max_magnitude(larger(largest(x[i]), smallest));
                u32 four = four_codes(x[i], __fdividef(127, range));
                words[i] = FORM == PLANES ? spread_planes(four, own_thread) : uint2{four, 0};
                scales[i] = PER_TOKEN ? 1 : range * (1.0f / 127);
                // This keeps the sums out of the branches below, where they would be serialized.
                asm volatile("" : "+r"(words[i].x), "+f"(scales[i]));
            }
            UNROLL for (int i = 0; i < SLABS; ++i) {
                int first = from + i * SLAB;
                if (first >= codes_left) continue;
                own_scale[u32(first) / GROUP * to.group_stride] = scales[i];
                if constexpr (FORM == SLOTTED_BYTES) {
                    ROLLED for (int k = 0; k < 4 && first + k < left; ++k)
                        to.codes[to.place(slots[first + own + k])] = char(words[i].x >> 8 * k);
                } else if constexpr (FORM == PLANES) {
                    u32* planes = reinterpret_cast<u32*>(own_codes + first * PLANE_BYTES);
                    planes[0] = words[i].x, planes[64] = words[i].y;
                } else {
                    *reinterpret_cast<u32*>(own_codes + first * to.group_stride) = words[i].x;
                }
            }
            from += SLABS * SLAB;
            if (from >= (IS_ALL ? 0 : end)) return {PER_TOKEN ? range * (1.0f / 127) : 1, squares};
            start_batch(from);
        }
    }
};

namespace steps {

// Rounds a row for a product of several jobs, every block of which reads the same codes.
DEVICE void round_rows(const Round& p, const WorkItem& item) {
    struct {
        DEVICE void set_up() {}
    } nothing;
    size_t row = item.x;
    const Rounded& to = p.rounded;
    Rounder rounder = {p.in, u32(row), to.codes_per_row, p.slots, RoundedPlaces::of(to, row)};
    Remainder left =
        p.slots ? rounder.round<SLOTTED_BYTES>(item, nothing) : rounder.round<BYTES>(item, nothing);
    block_sums[0].add(left.squares);
    sync_workers();
    float scale = left.token_scale * norm_gain(p.in);
    if (thread() == 0) to.token_scales[row] = scale;
}

}  // namespace steps

ALONE(round_rows, Round)
