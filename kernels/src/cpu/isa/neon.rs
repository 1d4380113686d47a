//! aarch64 NEON with the dot product extension. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Isa, Job, PANEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "dotprod")]
fn with_dot_products<J: Job>(isa: Neon, job: J) -> J::Output {
    job.run(isa)
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: uint8x16_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled here, and touches only its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack));
    }
    sum
}

/// `vcvt_f32_f16`, taking the halves as bits because stable Rust has no `f16`.
#[inline(always)]
fn fcvtl(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every aarch64 CPU has the instruction, which touches only its registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack));
    }
    floats
}

/// `pdep` on two words at once, a byte at a time: each byte gets its own signs, lowest first, and
/// spends one on each of its set bits.
#[inline]
#[target_feature(enable = "neon")]
fn scatter(signs: uint8x16_t, presence: uint8x16_t) -> uint8x16_t {
    // The multiplication gives each byte the number of signs that the bytes before it use.
    let counts: [u64; 2] = cast(vcntq_u8(presence));
    let starts: uint8x16_t = cast(counts.map(|counts| counts.wrapping_mul(0x0101_0101_0101_0100)));
    let byte = vaddq_u8(vshrq_n_u8::<3>(starts), cast([0, 0x0808_0808_0808_0808_u64]));
    let bit = vreinterpretq_s8_u8(vandq_u8(starts, vdupq_n_u8(7)));
    let low = vshlq_u8(vqtbl1q_u8(signs, byte), vnegq_s8(bit));
    let high = vqtbl1q_u8(signs, vaddq_u8(byte, vdupq_n_u8(1)));
    let mut signs = vorrq_u8(low, vshlq_u8(high, vsubq_s8(vdupq_n_s8(8), bit)));
    let mut scattered = vdupq_n_u8(0);
    for place in 0..8 {
        // The next unused sign is at bit `place`. If the weight there is present, it takes that
        // sign. If not, all signs move up a bit, so that the same one is offered to the next place.
        let mask = vdupq_n_u8(1 << place);
        scattered = vbslq_u8(mask, signs, scattered);
        signs = vbslq_u8(vtstq_u8(presence, mask), signs, vshlq_n_u8::<1>(signs));
    }
    vandq_u8(scattered, presence)
}

type Bytes = [uint8x16_t; 4];
type Ints = [int32x4_t; 4];
type Floats = [float32x4_t; 4];

/// Evaluates `$body` for each register, with each name standing for its part of that vector.
macro_rules! each {
    ($($vector:ident),* => $body:expr) => {[
        { $(let $vector = $vector[0];)* $body }, { $(let $vector = $vector[1];)* $body },
        { $(let $vector = $vector[2];)* $body }, { $(let $vector = $vector[3];)* $body },
    ]};
}

impl Isa for Neon {
    type Bytes = Bytes;
    type Partial = Ints;
    type Ints = Ints;
    type Floats = Floats;

    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` found the feature that the function enables.
        unsafe { with_dot_products(self, job) }
    }

    #[inline(always)]
    fn load_f16(self, values: [u16; PANEL]) -> Floats {
        let quarters: [uint16x4_t; 4] = cast(values);
        each!(quarters => fcvtl(quarters))
    }

    intrinsics! {
        fn and(a: Bytes, b: Bytes) -> Bytes { each!(a, b => vandq_u8(a, b)) }
        fn xor(a: Bytes, b: Bytes) -> Bytes { each!(a, b => veorq_u8(a, b)) }
        fn double(a: Bytes) -> Bytes { each!(a => vaddq_u8(a, a)) }
        fn shift_right(a: Bytes, bits: i32) -> Bytes {
            each!(a => vshlq_u8(a, vdupq_n_s8(-bits as i8)))
        }

        fn dot(sum: Ints, codes: Bytes, quad: [i8; 4]) -> Ints {
            let quad = vdupq_n_s32(cast(quad));
            each!(sum, codes => sdot(sum, codes, quad))
        }
        fn dot_bytes(total: Ints, weights: Bytes, quad: [i8; 4]) -> Ints {
            let quad = vdupq_n_s32(cast(quad));
            each!(total, weights => sdot(total, weights, quad))
        }
        fn merge(a: Ints, b: Ints) -> Ints { each!(a, b => vaddq_s32(a, b)) }
        fn shrink(sum: Ints, bits: i32) -> Ints { each!(sum => vshlq_s32(sum, vdupq_n_s32(-bits))) }
        fn widen(total: Ints, sum: Ints) -> Ints { each!(total, sum => vaddq_s32(total, sum)) }

        fn to_floats(a: Ints) -> Floats { each!(a => vcvtq_f32_s32(a)) }
        fn load_i8(values: [i8; PANEL]) -> Floats {
            let quarters: [int16x4_t; 4] = cast([vmovl_s8(vget_low_s8(cast(values))), vmovl_high_s8(cast(values))]);
            each!(quarters => vcvtq_f32_s32(vmovl_s16(quarters)))
        }
        fn load_bf16(values: [u16; PANEL]) -> Floats {
            let quarters: [uint16x4_t; 4] = cast(values);
            each!(quarters => vreinterpretq_f32_u32(vshll_n_u16::<16>(quarters)))
        }
        fn add(a: Floats, b: Floats) -> Floats { each!(a, b => vaddq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(a, b => vmulq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(a, b, c => vfmaq_f32(c, a, b)) }

        fn positives(presence: &[u8; 64], signs: &[u8; 64], out: &mut [u64; 8]) -> usize {
            let mut windows = [[0_u8; 8]; 8];
            let mut used = 0;
            for (window, word) in windows.iter_mut().zip(cast::<_, [u64; 8]>(*presence)) {
                window.copy_from_slice(&signs[used..used + 8]);
                used += (word.count_ones() as usize).div_ceil(8);
            }
            let windows: Bytes = cast(windows);
            let presence: Bytes = cast(*presence);
            *out = cast(each!(windows, presence => scatter(windows, presence)));
            used
        }
    }
}
