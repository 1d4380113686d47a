// Hands a step's results to the next step, without a wait for all blocks.
//
// A grid barrier takes a fence and three trips to the L2 cache, and reading the results takes
// a fourth. So a step may also post its results to a slot of the mailbox, which holds `EMPTY` until
// then. The next step reads the slot again and again until nothing that it needs is empty. That
// takes two trips and no fence, because each value is its own flag.
//
// `src/gpu/cuda/mailbox.rs` decides which steps do so, and says why that is safe.
#pragma once
#include "device.cuh"

constexpr u32 EMPTY = 0xffffffff;

// A damaged model may give the NaN that has those bits. It is posted as another one.
DEVICE u32 posted(float value) { return min(__float_as_uint(value), EMPTY - 1); }

constexpr int MAILBOX_SLOTS = 4;
constexpr int MAILBOX_SLOT_BYTES = 1 << 20;

// Reads past the L1 cache, and gives zero if it is not `wanted`.
DEVICE float receive_if(bool wanted, const float* source) {
    float x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.f32 %0, [%1]; }"
                 : "+f"(x)
                 : "l"(source), "r"(u32(wanted))
                 : "memory");
    return x;
}

DEVICE float4 receive_four_if(bool wanted, const float* source, float4 otherwise = {}) {
    float4 x = otherwise;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
        "@p ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4]; }"
        : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
        : "l"(source), "r"(u32(wanted))
        : "memory");
    return x;
}

template <class Floats>
DEVICE bool has_empty(const Floats& received) {
    const float* values = reinterpret_cast<const float*>(&received);
    u32 highest = 0;
    UNROLL for (int i = 0; i < sizeof(Floats) / sizeof(float); ++i)
        highest = max(highest, __float_as_uint(values[i]));
    return highest == EMPTY;
}

struct MailboxOffsets {
    // How many bytes it is from a step's input to its copy in the mailbox, and the same for its
    // output. Zero means that there is no copy.
    long long input_offset, output_offset;

    // Where to read a value of the input, with `receive_if` or `receive_four_if`.
    DEVICE const float* source(const float* input) const {
        return reinterpret_cast<const float*>(reinterpret_cast<const char*>(input) + input_offset);
    }

    // Whether the warp has to read again, because one of its lanes' floats has yet to come.
    template <class Floats>
    DEVICE bool lacks(const Floats& received) const {
        return __any_sync(ALL_LANES, has_empty(received) && input_offset != 0);
    }

    // Reads those fours again that had yet to come, until all have. They lie `stride` floats apart.
    template <int COUNT>
    DEVICE void complete(float4 (&x)[COUNT], const float* first, int stride) const {
        while (lacks(x)) {
            UNROLL for (int i = 0; i < COUNT; ++i)
                x[i] = receive_four_if(has_empty(x[i]), first + i * stride, x[i]);
        }
    }

    // Writes a value of the output.
    DEVICE void send_if(bool wanted, float* place, float value) const {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.gpu.global.b32 [%0], %1; }" ::"l"(
                reinterpret_cast<char*>(place) + output_offset),
            "r"(posted(value)), "r"(u32(wanted && output_offset != 0))
            : "memory");
        store_if(wanted, place, value);
    }

    DEVICE void send(float4* place, float4 x) const {
        if (output_offset != 0) {
            asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(
                             reinterpret_cast<char*>(place) + output_offset),
                         "r"(posted(x.x)), "r"(posted(x.y)), "r"(posted(x.z)), "r"(posted(x.w))
                         : "memory");
        }
        *place = x;
    }
};

// Has one warp of every block empty its share of the first `bytes` of a slot.
DEVICE void empty_slot(char* slot, u32 bytes) {
    ROLLED for (u32 at = (blockIdx.x * 32 + lane()) * 16; at < bytes; at += gridDim.x * 32 * 16)
        __stcg(reinterpret_cast<uint4*>(slot + at), uint4{EMPTY, EMPTY, EMPTY, EMPTY});
}
