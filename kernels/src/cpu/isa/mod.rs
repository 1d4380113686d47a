//! The few vector operations that the products are written over, once for each instruction set.
//!
//! A vector always has sixteen lanes, one for each row of a panel, however many registers that
//! takes. No product ever adds across lanes, so a row's result depends on nothing but that row.
#![allow(unsafe_code)]

/// Defines safe methods whose bodies call intrinsics. A value of the implementing type is the proof
/// that the CPU has them.
#[allow(unused_macros, reason = "targets without vector kernels have no use for it")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: only `detect` makes a `Self`, after finding every feature that its
            // intrinsics need. None of them reads or writes through a pointer.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "x86_64")]
mod deposit;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod scalar;

use bytemuck::{Pod, cast};

/// Rows in a panel, and lanes in a vector. Sixteen 32-bit lanes fill the widest register.
pub const PANEL: usize = 16;

/// How far ahead to ask for a stream of weights, in bytes. It has to cover what a core reads while
/// one request to memory is under way. On Zen 5, half this distance is 6% slower.
pub(crate) const PREFETCH: usize = 4096;

/// Work that is generic over the instruction set. `run` must be `#[inline(always)]`, because it only
/// gets the instructions of the function that it is inlined into.
pub(crate) trait Job {
    type Output;
    fn run<I: Isa>(self, isa: I) -> Self::Output;
}

/// An instruction set. Holding a value proves that the CPU runs it.
pub(crate) trait Isa: Copy {
    /// Four bytes a lane.
    type Bytes: Pod;
    /// An i32 a lane, or something narrower that holds the sum of 64 calls of [`Self::dot`].
    type Partial: Pod;
    /// An i32 a lane.
    type Ints: Pod;
    /// An f32 a lane.
    type Floats: Pod;

    /// The blocks that are added to a [`Self::Partial`] before it is widened. A block is eight calls
    /// of [`Self::dot`]. `None` means that it is an i32, which holds the sum of any row.
    const PARTIAL_BLOCKS: Option<usize> = Some(8);
    /// Whether sixteen vectors fit in registers with room to spare.
    const WIDE: bool = false;
    /// What [`Self::dot_bytes`] adds to each weight. It is 128 where the instruction multiplies an
    /// unsigned byte with a signed one, and zero elsewhere.
    const BYTE_BIAS: i32 = 0;
    /// How many of a byte's four codes [`Self::dot`] takes where they lie, masked but not shifted
    /// down. Each place higher makes a sum four times too large.
    const PLACES: usize = 1;
    /// Whether [`Self::dot`] is so slow that a large batch is better off with tables of sums.
    /// Their entries are [`Self::Partial`]s, which must then have two i16 a lane.
    const PREFERS_TABLES: bool = false;

    /// Runs `job` in a function that is compiled for this instruction set.
    fn enter<J: Job>(self, job: J) -> J::Output;

    fn and(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// Each byte doubled.
    fn double(self, a: Self::Bytes) -> Self::Bytes;
    /// Each byte shifted right. The bits that come in are unspecified.
    fn shift_right(self, a: Self::Bytes, bits: i32) -> Self::Bytes;

    /// Adds to each lane the dot product of its four codes, each 0, 1 or 2, with `quad`.
    fn dot(self, sum: Self::Partial, codes: Self::Bytes, quad: [i8; 4]) -> Self::Partial;
    /// As [`Self::dot`] for any int8 weights, plus [`Self::BYTE_BIAS`]. `quad` has no -128.
    fn dot_bytes(self, total: Self::Ints, weights: Self::Bytes, quad: [i8; 4]) -> Self::Ints;
    /// Adds two partial sums.
    fn merge(self, a: Self::Partial, b: Self::Partial) -> Self::Partial;
    /// Divides a partial sum by two to the power of `bits`, of which it is a multiple.
    fn shrink(self, sum: Self::Partial, bits: i32) -> Self::Partial;
    /// Adds a partial sum to a full one.
    fn widen(self, total: Self::Ints, sum: Self::Partial) -> Self::Ints;

    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    fn load_i8(self, values: [i8; PANEL]) -> Self::Floats;
    fn load_f16(self, values: [u16; PANEL]) -> Self::Floats;
    fn load_bf16(self, values: [u16; PANEL]) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, fused where the instruction set can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Moves the low bits of `bits` to the places of the set bits of `mask`.
    #[inline(always)]
    fn scatter(self, bits: u64, mask: u64) -> u64 {
        tritpack_ternary::bits::scatter(bits, mask)
    }

    /// Writes the positive weights of a BITCOS block as a plane like `presence`, and returns the
    /// number of sign bytes that it used.
    #[inline(always)]
    fn positives(self, presence: &[u8; 64], signs: &[u8; 64], out: &mut [u64; 8]) -> usize {
        scatter_words(self, presence, signs, out)
    }

    /// The 2-bit block with these planes of present and of positive weights.
    #[inline(always)]
    fn two_bit_block(self, presence: Self::Bytes, positive: Self::Bytes) -> [Self::Bytes; 2] {
        [
            self.codes(presence, self.double(positive)),
            self.codes(self.shift_right(presence, 1), positive),
        ]
    }

    /// Codes from the even bits of `presence` and the odd bits of `positive`: a code's low bit is
    /// set for zero, and its high bit for +1.
    #[inline(always)]
    fn codes(self, presence: Self::Bytes, positive: Self::Bytes) -> Self::Bytes {
        let even = cast([0x55_u8; 64]);
        let odd = cast([0xaa_u8; 64]);
        self.xor(self.xor(self.and(presence, even), even), self.and(positive, odd))
    }

    /// Unpacks a 2-bit block to a byte for each code, with a vector for each four columns.
    #[inline(always)]
    fn two_bit_codes(self, block: [Self::Bytes; 2]) -> [Self::Bytes; 8] {
        let mut codes = [block[0]; 8];
        for (quad, codes) in codes.iter_mut().enumerate() {
            let shifted = self.shift_right(block[quad / 4], 2 * (quad as i32 % 4));
            *codes = self.and(shifted, cast([3_u8; 64]));
        }
        codes
    }

    /// Adds a 2-bit block times 32 activations to four sums, which [`Self::collect`] joins. There
    /// are four because a dot product takes four cycles to finish.
    #[inline(always)]
    fn dot_block(
        self,
        sums: &mut [Self::Partial; 4],
        block: [Self::Bytes; 2],
        quads: &[[i8; 4]; 8],
    ) {
        for quad in 0..8 {
            // A code that stays in its place saves a shift. `collect` makes up for it.
            let place = quad % Self::PLACES;
            let shifted = self.shift_right(block[quad / 4], 2 * (quad % 4 - place) as i32);
            let codes = self.and(shifted, cast([3_u8 << (2 * place); 64]));
            sums[quad % 4] = self.dot(sums[quad % 4], codes, quads[quad]);
        }
    }

    /// Joins the four sums of [`Self::dot_block`].
    #[inline(always)]
    fn collect(self, mut sums: [Self::Partial; 4]) -> Self::Partial {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = self.shrink(*sum, 2 * (index % Self::PLACES) as i32);
        }
        self.merge(self.merge(sums[0], sums[1]), self.merge(sums[2], sums[3]))
    }
}

/// [`Isa::positives`], a word at a time.
#[inline(always)]
fn scatter_words(
    isa: impl Isa,
    presence: &[u8; 64],
    signs: &[u8; 64],
    out: &mut [u64; 8],
) -> usize {
    // Looking the count up is one operation fewer than dividing it.
    static BYTES_FOR_BITS: [u8; 65] = {
        let mut table = [0; 65];
        let mut bits = 0_u8;
        while bits <= 64 {
            table[bits as usize] = bits.div_ceil(8);
            bits += 1;
        }
        table
    };
    let mut window = signs.as_ptr();
    for (out, &word) in out.iter_mut().zip(presence.as_chunks().0) {
        let word = u64::from_le_bytes(word);
        // SAFETY: each of the eight words moves the window by at most its own eight bytes, so
        // it stays inside `signs`. The store is volatile only to keep the compiler from
        // gathering the words in a vector register, which costs more than storing them.
        unsafe {
            let bits = u64::from_le_bytes(window.cast::<[u8; 8]>().read());
            std::ptr::write_volatile(out, isa.scatter(bits, word).to_le());
            window = window.add(BYTES_FOR_BITS[word.count_ones() as usize].into());
        }
    }
    window.addr() - signs.as_ptr().addr()
}

/// `value` in every lane.
#[inline(always)]
pub(crate) fn splat<T: Pod, V: Pod>(value: T) -> V {
    cast([value; PANEL])
}

/// Whether [`evict`] does anything on this CPU.
pub(crate) const CAN_EVICT: bool = cfg!(target_arch = "x86_64");

/// Drops `bytes` from every cache, so that the next read measures memory.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn evict(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the addresses are valid, and every x86-64 CPU has the instructions.
    unsafe {
        bytes.chunks(64).for_each(|line| std::arch::x86_64::_mm_clflush(line.as_ptr()));
        std::arch::x86_64::_mm_mfence();
    }
}
