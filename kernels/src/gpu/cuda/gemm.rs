//! Products of many vectors with a ternary matrix, and the choice of a kernel for them.

use tritpack_ternary::Result;

use super::Card;
use super::abi::{self, GROUP, Launch, TWO_BIT_RECORD};
use super::product::{Product, Projector};
use super::ternary::TernaryMatrix;
use crate::ComputeLayout;

/// Sums of 64 times a trit times an int8 stay inside an i32 for rows up to this length.
const LONGEST_INTEGER_ROW: usize = 1 << 17;

/// A kernel of `gemm.cuh`, with what a block of it takes.
#[derive(Clone, Copy)]
struct Kernel {
    name: &'static str,
    tiles: usize,
    jobs: usize,
    stages: usize,
    /// What a stage has for scales.
    scale_bytes: usize,
}

const WHOLE: Kernel =
    Kernel { name: "gemm_whole", tiles: 16, jobs: 128, stages: 4, scale_bytes: 0 };
const WHOLE_ON_HOPPER: Kernel = Kernel { name: "gemm_whole_hopper", stages: 6, ..WHOLE };
const PADDED: Kernel = Kernel { name: "gemm_padded", jobs: 64, ..WHOLE };
const GROUPED: Kernel = Kernel { name: "gemm_grouped", scale_bytes: 2 << 10, ..PADDED };
const GROUPED_ON_HOPPER: Kernel =
    Kernel { name: "gemm_grouped_hopper", jobs: 128, stages: 5, ..GROUPED };
const SMALL: Kernel = Kernel { name: "gemm_small", tiles: 4, stages: 5, ..GROUPED };
const SMALLEST: Kernel = Kernel { name: "gemm_smallest", jobs: 32, stages: 8, ..SMALL };

impl TernaryMatrix {
    fn gemm_kernel(&self, card: &Card, product: &Product) -> Kernel {
        // Where no scale changes along a row, its sum can stay an integer.
        let is_whole = product.input.per_token != 0
            && !self.cuts.grouped
            && self.cuts.slots <= LONGEST_INTEGER_ROW;
        let large = match (is_whole, card.is_hopper()) {
            _ if self.cuts.padded && !is_whole => PADDED,
            (true, true) => WHOLE_ON_HOPPER,
            (true, false) => WHOLE,
            (false, true) => GROUPED_ON_HOPPER,
            (false, false) => GROUPED,
        };
        // Large blocks are about twice as fast, if they are full and there is one for each processor.
        let jobs = product.jobs / self.experts;
        let blocks = |kernel: Kernel| {
            let rows_of_blocks = (self.abi.tiles as usize).div_ceil(kernel.tiles);
            rows_of_blocks * jobs.div_ceil(kernel.jobs) * self.experts
        };
        let is_wasteful = jobs <= SMALL.jobs || 2 * blocks(large) < card.processors;
        if !is_wasteful || self.cuts.padded {
            large
        } else if jobs <= SMALLEST.jobs || blocks(SMALL) < card.processors {
            SMALLEST
        } else {
            SMALL
        }
    }

    pub fn gemm(
        &self,
        projector: &mut Projector,
        product: &Product,
        rounded: abi::Rounded,
    ) -> Result<()> {
        let kernel = self.gemm_kernel(projector.handle.card(), product);
        let stage_bytes =
            kernel.tiles * TWO_BIT_RECORD / 2 + kernel.jobs * GROUP + kernel.scale_bytes;
        let tiles = self.abi.tiles as usize;
        let expert_records = tiles * self.cuts.records_per_tile();
        let at_a_time = match self.layout {
            ComputeLayout::TwoBit => self.experts,
            ComputeLayout::Bitcos => {
                (projector.handle.card().expansion_bytes / (expert_records * TWO_BIT_RECORD)).max(1)
            }
        };
        for first in (0..self.experts).step_by(at_a_time) {
            let experts = at_a_time.min(self.experts - first);
            let mut w = self.abi;
            if self.layout == ComputeLayout::Bitcos {
                let records = experts * expert_records;
                w.records = projector.expanded.reserve(records * TWO_BIT_RECORD)?;
                let first_record = (first * expert_records) as u64;
                let expand = abi::Expand {
                    w: self.abi,
                    two_bit: w.records,
                    first_record,
                    records: records as u64,
                };
                projector.handle.launch(Launch::new(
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
                jobs_per_row: product.input.jobs_per_row.value,
                first_expert: first as u32,
                padding: 0,
            };
            // No expert has more jobs than there are tokens.
            let grid =
                [tiles.div_ceil(kernel.tiles), product.tokens.div_ceil(kernel.jobs), experts];
            projector.handle.launch(
                Launch::new(kernel.name, grid, 256, &gemm).with_shared(kernel.stages * stage_bytes),
            );
        }
        Ok(())
    }
}
