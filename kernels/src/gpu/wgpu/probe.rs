//! Measurements of an adapter: its read bandwidth, and how fast it multiplies in each layout.

use std::time::Instant;

use tritpack_ternary::{Activations, Counts, Result, Shape};

use super::driver::WORD;
use super::kernel::{Kernel, Launch, kernel};
use super::pack::Unit;
use super::{Handle, Wgpu};
use crate::ComputeLayout;
use crate::gpu::gemv::Gemv;
use crate::probe::random_tensor;

const READ_MEMORY: Kernel = kernel!("read_memory");

/// How long a sample of a timing runs, which is long beside the wait for its end.
const SAMPLE_SECONDS: f64 = 0.01;
const SAMPLES: usize = 5;

/// The median seconds that the device takes for what one call of `queue` gives it.
pub fn median_seconds(handle: &Handle, mut queue: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut sample = |calls: usize| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| queue())?;
        handle.finish().map(|()| start.elapsed().as_secs_f64() / calls as f64)
    };
    // The first call pays for compiling the kernels.
    sample(1)?;
    let mut calls = 1;
    while sample(calls)? * (calls as f64) < SAMPLE_SECONDS {
        calls *= 2;
    }
    let mut samples = (0..SAMPLES).map(|_| sample(calls)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}

/// The bytes that the adapter reads in a second, from 1 GiB or else the most that it binds.
pub fn read_bandwidth(handle: &Handle) -> Result<f64> {
    /// The units that a workgroup reads.
    const PER_WORKGROUP: usize = 2048;
    let bytes = (handle.buffer_words() * WORD).min(1 << 30);
    let memory = handle.buffer(bytes / WORD)?;
    let workgroups = bytes / (PER_WORKGROUP * size_of::<Unit>());
    let launch = |fills: bool| {
        handle.launch(Launch {
            kernel: &READ_MEMORY,
            constants: &[("PER_WORKGROUP", PER_WORKGROUP), ("FILL", fills.into())],
            arguments: &[],
            reads: &[],
            writes: &[&memory],
            grid: [workgroups, 1, 1],
            work: bytes,
        });
        Ok(())
    };
    launch(true)?;
    Ok(bytes as f64 / median_seconds(handle, || launch(false))?)
}

/// The layout in which one token passes weights with as many zeros as `counts` has faster.
pub(super) fn faster_layout(handle: &Handle, counts: Counts) -> Result<ComputeLayout> {
    /// Fewer trits than this take under 32 MB. Dispatches then cost more than memory does, and the
    /// layout with the least unpacking wins.
    const FEW_TRITS: u64 = 1 << 27;
    /// Two copies of such a square take 143 MB in 2-bit, which is more than any card's cache.
    const SIDE: usize = 16_384;
    if counts.total() < FEW_TRITS {
        return Ok(ComputeLayout::TwoBit);
    }
    let zero_density = counts.zero as f64 / counts.total() as f64;
    let tensor = random_tensor("weights", Shape::of(&[SIDE, SIDE])?, zero_density, 128)?;
    let mut gpu = Wgpu::new(handle, Activations::Token)?;
    let mut seconds = |layout| {
        let mut gemv = Gemv::new(&mut gpu, &tensor, layout, &[1.0; SIDE])?;
        gemv.seconds(|work| median_seconds(handle, work))
    };
    let is_bitcos_faster = seconds(ComputeLayout::Bitcos)? < seconds(ComputeLayout::TwoBit)?;
    Ok(if is_bitcos_faster { ComputeLayout::Bitcos } else { ComputeLayout::TwoBit })
}
