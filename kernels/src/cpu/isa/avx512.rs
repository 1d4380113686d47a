//! AVX-512 with VNNI. A vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Isa, Job, PANEL, deposit, scatter_words};

/// With `ZEN5`, BITCOS signs are scattered by table lookups in vectors, and otherwise by `pdep`.
///
/// A Zen 5 core unpacks 135 G weights/s with the tables, and a Zen 4 core 82 G with `pdep`. Zen 4
/// has the instructions for the tables too, but runs them at half the width, and `pdep` was faster
/// there than every table lookup that was tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512<const ZEN5: bool>(());

impl<const ZEN5: bool> Avx512<ZEN5> {
    pub(crate) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        let deposits = is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512bitalg")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("gfni");
        // These two are not used. They identify Zen 5, since no earlier AMD CPU and none of Intel's
        // has both.
        let zen5 =
            is_x86_feature_detected!("avx512vp2intersect") && is_x86_feature_detected!("avxvnni");
        (found && (!ZEN5 || deposits && zen5)).then_some(Self(()))
    }
}

#[target_feature(enable = "avx512bw,avx512vnni,bmi2,popcnt")]
fn with_avx512<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

#[target_feature(enable = "avx512bw,avx512vnni,bmi2,popcnt")]
#[target_feature(enable = "avx512dq,avx512bitalg,avx512vbmi,avx512vbmi2,gfni")]
fn with_zen5<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

impl<const ZEN5: bool> Isa for Avx512<ZEN5> {
    type Bytes = __m512i;
    type Partial = __m512i;
    type Ints = __m512i;
    type Floats = __m512;

    const PARTIAL_BLOCKS: Option<usize> = None;
    const WIDE: bool = true;
    const BYTE_BIAS: i32 = 128;
    const PLACES: usize = 4;

    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` found the features that the function enables.
        unsafe { if ZEN5 { with_zen5(self, job) } else { with_avx512(self, job) } }
    }

    #[inline(always)]
    fn positives(self, presence: &[u8; 64], signs: &[u8; 64], out: &mut [u64; 8]) -> usize {
        if !ZEN5 {
            return scatter_words(self, presence, signs, out);
        }
        // SAFETY: with `ZEN5`, `detect` found the features that the function enables.
        let (plane, used) = unsafe { deposit::positives(cast(*presence), cast(*signs)) };
        *out = cast(plane);
        used
    }

    intrinsics! {
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn double(a: __m512i) -> __m512i { _mm512_add_epi8(a, a) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i {
            _mm512_srl_epi16(a, _mm_cvtsi32_si128(bits))
        }

        fn codes(presence: __m512i, positive: __m512i) -> __m512i {
            // The truth table 0x3a takes `!presence` where the mask is set, and `positive` elsewhere.
            _mm512_ternarylogic_epi32::<0x3a>(_mm512_set1_epi8(0x55), presence, positive)
        }

        fn dot(sum: __m512i, codes: __m512i, quad: [i8; 4]) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, _mm512_set1_epi32(cast(quad)))
        }
        fn dot_bytes(total: __m512i, weights: __m512i, quad: [i8; 4]) -> __m512i {
            let biased = _mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN));
            _mm512_dpbusd_epi32(total, biased, _mm512_set1_epi32(cast(quad)))
        }
        fn merge(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn shrink(sum: __m512i, bits: i32) -> __m512i {
            _mm512_sra_epi32(sum, _mm_cvtsi32_si128(bits))
        }
        fn widen(total: __m512i, sum: __m512i) -> __m512i { _mm512_add_epi32(total, sum) }

        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn load_i8(values: [i8; PANEL]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(values)))
        }
        fn load_f16(values: [u16; PANEL]) -> __m512 { _mm512_cvtph_ps(cast(values)) }
        fn load_bf16(values: [u16; PANEL]) -> __m512 {
            cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(values))))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn scatter(bits: u64, mask: u64) -> u64 { _pdep_u64(bits, mask) }
    }
}
