// BITCOS weights on the device, and how a warp unpacks them to the two-bit words of `layouts.cuh`.
//
// A record is 128 presence bits for every lane, then the signs of one lane after another, padded to
// 16 bytes. A lane's presence words are for rows g and g + 8 of the record's first half, and then
// of its second. The even bits of one are the low bits of that row's first two-bit word, and the
// odd bits those of its second.
#pragma once
#include "layouts.cuh"

// Each of the next three ways has a `deposit`, which moves the lowest `signs` to the places of the
// bits of `presence`, in order. What it leaves in the other places is of no use.
//
// A sign has to move up by the number of zeros below its place. Moving it by each binary digit of
// that number one after another, from the highest down, never has two signs compete for a place.
DEVICE u32 move_up(u32 signs, int distance, u32 to_places) {
    return merge(signs << distance, signs, to_places);
}

// For eight presence bits, their count. Bytes 1, 2 and 3 are the places that are moved to by one,
// by two and by four.
struct Moves {
    u32 entries[256];

    constexpr Moves() : entries() {
        for (int presence = 0; presence < 256; ++presence) {
            u32 zeros = 0;
            for (int place = 0; place < 8; ++place) {
                for (int digit = 0; digit < 3; ++digit)
                    entries[presence] |= (zeros >> digit & 1) << (8 * (digit + 1) + place);
                zeros += ~presence >> place & 1;
            }
            entries[presence] |= 8 - zeros;
        }
    }
};

__device__ const Moves MOVES;

// Looks up the moves of each byte, and makes those of four bytes at once. No look-up waits for
// another, and each lane has a copy of the table in its own bank.
struct TablePerLane {
    static constexpr int COPIES = 32;

    DEVICE static u32 entry(u32 index) { return MOVES.entries[index]; }

    DEVICE static u32 deposit(const char* table, u32 presence, u32 signs) {
        u32 own_table = shared_address(table) + threadIdx.x % 32 * 4;
        u32 moves[4], starts[4];
        UNROLL for (int byte = 0; byte < 4; ++byte) {
            // The dot product picks the byte and scales it to an address at once.
            moves[byte] = shared_at<u32>(__dp4a(presence, 128u << 8 * byte, own_table));
            starts[byte] = signs;
            // The shift takes only the lowest five bits, which are the count.
            signs = __funnelshift_r(signs, 0, moves[byte]);
        }
        auto gather = [](const u32(&words)[4], u32 bytes_of_two, u32 pairs) {
            return __byte_perm(__byte_perm(words[0], words[1], bytes_of_two),
                               __byte_perm(words[2], words[3], bytes_of_two), pairs);
        };
        u32 moved = gather(starts, 0x40, 0x5410);
        moved = move_up(moved, 4, gather(moves, 0x73, 0x5410));
        moved = move_up(moved, 2, gather(moves, 0x6251, 0x7632));
        return move_up(moved, 1, gather(moves, 0x6251, 0x5410));
    }
};

// The BITCOS paper's table: the signs of four weights, at index 16 presence + the next four signs.
struct Deposits {
    u32 entries[256];

    constexpr Deposits() : entries() {
        for (int index = 0; index < 256; ++index) {
            int used = 0;
            for (int place = 0; place < 4; ++place) {
                if (index >> (4 + place) & 1) entries[index] |= (index >> used++ & 1) << place;
            }
        }
    }
};

__device__ const Deposits DEPOSITS;

// One copy of that table. Lanes that want different entries of one bank are serialized.
struct OneTable {
    static constexpr int COPIES = 1;

    DEVICE static u32 entry(u32 index) { return DEPOSITS.entries[index]; }

    DEVICE static u32 deposit(const char* table, u32 presence, u32 signs) {
        u32 deposited = 0;
        UNROLL for (int place = 0; place < 32; place += 4) {
            u32 present = presence >> place & 15;
            deposited += reinterpret_cast<const u32*>(table)[present * 16 + (signs & 15)] << place;
            signs >>= __popc(present);
        }
        return deposited;
    }
};

// Works the moves out. A running parity of the zeros is the lowest digit of their count, and every
// second zero carries into the next.
struct NoTable {
    static constexpr int COPIES = 0;

    DEVICE static u32 deposit(const char*, u32 presence, u32 signs) {
        u32 carries = ~presence << 1, digits[5];
        UNROLL for (int digit = 0; digit < 5; ++digit) {
            digits[digit] = carries;
            UNROLL for (int gap = 1; gap < 32; gap *= 2)
                digits[digit] ^= digits[digit] << gap;
            carries &= ~digits[digit];
        }
        UNROLL for (int digit = 4; digit >= 0; --digit)
            signs = move_up(signs, 1 << digit, digits[digit]);
        return signs;
    }
};

template <class Way>
struct Bitcos {
    static constexpr int TABLE_BYTES = Way::COPIES * 256 * sizeof(u32);
    static constexpr bool IS_REGULAR = false;

    DEVICE static void fill_table(char* table) {
        if constexpr (Way::COPIES > 0) {
            _Pragma("unroll 4") for (u32 i = threadIdx.x * 4; i < TABLE_BYTES / 4;
                                     i += blockDim.x * 4) {
                auto entry = [&](u32 k) { return Way::entry((i + k) / Way::COPIES); };
                *reinterpret_cast<uint4*>(table + i * 4) =
                    Way::COPIES == 1 ? uint4{entry(0), entry(1), entry(2), entry(3)}
                                     : uint4{entry(0), entry(0), entry(0), entry(0)};
            }
        }
    }

    DEVICE static u32 start(const Ternary& w, size_t record) { return __ldg(w.starts + record); }

    // May read, and ignore, twelve bytes past the record.
    DEVICE static Weights read(const char* own_piece, const char* table) {
        uint4 presence = *reinterpret_cast<const uint4*>(own_piece);
        const u32* stream =
            reinterpret_cast<const u32*>(own_piece + (32 - threadIdx.x % 32) * sizeof(uint4));
        u32 own = __popc(presence.x) + __popc(presence.y) + __popc(presence.z) + __popc(presence.w);
        u32 cursor = sum_of_lower_lanes(own);
        Weights weights;
        UNROLL for (int half = 0; half < 2; ++half) {
            // These loads conflict in their banks, so two rows share three.
            const u32* words = stream + cursor / 32;
            u32 first = __funnelshift_r(words[0], words[1], cursor);
            u32 second = __funnelshift_r(words[1], words[2], cursor);
            u32 upper = word(presence, 2 * half), lower = word(presence, 2 * half + 1);
            uint2 of_upper = two_bit(table, upper, first);
            uint2 of_lower = two_bit(table, lower, __funnelshift_rc(first, second, __popc(upper)));
            weights.halves[half] = {of_upper.x, of_lower.x, of_upper.y, of_lower.y};
            cursor += __popc(upper) + __popc(lower);
        }
        return weights;
    }

    DEVICE static uint2 two_bit(const char* table, u32 presence, u32 signs) {
        u32 negative = Way::deposit(table, presence, signs) & presence;
        return {merge(presence, negative << 1, LOW_BITS), merge(presence >> 1, negative, LOW_BITS)};
    }
};
