//! A ternary matrix on the device, and the choice of kernels for a product with it.

use tritpack_ternary::{Float, Progress, Result};

use super::abi::{self, GEMM_TILES, GEMV_WARPS, GROUP, Launch, RING, TILE, TWO_BIT_RECORD};
use super::pack::{Cuts, pack};
use super::product::{Product, Workspace};
use super::{Buffer, Gpu, Stack};
use crate::Layout;

/// Up to this many tokens, reading the weights again for each beats the GEMM's larger tiles.
const GEMV_TOKENS: usize = 4;
/// Sums of 64 times a trit times an int8 stay inside an i32 for rows up to this length.
const LONGEST_INTEGER_ROW: usize = 1 << 17;

/// How a GEMV turns BITCOS into weights. All but the default exist to be measured against it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unpacking {
    /// The paper's 256-entry table, with a copy in every lane's bank of shared memory.
    #[default]
    TablePerLane,
    /// One copy of that table.
    OneTable,
    /// Multiplications and a byte permutation.
    NoTable,
}

pub(super) struct TernaryMatrix {
    pub cuts: Cuts,
    pub unpacking: Unpacking,
    pub abi: abi::Ternary,
    pub buffers: [Buffer<u8>; 6],
    pub layout: Layout,
    experts: usize,
}

impl TernaryMatrix {
    pub fn load(gpu: &Gpu, stack: Stack, layout: Layout, progress: &Progress) -> Result<Self> {
        let cuts = Cuts::new(stack);
        let stretches =
            stack.map_stretches(|rows, shares| pack(&cuts, layout, rows, shares, progress))?;
        let mut surveys = stack.parts().iter().filter_map(|(_, survey)| *survey);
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
        for stretch in stretches {
            records.extend(stretch.records);
            row_scales.extend(stretch.row_scales);
            float.encode(&stretch.scales, &mut scales);
            for size in stretch.sizes {
                (end, largest_record) = (end + size, largest_record.max(size));
                starts.push((end / 16) as u32);
            }
        }
        match layout {
            Layout::TwoBit => starts.clear(),
            // The kernels read every record as if it were the largest.
            Layout::Bitcos => records.extend([0; TWO_BIT_RECORD]),
        }
        let [slots, step_groups] = cuts.tables();
        let buffers = [
            gpu.upload(&records)?,
            gpu.upload(bytemuck::cast_slice(&starts))?,
            gpu.upload(bytemuck::cast_slice(&row_scales))?,
            gpu.upload(&scales)?,
            gpu.upload(bytemuck::cast_slice(&slots))?,
            gpu.upload(bytemuck::cast_slice(&step_groups))?,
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
            tiles: stack.tiles() as u32,
            records_per_tile: cuts.records_per_tile() as u32,
            largest_record: largest_record as u32,
            scale_bytes: (cuts.scales_per_record() * TILE * float.bytes()) as u32,
            half_scales: (float == Float::F16).into(),
            padding: 0,
        };
        Ok(Self {
            cuts,
            unpacking: Unpacking::default(),
            abi,
            buffers,
            layout,
            experts: stack.experts(),
        })
    }

    pub fn multiply(&self, space: &mut Workspace, product: &Product) -> Result<()> {
        if product.tokens <= GEMV_TOKENS
            && let Some(launch) = self.gemv(&space.gpu, product)
        {
            space.gpu.launch(launch);
            return Ok(());
        }
        let round = abi::Round {
            input: product.input,
            rounded: self.room_for_rounded(space, product.rows())?,
            slots: self.abi.slots,
        };
        space.gpu.launch(Launch::new("round_rows", [product.rows(), 1, 1], 256, &round));
        self.gemm(space, product, round.rounded)
    }

    /// Enough for every activation group, and for those that padding makes up.
    pub fn groups_per_row(&self) -> usize {
        self.cuts.slots / GROUP
    }

    pub fn room_for_rounded(&self, space: &mut Workspace, rows: usize) -> Result<abi::Rounded> {
        Ok(abi::Rounded {
            codes: space.codes.reserve(rows * self.cuts.slots)?,
            group_scales: space.group_scales.reserve(rows * self.groups_per_row())?,
            token_scales: space.token_scales.reserve(rows)?,
            codes_per_row: self.cuts.slots as u32,
            groups_per_row: self.groups_per_row() as u32,
        })
    }

    /// Whether no scale changes along a row, so that its sum can stay an integer.
    fn is_whole(&self, product: &Product) -> bool {
        product.input.per_token != 0 && !self.cuts.grouped && self.cuts.slots <= LONGEST_INTEGER_ROW
    }

    /// The launch, unless a row of activations is too long for the card's shared memory.
    fn gemv(&self, gpu: &Gpu, product: &Product) -> Option<Launch> {
        const STATIC_BYTES: usize = 3 << 10;
        const TABLE_ALIGNMENT: usize = 2 << 10;
        const TABLE_BYTES: usize = 32 << 10;
        let card = gpu.card();
        let whole = self.is_whole(product);
        let (kernel, table_bytes) = match (self.layout, self.unpacking) {
            (Layout::TwoBit, _) if self.cuts.padded => ("gemv_two_bit_padded", 0),
            (Layout::TwoBit, _) if whole => ("gemv_two_bit_whole", 0),
            (Layout::TwoBit, _) => ("gemv_two_bit_grouped", 0),
            _ if self.cuts.padded => ("gemv_bitcos_padded", TABLE_BYTES),
            (_, Unpacking::OneTable) => ("gemv_bitcos_one_table", TABLE_BYTES / 32),
            (_, Unpacking::NoTable) => ("gemv_bitcos_no_table", 0),
            _ if whole => ("gemv_bitcos_whole", TABLE_BYTES),
            _ => ("gemv_bitcos_grouped", TABLE_BYTES),
        };
        let bytes = |table_bytes, record_bytes, warps| {
            let rings = warps * RING * (self.abi.scale_bytes as usize + record_bytes);
            TABLE_ALIGNMENT + table_bytes + rings + self.cuts.slots + 4 * self.groups_per_row()
        };
        // The warps decide where floats are added, so their number must not depend on the layout.
        let fits = |&warps: &usize| {
            bytes(TABLE_BYTES, TWO_BIT_RECORD, warps) + STATIC_BYTES <= card.shared_bytes
        };
        // A matrix that the rings nearly hold leaves half of each processor to the next launch.
        let tiles = self.abi.tiles as usize;
        let jobs = product.jobs;
        let is_small =
            tiles * jobs * self.cuts.records_per_tile() <= card.processors * GEMV_WARPS * RING;
        let warps = (usize::from(is_small)..3).map(|halvings| GEMV_WARPS >> halvings).find(fits)?;
        // Every block rounds the input for itself, so one block for each processor is the best.
        let blocks = tiles.div_ceil(warps).max(card.processors / jobs);
        let tiles_per_block = tiles.div_ceil(blocks);
        let gemv = abi::Gemv {
            w: self.abi,
            input: product.input,
            out: product.out,
            experts: product.routes.experts,
            tiles_per_block: tiles_per_block as u32,
            split: (warps / tiles_per_block).ilog2(),
        };
        let shared_bytes = bytes(table_bytes, self.abi.largest_record as usize, warps);
        Some(Launch::new(kernel, [blocks, jobs, 1], 32 * warps, &gemv).with_shared(shared_bytes))
    }

    pub fn gemm(
        &self,
        space: &mut Workspace,
        product: &Product,
        rounded: abi::Rounded,
    ) -> Result<()> {
        /// How many bytes of BITCOS experts are expanded at a time, unless one alone is larger.
        /// Tests have small experts, and should still need several turns.
        const EXPANDED_BYTES: usize = if cfg!(test) { 256 << 10 } else { 64 << 20 };
        let (kernel, jobs_per_block, stages) = match self.is_whole(product) {
            true if space.gpu.card().is_hopper() => ("gemm_whole_hopper", 128, 6),
            true => ("gemm_whole", 128, 4),
            false if self.cuts.padded => ("gemm_padded", 64, 4),
            false => ("gemm_grouped", 64, 4),
        };
        let shared_bytes = stages * (GEMM_TILES * TWO_BIT_RECORD / 2 + jobs_per_block * GROUP);
        let tiles = self.abi.tiles as usize;
        let expert_records = tiles * self.cuts.records_per_tile();
        let at_a_time = match self.layout {
            Layout::TwoBit => self.experts,
            Layout::Bitcos => (EXPANDED_BYTES / (expert_records * TWO_BIT_RECORD)).max(1),
        };
        for first in (0..self.experts).step_by(at_a_time) {
            let experts = at_a_time.min(self.experts - first);
            let mut w = self.abi;
            if self.layout == Layout::Bitcos {
                let records = experts * expert_records;
                w.records = space.expanded.reserve(records * TWO_BIT_RECORD)?;
                let first_record = (first * expert_records) as u64;
                let expand = abi::Expand {
                    w: self.abi,
                    two_bit: w.records,
                    first_record,
                    records: records as u64,
                };
                space.gpu.launch(Launch::new(
                    "expand_bitcos",
                    [records.div_ceil(8), 1, 1],
                    256,
                    &expand,
                ));
            }
            let gemm = abi::Gemm {
                w,
                rounded,
                out: product.out,
                queues: product.routes.queues,
                queue_lengths: product.routes.queue_lengths,
                jobs: product.jobs as u32,
                jobs_per_row: product.input.jobs_per_row,
                first_expert: first as u32,
                padding: 0,
            };
            // No expert has more jobs than there are tokens.
            let grid =
                [tiles.div_ceil(GEMM_TILES), product.tokens.div_ceil(jobs_per_block), experts];
            space.gpu.launch(Launch::new(kernel, grid, 256, &gemm).with_shared(shared_bytes));
        }
        Ok(())
    }
}
