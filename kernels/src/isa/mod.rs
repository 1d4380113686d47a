//! The few vector operations that the products are written over, once for each instruction set.
//!
//! A vector always has sixteen lanes, one for each row of a panel, however many registers that
//! takes. No product ever adds across lanes, so a row's result depends on nothing but that row.
#![allow(unsafe_code)]

/// Defines methods whose bodies call intrinsics that the implementing type proves are there.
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
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod scalar;

use bytemuck::{Pod, cast};

/// Rows in a panel, and lanes in a vector.
pub const PANEL: usize = 16;

/// Work that is generic over the instruction set. `run` must be `#[inline(always)]`.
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

    /// Whether sixteen vectors fit in registers with room to spare.
    const WIDE: bool = false;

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
    fn merge(self, a: Self::Partial, b: Self::Partial) -> Self::Partial;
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

    /// The negative weights of a BITCOS block as a plane like `presence`, and the number of sign
    /// bytes that it used.
    #[inline(always)]
    fn negatives(self, presence: &[u8; 64], signs: &[u8; 64]) -> (Self::Bytes, usize) {
        let (mut negatives, mut used) = ([0_u64; 8], 0);
        for (negatives, &word) in negatives.iter_mut().zip(presence.as_chunks().0) {
            // Seven words use at most 56 bytes, so the window is always inside.
            // SAFETY: as just said, `used + 8 <= 64`.
            let window = unsafe { signs.as_ptr().add(used).cast::<[u8; 8]>().read() };
            let word = u64::from_le_bytes(word);
            *negatives = self.scatter(u64::from_le_bytes(window), word).to_le();
            used += (word.count_ones() as usize + 7) >> 3;
        }
        (cast(negatives), used)
    }

    /// The codes of a BITCOS block for each four columns, and the number of sign bytes it used.
    #[inline(always)]
    fn bitcos_codes(self, presence: &[u8; 64], signs: &[u8; 64]) -> ([Self::Bytes; 8], usize) {
        self.bitcos_codes_by_planes(presence, signs)
    }

    /// [`Self::bitcos_codes`] by way of the 2-bit layout.
    #[inline(always)]
    fn bitcos_codes_by_planes(
        self,
        presence: &[u8; 64],
        signs: &[u8; 64],
    ) -> ([Self::Bytes; 8], usize) {
        let (negative, used) = self.negatives(presence, signs);
        // A code's low bit is set for zero and its high bit for +1.
        let zero = self.xor(cast(*presence), cast([0xff_u8; 64]));
        let positive = self.xor(cast(*presence), negative);
        let (even, odd) = (cast([0x55_u8; 64]), cast([0xaa_u8; 64]));
        let first = self.xor(self.and(zero, even), self.and(self.double(positive), odd));
        let second = self.xor(self.and(self.shift_right(zero, 1), even), self.and(positive, odd));
        (self.two_bit_codes([first, second]), used)
    }

    /// The codes of a 2-bit block for each four columns.
    #[inline(always)]
    fn two_bit_codes(self, block: [Self::Bytes; 2]) -> [Self::Bytes; 8] {
        let mut codes = [block[0]; 8];
        for (quad, codes) in codes.iter_mut().enumerate() {
            let shifted = self.shift_right(block[quad / 4], 2 * (quad as i32 % 4));
            *codes = self.and(shifted, cast([3_u8; 64]));
        }
        codes
    }
}

/// `value` in every lane.
#[inline(always)]
pub(crate) fn splat<T: Pod, V: Pod>(value: T) -> V {
    cast([value; PANEL])
}

/// Drops `bytes` from every cache, so that the next read measures memory. Returns whether this
/// CPU can.
pub(crate) fn evict(bytes: &[u8]) -> bool {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        // SAFETY: the address is valid, and every x86-64 CPU has the instruction.
        unsafe { std::arch::x86_64::_mm_clflush(line.as_ptr()) };
    }
    !bytes.is_empty() && cfg!(target_arch = "x86_64")
}
