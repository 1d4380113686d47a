//! AVX2, with or without AVX-VNNI's dot product. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Isa, Job, PANEL};

/// With `VNNI`, a dot product is one instruction, and sums in 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c,bmi2,popcnt")]
fn plain<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

#[target_feature(enable = "avx2,fma,f16c,bmi2,popcnt,avxvnni")]
fn with_vnni<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

/// Hides where a sum came from. The compiler would otherwise regroup a chain of additions, and
/// keep more products at once than there are registers.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: the block has no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

type Ints = [__m256i; 2];
type Floats = [__m256; 2];

/// Evaluates `$body` for each register, with each name standing for its part of that vector.
macro_rules! both {
    ($($vector:ident),* => $body:expr) => {
        [{ $(let $vector = $vector[0];)* $body }, { $(let $vector = $vector[1];)* $body }]
    };
}

impl<const VNNI: bool> Isa for Avx2<VNNI> {
    type Bytes = Ints;
    /// Without VNNI, two i16 a lane. A dot product moves each by -512 to 508, so 64 of them fit.
    type Partial = Ints;
    type Ints = Ints;
    type Floats = Floats;

    const BYTE_BIAS: i32 = if VNNI { 128 } else { 0 };
    /// Without VNNI, a 16-bit sum then holds 16 dot products. That is what the eight blocks of a
    /// partial sum add to each of the four in [`Isa::dot_block`].
    const PLACES: usize = if VNNI { 4 } else { 2 };
    const PREFERS_TABLES: bool = !VNNI;

    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` found the features that the function enables.
        unsafe { if const { VNNI } { with_vnni(self, job) } else { plain(self, job) } }
    }

    intrinsics! {
        fn and(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_and_si256(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_xor_si256(a, b)) }
        fn double(a: Ints) -> Ints { both!(a => _mm256_add_epi8(a, a)) }
        fn shift_right(a: Ints, bits: i32) -> Ints {
            both!(a => _mm256_srl_epi16(a, _mm_cvtsi32_si128(bits)))
        }

        fn dot(sum: Ints, codes: Ints, quad: [i8; 4]) -> Ints {
            let quad = _mm256_set1_epi32(cast(quad));
            match VNNI {
                true => both!(sum, codes => _mm256_dpbusd_avx_epi32(sum, codes, quad)),
                false => both!(sum, codes => {
                    opaque(_mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, quad)))
                }),
            }
        }
        fn dot_bytes(total: Ints, weights: Ints, quad: [i8; 4]) -> Ints {
            let quad = _mm256_set1_epi32(cast(quad));
            both!(total, weights => if VNNI {
                let biased = _mm256_xor_si256(weights, _mm256_set1_epi8(i8::MIN));
                _mm256_dpbusd_avx_epi32(total, biased, quad)
            } else {
                // Biased weights would saturate the 16-bit sums of pairs. So the weights are made
                // unsigned by moving their signs onto the activations.
                let signed = _mm256_sign_epi8(quad, weights);
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed);
                _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        }
        fn merge(a: Ints, b: Ints) -> Ints {
            both!(a, b => if VNNI { _mm256_add_epi32(a, b) } else { _mm256_add_epi16(a, b) })
        }
        fn shrink(sum: Ints, bits: i32) -> Ints {
            let bits = _mm_cvtsi32_si128(bits);
            both!(sum => if VNNI { _mm256_sra_epi32(sum, bits) } else { _mm256_sra_epi16(sum, bits) })
        }
        fn widen(total: Ints, sum: Ints) -> Ints {
            let sum = both!(sum => if VNNI { sum } else { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) });
            both!(total, sum => _mm256_add_epi32(total, sum))
        }

        fn to_floats(a: Ints) -> Floats { both!(a => _mm256_cvtepi32_ps(a)) }
        fn load_i8(values: [i8; PANEL]) -> Floats {
            let halves: [i64; 2] = cast(values);
            both!(halves => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves))))
        }
        fn load_f16(values: [u16; PANEL]) -> Floats {
            let halves: [__m128i; 2] = cast(values);
            both!(halves => _mm256_cvtph_ps(halves))
        }
        fn load_bf16(values: [u16; PANEL]) -> Floats {
            let halves: [__m128i; 2] = cast(values);
            cast(both!(halves => _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
        }
        fn add(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_add_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_mul_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            both!(a, b, c => _mm256_fmadd_ps(a, b, c))
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn scatter(bits: u64, mask: u64) -> u64 { _pdep_u64(bits, mask) }
    }
}
