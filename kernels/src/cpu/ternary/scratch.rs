//! Memory that a thread uses again for every product.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

/// Aligned so that no load of a vector straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

#[derive(Default)]
pub(super) struct Scratch(Vec<Line>);

impl Scratch {
    /// Lends `work` this thread's two.
    pub fn with(work: impl FnOnce(&mut [Self; 2])) {
        thread_local!(static OWN: RefCell<[Scratch; 2]> = RefCell::default());
        OWN.with_borrow_mut(work);
    }

    /// Room for `count` items of whole lines, with any content.
    #[inline(always)]
    pub fn room<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let lines = count * size_of::<T>() / size_of::<Line>();
        self.0.resize(lines.max(self.0.len()), Line::zeroed());
        cast_slice_mut(&mut self.0[..lines])
    }
}
