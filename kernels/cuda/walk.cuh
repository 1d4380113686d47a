// How the weights of a product in a pass are shared out, fetched and gone through.
//
// A work item takes some whole tiles, whose records lie side by side. They come through the ring
// sixteen at a time, one for each warp. A warp's part of each tile goes to shared memory, and the
// parts are added up in a fixed order at the end, so a result does not depend on the layout.
#pragma once
#include "layouts.cuh"
#include "ring.cuh"
#include "round.cuh"

struct Gemv {
    Ternary w;
    Input in;  // For one vector, which each block norms and rounds for itself.
    Output out;
    const int* experts;  // The expert of each job, or null.
    int jobs;
    int least_tiles;    // That a work item takes.
    int larger_shares;  // The first work items, which take one more.
    Divisor records_per_tile;
    Rounded rounded;  // For several vectors, which an earlier step has rounded.
};

// A stage begins with where each warp's record starts, if records differ in size.
constexpr int STAGE_HEADER = 128;

// The tiles of one work item.
struct Share {
    int first_tile;
    int tiles;
    int records;

    DEVICE Share(const Gemv& p, int x) {
        first_tile = x * p.least_tiles + min(x, p.larger_shares);
        tiles = p.least_tiles + (x < p.larger_shares);
        records = tiles * p.w.records_per_tile;
    }

    DEVICE u32 stored_tile(const Gemv& p, int job) const {
        return first_tile + (p.experts ? __ldcg(p.experts + job) * p.w.tiles : 0);
    }
};

// Has one warp bring the weights of a work item into the ring. A stage has scales, and then
// records.
template <class Layout>
DEVICE void produce_weights(const Gemv& p, int x, int y, RingProducer& ring) {
    const Ternary& w = p.w;
    Share share(p, x);
    u32 record = share.stored_tile(p, y) * w.records_per_tile, end = record + share.records;
    // Where a lane's record starts, in 16 bytes. Each is looked up a stage before it is needed.
    auto own_start = [&](u32 first) { return Layout::start(w, min(first + lane(), end)); };
    u32 next_start = own_start(record);
    ROLLED for (; record < end; record += WORKER_WARPS) {
        u32 start = next_start;
        next_start = own_start(record + WORKER_WARPS);
        u32 first = __shfl_sync(ALL_LANES, start, 0);
        u32 last = __shfl_sync(ALL_LANES, start, WORKER_WARPS);
        int count = min(u32(WORKER_WARPS), end - record);
        ring.await_empty();
        if (!Layout::IS_REGULAR) shared_at<u32>(ring.bytes() + lane() * 4) = (start - first) * 16;
        u32 scales = ring.bytes() + STAGE_HEADER;
        ring.copy(scales, w.scales + size_t(record) * w.scale_bytes, count * w.scale_bytes);
        ring.copy(scales + WORKER_WARPS * w.scale_bytes, w.records + size_t(first) * 16,
                  (last - first) * 16);
        ring.commit();
    }
}

// The warps that have a part in each tile.
DEVICE int parts_of_tile(const Ternary& w) { return min(w.records_per_tile, WORKER_WARPS); }

// A lane's scales in a record, which holds them as `Float` pairs for rows g and g + 8.
template <class Float>
struct RecordScales {
    u32 own;

    // The first.
    DEVICE float one() const {
        if constexpr (sizeof(Float) == 2) return from_half(shared_at<u16>(own));
        else return shared_at<float>(own);
    }

    DEVICE float2 pair(int segment) const {
        u32 place = own + segment * 16 * sizeof(Float);
        if constexpr (sizeof(Float) == 2) return from_halves(shared_at<u32>(place));
        else return shared_at<float2>(place);
    }
};

// For a matrix whose rows have one scale each, which is left for later.
struct NoScales {
    u32 own;

    DEVICE float one() const { return 1; }
    DEVICE float2 pair(int) const { return {1, 1}; }
};

// A warp's record in a stage of the ring.
template <class Scales>
struct Record {
    Weights weights;
    Scales scales;
    int column;      // Among the records of its tile.
    bool ends_tile;  // Whether it is the warp's last of them.
};

// Goes through a warp's records of a work item.
template <class Layout>
struct Walk {
    const Gemv& p;
    const WorkItem& item;
    Ring& ring;
    const char* table;
    // In the first stage: the warp's record or else the first, and this lane's first scales.
    u32 own_record, own_scales;
    int stride;
    int column;  // Of the next record.
    int left;    // The records of the work item that are yet to come, for all warps.

    // A lane's scales begin with that of row g or else g + 8, in its `first_segment`.
    DEVICE void set_up(int first_segment, int row_of_pair) {
        const Ternary& w = p.w;
        stride = p.records_per_tile.divide(WORKER_WARPS).y;
        column = p.records_per_tile.divide(item.warp).y;
        left = Share(p, item.x).records;
        u32 scales = ring.memory + STAGE_HEADER;
        u32 first = (first_segment * 8 + lane() / 4) * 2 + row_of_pair;
        own_scales = pinned(scales + item.warp * w.scale_bytes + first * (w.half_scales ? 2 : 4));
        own_record = pinned(scales + WORKER_WARPS * w.scale_bytes + lane() * 16 +
                            (Layout::IS_REGULAR ? item.warp * TWO_BIT_RECORD : 0));
    }

    // Calls `taker.take(records)` with all the records in order, up to `MOST` at a time. The work
    // on one is a long chain, and that on a second fills its gaps.
    template <int MOST, class Taker>
    DEVICE void visit(Taker& taker) {
        if (p.w.scale_bytes == 0) visit<MOST, NoScales>(taker);
        else if (p.w.half_scales) visit<MOST, RecordScales<u16>>(taker);
        else visit<MOST, RecordScales<float>>(taker);
    }

    template <int MOST, class Scales, class Taker>
    DEVICE void visit(Taker& taker) {
        // On a card with little shared memory, the ring may have a single stage.
        ROLLED while (MOST > 1 && ring.stages >= MOST && item.warp + WORKER_WARPS < left)
            take<MOST, Scales>(taker);
        ROLLED while (item.warp < left) take<1, Scales>(taker);
        if (left > 0) ring.await_full(), ring.release();
    }

    template <int COUNT, class Scales, class Taker>
    DEVICE void take(Taker& taker) {
        u32 offsets[COUNT], empties[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) {
            ring.await_full();
            offsets[i] = ring.offset, empties[i] = ring.empty();
            ring.advance();
        }
        Record<Scales> records[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) {
            u32 start = own_record + offsets[i], count = p.w.records_per_tile;
            if (!Layout::IS_REGULAR)
                start += shared_at<u32>(ring.memory + offsets[i] + item.warp * 4);
            records[i] = {Layout::read(&shared_at<char>(start), table),
                          {own_scales + offsets[i]},
                          column,
                          column >= int(count) - WORKER_WARPS};
            column = min(u32(column + stride), column + stride - count);
        }
        taker.take(records);
        __syncwarp();
        UNROLL for (int i = 0; i < COUNT; ++i)
            arrive_if(threadIdx.x % 32 == 0, empties[i]);
        left -= COUNT * WORKER_WARPS;
    }
};
