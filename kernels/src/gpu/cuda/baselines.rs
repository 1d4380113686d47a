//! What benchmarks compare the kernels with: the card's read bandwidth, and cuBLAS.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use cudarc::cublas::sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32I};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType::{CUDA_R_8I, CUDA_R_16F, CUDA_R_32F, CUDA_R_32I};
use cudarc::cublas::{CudaBlas, result, sys};
use tritpack_ternary::{Code, Error, Result};

use super::abi::{self, Launch};
use super::{Buffer, Handle};

/// The median seconds for one call of `work`, which is queued ten times in a row for each sample.
pub fn median_seconds(handle: &Handle, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    const CALLS: usize = 10;
    // The first two samples pay for loading kernels and for planning their launches.
    let samples = (0..2 + 11).map(|_| handle.time(|| (0..CALLS).try_for_each(|_| work())));
    let mut samples = samples.collect::<Result<Vec<f64>>>()?.split_off(2);
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2] / CALLS as f64)
}

/// `bytes` on the device, with a random choice among `patterns` of two bytes.
fn filled(handle: &Handle, bytes: usize, patterns: &[u16]) -> Result<Buffer<u16>> {
    let mut random = fastrand::Rng::with_seed(0);
    let piece: Vec<u16> = (0..65_521).map(|_| patterns[random.usize(..patterns.len())]).collect();
    handle.upload(&piece.repeat(bytes.div_ceil(2 * piece.len())))
}

/// The bytes that the card reads in a second, from a buffer far larger than its cache.
pub fn read_bandwidth(handle: &Handle) -> Result<f64> {
    const BYTES: usize = 1 << 30;
    let memory = filled(handle, BYTES, &[0x1234, 0xfedc, 0x9a5a])?;
    let checksum = handle.upload(&[0_u32])?;
    let probe = abi::Probe { pieces: memory.span(0, BYTES / 2), checksum: checksum.address() };
    let read = || {
        handle.launch(Launch::new("read_memory", [BYTES >> 15, 1, 1], 256, &probe));
        Ok(())
    };
    Ok(BYTES as f64 / median_seconds(handle, read)?)
}

/// The operands of a cuBLAS product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// F16, summed in F32.
    F16,
    /// int8, summed in int32.
    Int8,
}

/// The seconds that cuBLAS takes for a product of random trits and activations, or `None` where
/// the library is not installed or does not take the shape. Both operands have their columns side
/// by side, which is the form that it is fastest on.
pub fn cublas_seconds(
    handle: &Handle,
    precision: Precision,
    [tokens, rows, columns]: [usize; 3],
) -> Result<Option<f64>> {
    // SAFETY: this loads NVIDIA's library, whose initializers ask nothing of the process.
    if !unsafe { sys::is_culib_present() } {
        return Ok(None);
    }
    let Ok(blas) = handle.with_stream(|stream| Ok(CudaBlas::new(stream.clone())))? else {
        return Ok(None);
    };
    let (size, operand, sum, compute, one) = match precision {
        Precision::F16 => (2, CUDA_R_16F, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1_f32.to_bits()),
        Precision::Int8 => (1, CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I, 1),
    };
    // Real values matter: a card runs faster on zeros, which take less power.
    let (trits, activations): (&[u16], Vec<u16>) = match precision {
        Precision::F16 => (&[0, 0x3c00, 0xbc00], (0x3000..0x4000).collect()),
        Precision::Int8 => {
            (&[0, 1, 0xff, 0x100, 0x101, 0x1ff, 0xff00, 0xff01, 0xffff], (0..=u16::MAX).collect())
        }
    };
    let weights = filled(handle, rows * columns * size, trits)?;
    let activations = filled(handle, tokens * columns * size, &activations)?;
    let mut out = handle.buffer::<u32>();
    let out = out.reserve(tokens * rows)?;
    let [m, n, k] = [rows, tokens, columns].map(|side| side as i32);
    // SAFETY: the three buffers have the sizes that these arguments describe, and the two factors
    // are four bytes of the type that is summed in.
    let multiply = || unsafe {
        let alpha = ptr::from_ref(&one).cast();
        let beta = ptr::from_ref(&0_u32).cast();
        let a = weights.address() as *const c_void;
        let b = activations.address() as *const c_void;
        let algorithm = sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
        #[rustfmt::skip]
        let done = result::gemm_ex(
            *blas.handle(), CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, alpha, a, operand, k, b, operand, k,
            beta, out as *mut c_void, sum, m, compute, algorithm,
        );
        done.map_err(|cause| {
            Error::fault(Code::Device, format!("cuBLAS failed with {:?}", cause.0), "try again")
        })
    };
    multiply().ok().map(|()| median_seconds(handle, multiply)).transpose()
}
