// Products with matrices that are not ternary: heads, routers and ordinary models.
//
// Weights keep their ggml type and activations stay floats. A lane takes 16 columns at a time, and
// a warp four rows, so that each activation it loads is used four times.
#pragma once
#include "operands.cuh"

// ggml's ids.
enum Encoding : int { F32 = 0, F16 = 1, Q8_0 = 8, Q4_K = 12, Q6_K = 14, BF16 = 30 };

// Rows are as in ggml, padded with zeros to 16 values and 16 bytes. For aligned loads, a Q8_0 row
// has all its codes before all its scales, and a Q6_K block is padded to 224 bytes.
struct Dense {
    const char* rows;
    u64 row_bytes;
    int tiles;  // Of 16 rows, in one expert.
    int columns;
    Encoding encoding;
};

template <class T>
DEVICE T read(const char* bytes) {
    return __ldg(reinterpret_cast<const T*>(bytes));
}

// Each weight is read once, so it passes the L1 cache by and leaves that to the activations.
template <>
DEVICE uint4 read<uint4>(const char* bytes) {
    uint4 x;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
        : "l"(bytes));
    return x;
}

// Byte i of a word less `zero`. Putting it in a float's mantissa is faster than converting it.
DEVICE float byte_less(u32 bytes, int i, float zero) {
    return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + i)) - (8388608 + zero);
}

// Writes the values of the `g`-th 16 columns of a row, less a factor that it returns.
template <Encoding ENCODING>
DEVICE float decode(const char* row, int columns, int g, float (&values)[16]) {
    if constexpr (ENCODING == F32) {
        UNROLL for (int i = 0; i < 16; ++i) {
            values[i] = __uint_as_float(word(read<uint4>(row + g * 64 + i / 4 * 16), i % 4));
        }
        return 1;
    } else if constexpr (ENCODING == F16 || ENCODING == BF16) {
        uint4 halves[2] = {read<uint4>(row + g * 32), read<uint4>(row + g * 32 + 16)};
        UNROLL for (int i = 0; i < 16; ++i) {
            u32 bits = word(halves[i / 8], i / 2 % 4) >> i % 2 * 16;
            values[i] = ENCODING == F16 ? from_half(u16(bits)) : __uint_as_float(bits << 16);
        }
        return 1;
    } else if constexpr (ENCODING == Q8_0) {
        uint4 codes = read<uint4>(row + g * 16);
        UNROLL for (int i = 0; i < 16; ++i)
            values[i] = byte_less(word(codes, i / 4) ^ 0x80808080, i % 4, 128);
        return from_half(read<u16>(row + columns + g / 2 * 2));
    } else if constexpr (ENCODING == Q4_K) {
        const char* block = row + g / 16 * 144;
        int j = g % 16 / 2;
        uint4 head = read<uint4>(block), codes = read<uint4>(block + 16 + j / 2 * 32 + g % 2 * 16);
        // Twelve bytes hold eight 6-bit scales and eight 6-bit offsets, each for 32 values.
        u32 a = head.y >> j % 4 * 8, b = head.z >> j % 4 * 8, c = head.w >> j % 4 * 8;
        float scale = from_halves(head.x).x * (j < 4 ? a & 63 : (c & 15) | (a >> 2 & 48));
        float offset = from_halves(head.x).y * (j < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48));
        UNROLL for (int i = 0; i < 16; ++i) {
            values[i] =
                byte_less(word(codes, i / 4) >> j % 2 * 4 & 0x0f0f0f0f, i % 4, 0) * scale - offset;
        }
        return 1;
    } else {
        const char* block = row + g / 16 * 224;
        int half = g % 16 / 8, quarter = g % 8 / 2;
        uint4 low = read<uint4>(block + half * 64 + quarter % 2 * 32 + g % 2 * 16);
        uint4 high = read<uint4>(block + 128 + half * 32 + g % 2 * 16);
        UNROLL for (int i = 0; i < 16; ++i) {
            u32 codes = (word(low, i / 4) >> quarter / 2 * 4 & 0x0f0f0f0f) |
                        (word(high, i / 4) >> quarter * 2 & 0x03030303) << 4;
            values[i] = byte_less(codes, i % 4, 32);
        }
        return from_half(read<u16>(block + 208)) * read<signed char>(block + 192 + g % 16);
    }
}

// The columns that a warp takes at a time.
constexpr int SWEEP = 32 * 16;

struct Stage {
    Input in;
    float4* staged;
};

// Norms rows, pads them to whole sweeps, and orders each sweep so that lanes read side by side.
KERNEL(WORKERS) stage_rows(const __grid_constant__ Stage p) {
    const Input& in = p.in;
    let_next_start();
    await_inputs();
    const float* row = in.values + size_t(blockIdx.x) * in.columns;
    bool is_aligned = in.columns % 4 == 0;
    is_aligned ? add_squares<true>(in, row) : add_squares<false>(in, row);
    sync_workers();
    float gain = norm_gain(in);
    int end = (in.columns + SWEEP - 1) / SWEEP * SWEEP;
    float4* to = p.staged + size_t(blockIdx.x) * (end / 4);
    ROLLED for (int first = threadIdx.x * 4; first < end; first += 4 * WORKERS * 4) {
        float4 x[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            auto four_of = [&](const float* values) {
                return load_four<false>(values, first + i * WORKERS * 4, values ? in.columns : 0);
            };
            float4 weights = four_of(in.norm);
            x[i] = four_of(row) * (in.norm ? weights : float4{1, 1, 1, 1});
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            int column = first + i * WORKERS * 4;
            if (column < end)
                to[column / SWEEP * 128 + column / 4 % 4 * 32 + column / 16 % 32] = x[i] * gain;
        }
    }
}

struct DenseProduct {
    Dense w;
    Output out;
    const float4* staged;
    const int* experts;  // The expert of each job, or null. Only for one job at a time.
    int jobs;
    int jobs_per_row;
};

// A block of four warps takes one tile and `JOBS` jobs. Neighbouring blocks share the tile.
template <Encoding ENCODING, int JOBS>
DEVICE void dense_product(const DenseProduct& p) {
    const Dense& w = p.w;
    let_next_start();
    await_inputs();
    int batches = (p.jobs + JOBS - 1) / JOBS, sweeps = (w.columns + SWEEP - 1) / SWEEP;
    int tile = blockIdx.x / batches, first_job = blockIdx.x % batches * JOBS;
    size_t stored_tile = tile + (p.experts ? size_t(p.experts[first_job]) * w.tiles : 0);
    const char* rows = w.rows + (stored_tile * 16 + warp() * 2) * w.row_bytes;
    const float4* inputs[JOBS];
    UNROLL for (int j = 0; j < JOBS; ++j) {
        inputs[j] =
            p.staged + size_t(min(first_job + j, p.jobs - 1) / p.jobs_per_row) * sweeps * 128;
    }

    float totals[JOBS][4] = {};
    ROLLED for (int g = lane(); g * 16 < w.columns; g += 32) {
        float values[4][16], factors[4];
        UNROLL for (int r = 0; r < 4; ++r) {
            factors[r] =
                decode<ENCODING>(rows + (r / 2 + r % 2 * 8) * w.row_bytes, w.columns, g, values[r]);
        }
        UNROLL for (int j = 0; j < JOBS; ++j) {
            float sums[4] = {};
            UNROLL for (int i = 0; i < 4; ++i) {
                float4 x = inputs[j][g / 32 * 128 + i * 32 + lane()];
                UNROLL for (int r = 0; r < 4; ++r) {
                    const float* v = values[r] + i * 4;
                    sums[r] =
                        fmaf(v[3], x.w, fmaf(v[2], x.z, fmaf(v[1], x.y, fmaf(v[0], x.x, sums[r]))));
                }
            }
            UNROLL for (int r = 0; r < 4; ++r)
                totals[j][r] += sums[r] * factors[r];
        }
    }

    // Each pair of sums goes to a lane of its own, which stores it.
    float low = 0, high = 0;
    UNROLL for (int k = 0; k < 2 * JOBS; ++k) {
        float a = sum_lanes(totals[k / 2][k % 2 * 2]), b = sum_lanes(totals[k / 2][k % 2 * 2 + 1]);
        if (lane() == k) low = a, high = b;
    }
    int job = first_job + lane() / 2;
    if (lane() < 2 * JOBS && job < p.jobs)
        store_rows(p.out, job, tile, warp() * 2 + lane() % 2, low, high);
}
