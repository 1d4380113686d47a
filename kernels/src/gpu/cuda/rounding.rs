//! Rounds the rows of a batch to int8, once for all blocks of a product. `round.cuh` has the layouts.

use std::ops::Range;

use tritpack_ternary::Result;

use super::abi::{self, Address, FUSED_BLOCK, GROUP, Launch};
use super::attend_each;
use super::gemm_plan::MOST_JOBS;
use super::mailbox::Accesses;
use super::product::{Product, Projector};
use super::step::{Kind, Step};
use super::ternary::TernaryMatrix;

impl abi::Rounded {
    /// Where the codes of `rows` are. In a step's accesses they stand for their scales too.
    pub(super) fn code_addresses(&self, rows: usize) -> Range<Address> {
        let rows = rows.max(self.rows as usize);
        self.codes..self.codes + (rows * self.codes_per_row as usize) as Address
    }

    /// Where a slot of a row is among codes that lie by group.
    pub(super) fn place(&self, row: usize, slot: usize) -> usize {
        (slot / GROUP * self.rows as usize + row) * GROUP + ((slot % GROUP) ^ (row % 8 * 16))
    }
}

impl TernaryMatrix {
    /// The blocks that `round_groups` cuts a row into.
    fn fused_blocks(&self) -> usize {
        self.cuts.slots.div_ceil(FUSED_BLOCK)
    }

    /// Room for `rows` one after another, as a GEMV takes them.
    pub fn room_by_row(&self, projector: &mut Projector, rows: usize) -> Result<abi::Rounded> {
        Ok(abi::Rounded {
            codes: projector.codes.reserve(rows * self.cuts.slots)?,
            // There is one for every activation group, and for those that padding makes up.
            group_scales: projector.group_scales.reserve(rows * self.cuts.slots / GROUP)?,
            token_scales: projector.token_scales.reserve(rows * self.fused_blocks())?,
            codes_per_row: self.cuts.slots as u32,
            rows: 0,
        })
    }

    /// Room for `rows` by group, as a GEMM takes them.
    pub fn room_by_group(&self, projector: &mut Projector, rows: usize) -> Result<abi::Rounded> {
        let rows = rows.next_multiple_of(MOST_JOBS);
        Ok(abi::Rounded { rows: rows as u32, ..self.room_by_row(projector, rows)? })
    }

    pub fn round(&self, product: &Product, rounded: abi::Rounded) -> Step {
        // Where nothing joins the groups of a row, its slabs go to blocks of their own, as rows.
        const SLAB: u32 = 4 * abi::WORKERS as u32;
        let mut argument = abi::Round { input: product.input, rounded, slots: self.abi.slots };
        let abi::Input { columns, norm, .. } = product.input;
        if self.has_whole_groups(product) && norm == 0 && columns.is_multiple_of(SLAB) {
            (argument.input.columns, argument.rounded.codes_per_row) = (SLAB, SLAB);
        }
        let rows = product.rows() * (columns / argument.input.columns) as usize;
        let accesses = Accesses {
            receives: !self.cuts.padded,
            output: rounded.code_addresses(product.rows()),
            posts: false,
            ..product.accesses()
        };
        Step::new(Kind::RoundRows, [rows, 1], &argument).with_accesses(accesses)
    }

    /// Whether [`Self::round_by_group`] can also rotate the input, in blocks of [`FUSED_BLOCK`].
    pub fn has_whole_groups(&self, product: &Product) -> bool {
        product.input.per_token == 0 && !self.cuts.padded
    }

    /// The terms that [`Self::round_by_group`] leaves of each row's gain, if it leaves any.
    pub fn norm_terms(&self, product: &Product) -> usize {
        let is_left = product.input.norm != 0 && self.has_whole_groups(product);
        if is_left { self.fused_blocks() } else { 0 }
    }

    /// Rounds a GEMM's input, after a rotation if there are `signs`.
    pub fn round_by_group(
        &self,
        projector: &mut Projector,
        product: &Product,
        signs: Option<Address>,
    ) -> Result<abi::Rounded> {
        let (input, rows) = (product.input, product.rows());
        let rounded = self.room_by_group(projector, rows)?;
        let handle = &projector.handle;
        if !self.has_whole_groups(product) {
            handle.launch(self.round(product, rounded));
            return Ok(rounded);
        }
        if signs.is_none() && attend_each::take_on_rounding(handle, &input, rows, rounded) {
            return Ok(rounded);
        }
        let parts =
            abi::Parts::take_over(handle, input.values, [rows, input.columns as usize], |_| true);
        let argument = abi::RoundGroups {
            input,
            rounded,
            signs: signs.unwrap_or(0),
            parts: parts.unwrap_or_default(),
        };
        let kernel = if parts.is_some() { "add_parts_and_round" } else { "round_groups" };
        let grid = [rows, self.fused_blocks(), 1];
        handle.launch(Launch::new(kernel, grid, FUSED_BLOCK / 4, &argument));
        Ok(rounded)
    }
}
