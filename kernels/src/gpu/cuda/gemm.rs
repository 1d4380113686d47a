//! Products of many vectors with a ternary matrix.

use std::ops::Range;

use tritpack_ternary::Result;

use super::abi::{self, Address, Launch, TILE, TWO_BIT_RECORD};
use super::gemm_plan::Plan;
use super::product::{Product, Projector, output};
use super::ternary::TernaryMatrix;
use crate::ComputeLayout;
use crate::gpu::Finish;

impl abi::Ternary {
    /// Only these `tiles` of two-bit records. With experts, they must be all.
    fn narrowed(self, tiles: &Range<usize>) -> Self {
        let first = tiles.start as Address;
        let records = first * Address::from(self.records_per_tile);
        Self {
            records: self.records + records * TWO_BIT_RECORD as Address,
            row_scales: self.row_scales + first * size_of::<[f32; TILE]>() as Address,
            scales: self.scales + records * Address::from(self.scale_bytes),
            tiles: tiles.len() as u32,
            ..self
        }
    }
}

impl TernaryMatrix {
    /// Its two-bit records for some `experts` from `first` on, which BITCOS is expanded to.
    fn two_bit(
        &self,
        projector: &mut Projector,
        first: usize,
        experts: usize,
    ) -> Result<abi::Ternary> {
        if self.layout == ComputeLayout::TwoBit {
            return Ok(self.abi);
        }
        let records = experts * self.expert_records();
        let two_bit = projector.expanded.reserve(records * TWO_BIT_RECORD)?;
        let first_record = (first * self.expert_records()) as u64;
        let expand = abi::Expand { w: self.abi, two_bit, first_record, records: records as u64 };
        let grid = [records.div_ceil(8), 1, 1];
        projector.handle.launch(Launch::new("expand_bitcos", grid, 256, &expand));
        Ok(abi::Ternary { records: two_bit, ..self.abi })
    }

    fn expert_records(&self) -> usize {
        self.tiles() * self.cuts.records_per_tile()
    }

    pub fn gemm(
        &self,
        projector: &mut Projector,
        product: &Product,
        rounded: abi::Rounded,
    ) -> Result<()> {
        let handle = projector.handle.clone();
        let card = handle.card();
        let plans = self.plans(card, product);
        let at_a_time = match self.layout {
            ComputeLayout::TwoBit => self.experts,
            ComputeLayout::Bitcos => {
                (card.expansion_bytes / (self.expert_records() * TWO_BIT_RECORD)).max(1)
            }
        };
        for first in (0..self.experts).step_by(at_a_time) {
            let experts = at_a_time.min(self.experts - first);
            let w = self.two_bit(projector, first, experts)?;
            for plan in &plans {
                let gemm = abi::Gemm {
                    w: w.narrowed(&plan.tiles),
                    rounded,
                    out: product.out.narrowed(&plan.tiles),
                    queues: product.routes.queues,
                    queue_lengths: product.routes.queue_lengths,
                    jobs: product.jobs as u32,
                    jobs_per_row: product.input.jobs_per_row.value,
                    first_expert: first as u32,
                    splits: plan.splits as u32,
                    is_expanded: (self.layout == ComputeLayout::Bitcos).into(),
                    terms: self.norm_terms(product) as u32,
                };
                launch(projector, plan, gemm, product.tokens, experts)?;
            }
        }
        Ok(())
    }
}

fn launch(
    projector: &mut Projector,
    plan: &Plan,
    mut gemm: abi::Gemm,
    tokens: usize,
    experts: usize,
) -> Result<()> {
    let Plan { kernel, splits, ref tiles } = *plan;
    let abi::Gemm { out, jobs, .. } = gemm;
    if splits > 1 {
        let rows = splits * jobs as usize;
        gemm.out = output(Finish::Store(1.0), &mut projector.parts, rows, tiles.len() * TILE)?;
    }
    let handle = &projector.handle;
    // No expert has more jobs than there are tokens.
    let grid = [tiles.len().div_ceil(kernel.tiles), tokens.div_ceil(kernel.jobs), experts * splits];
    let launch = Launch::new(kernel.name, grid, 32 * kernel.warps, &gemm);
    handle.launch(launch.with_shared(kernel.shared_bytes()).spread_over(handle.card()));
    // No later work can join what is queued so far, so the card need not wait for the host.
    handle.start()?;
    if splits > 1 {
        let abi::Gemm { out: abi::Output { values: sums, .. }, w, splits, .. } = gemm;
        handle.launch(abi::Parts { sums, out, tiles: w.tiles, splits, jobs, padding: 0 }.launch());
    }
    Ok(())
}
