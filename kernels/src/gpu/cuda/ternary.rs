//! A ternary matrix on the device, and the choice of kernels for a product with it.

use tritpack_ternary::{Float, Progress, Result};

use super::abi::{self, TILE, TWO_BIT_RECORD};
use super::pack::{Cuts, GATE_RUN, pack};
use super::pass::FEW_TOKENS;
use super::product::{Product, Projector};
use super::{Buffer, Handle};
use crate::ComputeLayout;
use crate::gpu::Stack;

/// Up to this many tokens, experts are read again for each, which seldom shares one with another.
const FEW_ROUTED_TOKENS: usize = 16;
/// The same for a matrix without experts that can take only one token at a time.
const SINGLE_TOKENS: usize = 4;

/// How a GEMV unpacks BITCOS. All but the default exist to be measured against it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unpacking {
    /// A table of how far the signs of eight weights move, in every lane's bank of shared memory.
    #[default]
    TablePerLane,
    /// One copy of the paper's table, which gives the signs of four weights.
    OneTable,
    /// The moves worked out with shifts.
    NoTable,
}

pub(super) struct TernaryMatrix {
    pub cuts: Cuts,
    pub unpacking: Unpacking,
    pub abi: abi::Ternary,
    pub buffers: [Buffer<u8>; 6],
    pub layout: ComputeLayout,
    pub experts: usize,
    /// In bytes.
    pub largest_record: usize,
}

/// The most that the records of `stack` take in `layout`.
fn most_bytes(stack: Stack, records: usize, layout: ComputeLayout) -> usize {
    let surveys = stack.tensors.iter().filter_map(|(_, survey)| *survey);
    let signs: u64 = surveys.map(|survey| survey.counts.non_zero()).sum();
    match layout {
        ComputeLayout::TwoBit => records * TWO_BIT_RECORD,
        // Each record's signs are padded, and unpacking reads a little past the last.
        ComputeLayout::Bitcos => records * (TWO_BIT_RECORD / 2 + 16) + signs as usize / 8 + 16,
    }
}

impl TernaryMatrix {
    pub fn load(
        handle: &Handle,
        stack: Stack,
        layout: ComputeLayout,
        progress: &Progress,
    ) -> Result<Self> {
        let cuts = Cuts::new(stack);
        let mut surveys = stack.tensors.iter().filter_map(|(_, survey)| *survey);
        let is_half = surveys.all(|survey| survey.scales.narrowest() == Float::F16);
        let float = if is_half { Float::F16 } else { Float::F32 };
        let scale_bytes = cuts.scales_per_record() * TILE * float.bytes();
        let (tiles, per_tile) = (stack.tiles().end, cuts.records_per_tile());
        let mut records = handle.appender(most_bytes(stack, tiles * per_tile, layout))?;
        let mut scales = handle.appender(tiles * per_tile * scale_bytes)?;
        let (mut row_scales, mut starts, mut largest_record) = (Vec::new(), vec![0], 0);
        for own in stack.batches() {
            let groups = stack.pack_tiles(own, GATE_RUN, |tiles, rows| {
                pack(&cuts, layout, float, tiles, rows, progress)
            })?;
            records.append(groups.iter().map(|group| &group.records[..]))?;
            scales.append(groups.iter().map(|group| &group.scales[..]))?;
            for group in groups {
                row_scales.extend(group.row_scales);
                largest_record = group.sizes.iter().copied().fold(largest_record, usize::max);
                for size in group.sizes.into_iter().filter(|_| layout == ComputeLayout::Bitcos) {
                    starts.push(starts[starts.len() - 1] + (size / 16) as u32);
                }
            }
        }
        let [slots, step_groups] = cuts.tables();
        let buffers = [
            records.buffer,
            handle.upload(bytemuck::cast_slice(&starts))?,
            handle.upload(bytemuck::cast_slice(&row_scales))?,
            scales.buffer,
            handle.upload(bytemuck::cast_slice(&slots))?,
            handle.upload(bytemuck::cast_slice(&step_groups))?,
        ];
        let [records, starts, row_scales, scales, slots, step_groups] =
            buffers.each_ref().map(Buffer::address);
        let abi = abi::Ternary {
            records,
            starts,
            row_scales,
            scales,
            slots,
            step_groups,
            tiles: stack.expert_tiles() as u32,
            records_per_tile: cuts.records_per_tile() as u32,
            scale_bytes: scale_bytes as u32,
            half_scales: is_half.into(),
        };
        Ok(Self {
            cuts,
            unpacking: Unpacking::default(),
            abi,
            buffers,
            layout,
            experts: stack.experts(),
            largest_record,
        })
    }

    /// Those of one expert.
    pub fn tiles(&self) -> usize {
        self.abi.tiles as usize
    }

    /// Whether so many tokens are always a GEMM's.
    pub fn needs_gemm(&self, tokens: usize) -> bool {
        tokens > if self.experts > 1 { FEW_ROUTED_TOKENS } else { FEW_TOKENS }
    }

    pub fn multiply(&self, projector: &mut Projector, product: &Product) -> Result<()> {
        let handle = projector.handle.clone();
        if !self.needs_gemm(product.tokens) {
            let rounded = self.room_by_row(projector, product.rows())?;
            if product.tokens > 1
                && let Some(step) = self.gemv_eight(handle.card(), product, rounded)
            {
                handle.launch(self.round(product, rounded));
                handle.launch(step);
                return Ok(());
            }
            if (self.experts > 1 || product.tokens <= SINGLE_TOKENS)
                && let Some(step) = self.gemv(handle.card(), product)
            {
                handle.launch(step);
                return Ok(());
            }
        }
        let rounded = self.round_by_group(projector, product, None)?;
        self.gemm(projector, product, rounded)
    }
}
