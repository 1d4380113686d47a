//! A ternary matrix on the device, and the choice of kernels for a product with it.

use std::ops::Range;

use tritpack_ternary::{Float, Progress, Result};

use super::abi::{self, Address, GROUP, TILE};
use super::mailbox::Accesses;
use super::pack::{Cuts, GATE_RUN, pack};
use super::product::{Product, Projector};
use super::step::{Kind, Step};
use super::{Buffer, Handle};
use crate::ComputeLayout;
use crate::gpu::Stack;

/// Up to this many tokens, reading the weights again for each eight beats the GEMM's larger tiles.
/// Experts read them again for each token, which seldom shares one with another.
const FEW_TOKENS: usize = 16;
/// The same for a matrix that can take only one token at a time.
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

impl abi::Rounded {
    /// Where the codes of `rows` are. In a step's accesses they stand for their scales too.
    pub(super) fn code_addresses(&self, rows: usize) -> Range<Address> {
        self.codes..self.codes + (rows * self.codes_per_row as usize) as Address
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
        let groups = stack.pack_tiles(stack.tiles(), GATE_RUN, |tiles, rows| {
            pack(&cuts, layout, tiles, rows, progress)
        })?;
        let mut surveys = stack.tensors.iter().filter_map(|(_, survey)| *survey);
        let float = if surveys.all(|s| s.scales.narrowest() == Float::F16) {
            Float::F16
        } else {
            Float::F32
        };
        let mut records = Vec::new();
        let mut row_scales = Vec::new();
        let mut scales = Vec::new();
        let mut starts = vec![0];
        let mut end = 0;
        let mut largest_record = 0;
        for group in groups {
            records.extend(group.records);
            row_scales.extend(group.row_scales);
            float.encode(&group.scales, &mut scales);
            for size in group.sizes {
                (end, largest_record) = (end + size, largest_record.max(size));
                starts.push((end / 16) as u32);
            }
        }
        match layout {
            ComputeLayout::TwoBit => starts.clear(),
            // Unpacking reads a little past a record.
            ComputeLayout::Bitcos => records.extend([0; 16]),
        }
        let [slots, step_groups] = cuts.tables();
        let buffers = [
            handle.upload(&records)?,
            handle.upload(bytemuck::cast_slice(&starts))?,
            handle.upload(bytemuck::cast_slice(&row_scales))?,
            handle.upload(&scales)?,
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
            scale_bytes: (cuts.scales_per_record() * TILE * float.bytes()) as u32,
            half_scales: (float == Float::F16).into(),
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

    pub fn multiply(&self, projector: &mut Projector, product: &Product) -> Result<()> {
        let handle = projector.handle.clone();
        let rounded = self.room_for_rounded(projector, product.rows())?;
        let round = |in_lane_order: bool| {
            let argument = abi::Round {
                input: product.input,
                rounded,
                slots: self.abi.slots,
                in_lane_order: in_lane_order.into(),
                padding: 0,
            };
            let accesses = Accesses {
                receives: !self.cuts.padded,
                output: rounded.code_addresses(product.rows()),
                posts: false,
                ..product.accesses()
            };
            let step = Step::new(Kind::RoundRows, [product.rows(), 1], &argument);
            handle.launch(step.with_accesses(accesses));
        };
        if (2..=FEW_TOKENS).contains(&product.tokens)
            && let Some(step) = self.gemv_eight(handle.card(), product, rounded)
        {
            round(true);
            handle.launch(step);
            return Ok(());
        }
        let most_tokens = if self.experts > 1 { FEW_TOKENS } else { SINGLE_TOKENS };
        if product.tokens <= most_tokens
            && let Some(step) = self.gemv(handle.card(), product)
        {
            handle.launch(step);
            return Ok(());
        }
        round(false);
        self.gemm(projector, product, rounded)
    }

    /// Enough for every activation group, and for those that padding makes up.
    pub fn groups_per_row(&self) -> usize {
        self.cuts.slots / GROUP
    }

    pub fn room_for_rounded(&self, projector: &mut Projector, rows: usize) -> Result<abi::Rounded> {
        Ok(abi::Rounded {
            codes: projector.codes.reserve(rows * self.cuts.slots)?,
            group_scales: projector.group_scales.reserve(rows * self.groups_per_row())?,
            token_scales: projector.token_scales.reserve(rows)?,
            codes_per_row: self.cuts.slots as u32,
            groups_per_row: self.groups_per_row() as u32,
        })
    }
}
