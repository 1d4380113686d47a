//! A build without wgpu, which can only say how to get it.

use tritpack_kernels::gpu::without_wgpu;
use tritpack_ternary::{Progress, Result};

use crate::gemv::{Report, Sweep};

pub(crate) fn read_bandwidth() -> Result<f64> {
    Err(without_wgpu())
}

/// Refuses the sweep.
pub fn gemv(_: Sweep, _: &Progress) -> Result<Report> {
    Err(without_wgpu())
}
