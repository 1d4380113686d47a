//! Runs plain loops on the widest vectors that the CPU has.
//!
//! The compiler vectorizes a loop for the features of the function that it ends up in, so work
//! that is inlined into [`dispatch`] is compiled once per level. Rust neither reorders nor fuses
//! float operations, so every level computes the same bits.
#![allow(unsafe_code)]

/// Calls `work`, which must be marked `#[inline(always)]`, like everything hot that it calls.
#[inline]
pub fn dispatch<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;

        #[target_feature(enable = "avx512bw,avx512vl,avx512dq")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        #[target_feature(enable = "avx2")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        if has!("avx512bw") && has!("avx512vl") && has!("avx512dq") {
            // SAFETY: the features that `avx512` enables were just detected.
            return unsafe { avx512(work) };
        }
        if has!("avx2") {
            // SAFETY: the feature that `avx2` enables was just detected.
            return unsafe { avx2(work) };
        }
    }
    work()
}
