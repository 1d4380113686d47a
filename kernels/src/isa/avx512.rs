//! AVX-512 with VNNI. With VBMI2 and its companions, BITCOS is unpacked without `pdep`.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Isa, Job, PANEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512<const VBMI2: bool>(());

impl<const VBMI2: bool> Avx512<VBMI2> {
    pub(crate) fn detect() -> Option<Self> {
        let byte_operations = is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512bitalg");
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt")
            && (!VBMI2 || byte_operations);
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vnni,bmi2,popcnt")]
fn plain<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vnni,bmi2,popcnt")]
#[target_feature(enable = "avx512vbmi,avx512vbmi2,avx512bitalg")]
fn with_vbmi2<J: Job>(isa: impl Isa, job: J) -> J::Output {
    job.run(isa)
}

/// Unpacks 512 weights without a scalar step for each word.
///
/// Each of the 64 presence bytes first gets a byte of its own signs, with the last on top. Its bits
/// are then walked from the highest: where one is set, the top sign is used and shifted out.
///
/// # Safety
/// The CPU must have the features of [`with_vbmi2`].
#[inline(always)]
unsafe fn unpack(presence: __m512i, signs: __m512i) -> ([__m512i; 8], usize) {
    const BYTES: i64 = 0x0101_0101_0101_0101;
    // SAFETY: the caller's promise. No intrinsic here touches memory.
    unsafe {
        // Within each word, how many signs there are up to and including each byte.
        let counts = _mm512_mullo_epi64(_mm512_popcnt_epi8(presence), _mm512_set1_epi64(BYTES));
        let last_bytes = _mm512_set4_epi64(15 * BYTES, 7 * BYTES, 15 * BYTES, 7 * BYTES);
        let totals = _mm512_shuffle_epi8(counts, last_bytes);
        let used = _mm512_cmpgt_epi8_mask(totals, _mm512_set1_epi64(0x3830_2820_1810_0800));
        let words = _mm512_maskz_expand_epi8(used, signs);
        let starts = _mm512_sub_epi8(counts, _mm512_set1_epi8(8));
        let mut signs = _mm512_multishift_epi64_epi8(starts, words);

        let mut codes = [presence; 8];
        for bit in (0..8).rev() {
            let present = _mm512_test_epi8_mask(presence, _mm512_set1_epi8(1 << bit));
            // A shuffle gives 0 where the top bit of its index is set, and otherwise 2 here.
            codes[4 * (bit % 2) + bit / 2] =
                _mm512_mask_shuffle_epi8(_mm512_set1_epi8(1), present, _mm512_set1_epi8(2), signs);
            signs = _mm512_mask_add_epi8(signs, present, signs, signs);
        }
        (codes, used.count_ones() as usize)
    }
}

impl<const VBMI2: bool> Isa for Avx512<VBMI2> {
    type Bytes = __m512i;
    type Partial = __m512i;
    type Ints = __m512i;
    type Floats = __m512;

    const WIDE: bool = true;

    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` found the features that the function enables.
        unsafe { if const { VBMI2 } { with_vbmi2(self, job) } else { plain(self, job) } }
    }

    #[inline(always)]
    fn bitcos_codes(self, presence: &[u8; 64], signs: &[u8; 64]) -> ([__m512i; 8], usize) {
        if !VBMI2 {
            return self.bitcos_codes_by_planes(presence, signs);
        }
        // SAFETY: with `VBMI2`, `detect` found those features.
        unsafe { unpack(cast(*presence), cast(*signs)) }
    }

    intrinsics! {
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn double(a: __m512i) -> __m512i { _mm512_add_epi8(a, a) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i {
            _mm512_srl_epi16(a, _mm_cvtsi32_si128(bits))
        }

        fn dot(sum: __m512i, codes: __m512i, quad: [i8; 4]) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, _mm512_set1_epi32(cast(quad)))
        }
        fn merge(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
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
