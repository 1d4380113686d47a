//! The choice of kernels for a GEMM, by a model of their times.

use std::ops::Range;

use super::Card;
use super::abi::{MOST_SPLITS, RECORD_COLUMNS, TILE, TWO_BIT_RECORD};
use super::product::Product;
use super::ternary::TernaryMatrix;

/// Sums of 64 times a trit times an int8 stay inside an i32 for rows up to this length.
const LONGEST_INTEGER_ROW: usize = 1 << 17;

/// The most jobs of any kernel's block, which may read that many rows past the last.
pub(super) const MOST_JOBS: usize = 128;

/// A kernel of `gemm.cuh`, with what a block of it takes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub name: &'static str,
    pub tiles: usize,
    pub jobs: usize,
    pub warps: usize,
    stages: usize,
    /// Whether a stage has the scales of its record.
    has_scales: bool,
    /// What a processor of an H100 takes for a record of a block, in microseconds.
    record_time: f32,
}

impl Kernel {
    const fn new(name: &'static str, [tiles, jobs, warps, stages]: [usize; 4], time: f32) -> Self {
        Self { name, tiles, jobs, warps, stages, has_scales: true, record_time: time }
    }

    const fn without_scales(self) -> Self {
        Self { has_scales: false, ..self }
    }

    pub fn shared_bytes(self) -> usize {
        let scales = 2 * size_of::<f32>() * (self.jobs + self.tiles * TILE);
        let operands = self.tiles * TWO_BIT_RECORD + self.jobs * RECORD_COLUMNS;
        self.stages * (operands + if self.has_scales { scales } else { 0 })
    }
}

const FOR_16: Kernel = Kernel::new("gemm_16", [8, 16, 8, 6], 0.42);
const FOR_32: Kernel = Kernel::new("gemm_32", [8, 32, 8, 4], 0.58);
const FOR_64: Kernel = Kernel::new("gemm_64", [12, 64, 8, 3], 1.45);
const PADDED: Kernel = Kernel::new("gemm_padded", [16, 64, 8, 3], 4.0).without_scales();
const WHOLE: Kernel = Kernel::new("gemm_whole", [16, 128, 8, 2], 2.5).without_scales();
const HOPPER_16: Kernel = Kernel::new("gemm_hopper_16", [8, 16, 8, 5], 0.39);
const HOPPER_32: Kernel = Kernel::new("gemm_hopper_32", [8, 32, 8, 6], 0.51);
const HOPPER_TALL: Kernel = Kernel::new("gemm_hopper_tall", [12, 64, 12, 6], 1.15);
const HOPPER_64: Kernel = Kernel::new("gemm_hopper_64", [8, 64, 8, 4], 0.73);
const HOPPER_128: Kernel = Kernel::new("gemm_hopper_128", [8, 128, 4, 2], 1.26);
const HOPPER_EXPERTS: Kernel = Kernel::new("gemm_hopper_experts", [8, 64, 8, 4], 0.8);
const HOPPER_WHOLE: Kernel =
    Kernel::new("gemm_hopper_whole", [16, 128, 8, 4], 1.4).without_scales();

/// A way to multiply some tiles: a kernel, and the parts that the columns are cut into.
pub(super) struct Plan {
    pub tiles: Range<usize>,
    pub kernel: Kernel,
    pub splits: usize,
}

impl TernaryMatrix {
    fn kernels(&self, card: &Card, product: &Product) -> Vec<Kernel> {
        // Where no scale changes along a row, its sum can stay an integer.
        let is_whole = product.input.per_token != 0
            && !self.cuts.grouped
            && self.cuts.slots <= LONGEST_INTEGER_ROW;
        let is_routed = product.routes.queues != 0;
        let mut kernels = match (self.cuts.padded, card.is_hopper(), is_routed) {
            (true, ..) => vec![PADDED],
            (_, true, false) => vec![HOPPER_16, HOPPER_32, HOPPER_64, HOPPER_TALL, HOPPER_128],
            (_, true, true) => vec![FOR_16, FOR_32, HOPPER_EXPERTS],
            _ => vec![FOR_16, FOR_32, FOR_64],
        };
        if is_whole {
            kernels.push(if card.is_hopper() && !is_routed { HOPPER_WHOLE } else { WHOLE });
        }
        kernels
    }

    /// The blocks that have work. An expert's queue is taken to be half again as long as the mean.
    fn blocks(&self, product: &Product, plan: &Plan) -> usize {
        let Plan { kernel, splits, ref tiles } = *plan;
        let jobs = (product.jobs * 3 / 2 / self.experts).clamp(1, product.tokens);
        tiles.len().div_ceil(kernel.tiles) * jobs.div_ceil(kernel.jobs) * self.experts * splits
    }

    /// The microseconds that a plan takes on the busiest processor, as fitted on an H100.
    fn time(&self, card: &Card, product: &Product, plan: &Plan) -> f32 {
        let blocks = self.blocks(product, plan).div_ceil(card.processors);
        let records = self.cuts.records_per_tile().div_ceil(plan.splits);
        // A block that has its processor to itself does not keep it busy, or if it is large, has no
        // neighbour to hide its start and its end.
        let is_large = plan.kernel.warps > 8;
        let busy_blocks = blocks as f32 + if blocks % 2 == 1 && !is_large { 0.2 } else { 0.0 };
        let overhead = blocks as f32 * if is_large { 2.2 } else { 1.0 };
        let sums = plan.splits * product.jobs * plan.tiles.len() * TILE;
        let adding = if plan.splits > 1 { 0.5 + sums as f32 / 6e5 } else { 0.0 };
        busy_blocks * records as f32 * plan.kernel.record_time + overhead + adding
    }

    /// The fastest plan for `tiles`, with its time.
    fn best(&self, card: &Card, product: &Product, tiles: Range<usize>) -> (f32, Plan) {
        // There is one buffer for parts, which the last tiles get.
        let can_split = product.routes.queues == 0 && tiles.end == self.tiles();
        let most = if can_split { self.cuts.records_per_tile().min(MOST_SPLITS) } else { 1 };
        let tiles = &tiles;
        let plans_of =
            |kernel| (1..=most).map(move |splits| Plan { tiles: tiles.clone(), kernel, splits });
        let plans = self.kernels(card, product).into_iter().flat_map(plans_of);
        let timed = plans.map(|plan| (self.time(card, product, &plan), plan));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("some kernel takes it")
    }

    /// Plans that together take all tiles. A few that are left over from whole waves of blocks may
    /// get one of their own, so that they do not hold up the card for another wave.
    pub fn plans(&self, card: &Card, product: &Product) -> Vec<Plan> {
        const LAUNCH_TIME: f32 = 4.0;
        let (time, whole) = self.best(card, product, 0..self.tiles());
        let cut = self.tiles() - self.tiles() % (HOPPER_64.tiles * card.processors);
        if self.experts == 1 && 0 < cut && cut < self.tiles() {
            let [most, rest] =
                [0..cut, cut..self.tiles()].map(|tiles| self.best(card, product, tiles));
            if most.0 + rest.0 + LAUNCH_TIME < time {
                return vec![most.1, rest.1];
            }
        }
        vec![whole]
    }
}
