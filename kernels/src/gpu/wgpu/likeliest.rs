//! Finds the likeliest tokens, so that their logits need not leave the device.

use bytemuck::{Pod, Zeroable};
use tritpack_ternary::Result;

use super::driver::WORD;
use super::faults::Faults;
use super::kernel::{Kernel, Launch, arguments, kernel};
use super::{Buffer, Handle};
use crate::faults::non_finite;

const LIKELIEST: Kernel = kernel!("likeliest");

/// The logits that one workgroup searches.
const PER_WORKGROUP: usize = 2048;

/// The best of one workgroup.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    logit: f32,
    token: u32,
    is_finite: u32,
}

/// The first likeliest token of each of `rows`. The workgroups' results pass through `scratch`.
pub(super) fn find(
    handle: &Handle,
    faults: &Faults,
    logits: &Buffer,
    rows: usize,
    vocabulary: usize,
    scratch: &mut Buffer,
) -> Result<Vec<u32>> {
    let workgroups = vocabulary.div_ceil(PER_WORKGROUP);
    let mut candidates = vec![Candidate::zeroed(); rows * workgroups];
    scratch.reserve(size_of_val(&candidates[..]) / WORD)?;
    handle.launch(Launch {
        kernel: &LIKELIEST,
        constants: &[("PER_WORKGROUP", PER_WORKGROUP)],
        arguments: arguments![vocabulary, workgroups],
        reads: &[logits],
        writes: &[scratch],
        grid: [workgroups, rows, 1],
        work: 0,
    });
    faults.read(scratch, bytemuck::cast_slice_mut(&mut candidates))?;
    if candidates.iter().any(|candidate| candidate.is_finite == 0) {
        return Err(non_finite());
    }
    let best = |row: &[Candidate]| {
        row.iter().fold(&row[0], |a, b| if b.logit > a.logit { b } else { a }).token
    };
    Ok(candidates.chunks(workgroups).map(best).collect())
}
