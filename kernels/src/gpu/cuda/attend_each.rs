//! Attention for the single tokens of a large batch, in the kernel of `attend_each.cuh`. It can also
//! end the product before it, and round for the one after it.

use super::Handle;
use super::abi::{self, GROUP, Launch, RECORD_COLUMNS, TILE, WARP_STAGES};

const KERNEL_PREFIX: &str = "attend_each";

/// What a block takes of shared memory besides its warps' stages, at most.
const OWN_BYTES: usize = 7 << 10;

/// Launches `kernel` for `sequences` with one span each, in a batch of `rows` projected to `width`.
pub(super) fn launch(
    handle: &Handle,
    kernel: &'static str,
    mut all: abi::AttendOne,
    sequences: usize,
    [rows, width]: [usize; 2],
) {
    // The parts stand in for the projected values, which are then never stored.
    let can_stand_in = |own: &abi::Parts| {
        sequences == rows && own.out.is_plain() && own.tiles as usize * TILE == width
    };
    let parts = abi::Parts::take_over(handle, all.shared.projected, [rows, width], can_stand_in);
    all.shared.projected = parts.map_or(all.shared.projected, |parts| parts.sums);
    let parts = parts.unwrap_or(abi::Parts { splits: 1, ..Default::default() });

    let card = handle.card();
    let grid = [all.sets.value as usize, sequences, 1];
    let blocks = (grid[0] * grid[1]).div_ceil(card.processors);
    let warp_bytes = WARP_STAGES * 16 * all.shared.stride as usize * size_of::<u16>();
    // A processor has registers for sixteen warps, or eight with the largest heads.
    let most_warps = if all.shared.head_size > 128 { 8 } else { 16 };
    let room = (card.shared_bytes / blocks).saturating_sub(OWN_BYTES);
    let warps = (most_warps / blocks).min(room / warp_bytes).max(2);
    let argument = abi::AttendEach { all, parts, rounded: abi::Rounded::default() };
    handle.launch(Launch::new(kernel, grid, 32 * warps, &argument).with_shared(warps * warp_bytes));
}

/// Has the last launch round its output to `rounded` too, if it is an attention that gives all
/// `rows` of `input` and can do so.
pub(super) fn take_on_rounding(
    handle: &Handle,
    input: &abi::Input,
    rows: usize,
    rounded: abi::Rounded,
) -> bool {
    let can_round = |abi::AttendEach { all, rounded, .. }| {
        let abi::Attention { out, heads, head_size, .. } = all.shared;
        rounded.codes == 0
            && (out, heads * head_size, 0) == (input.values, input.columns, input.norm)
            && all.caches.iter().map(|cache| cache.first_row as usize).take(rows).eq(0..rows)
            && (head_size as usize).is_multiple_of(GROUP)
            && (input.columns as usize).is_multiple_of(RECORD_COLUMNS)
    };
    let last = handle.withdraw(|last| {
        last.kernel.starts_with(KERNEL_PREFIX) && last.grid[1] == rows && can_round(last.argument())
    });
    let Some(last) = last else { return false };
    let argument = abi::AttendEach { rounded, ..last.argument() };
    handle.launch(Launch { argument: bytemuck::bytes_of(&argument).to_vec(), ..last });
    true
}
