//! The end of a GEMM whose columns were cut into parts. `kernels/cuda/parts.cuh` has its kernel.

use super::Handle;
use super::abi::{self, Address, Launch};

const KERNEL: &str = "add_parts";

impl abi::Parts {
    pub(super) fn launch(&self) -> Launch {
        let grid = [self.tiles.div_ceil(32) as usize, self.jobs as usize, 1];
        Launch::new(KERNEL, grid, 256, self)
    }

    /// Takes over the last launch, if that ends a product which `is_wanted`, and whose results are
    /// just these `rows` of `width` `values`.
    pub(super) fn take_over(
        handle: &Handle,
        values: Address,
        [rows, width]: [usize; 2],
        is_wanted: impl FnOnce(&Self) -> bool,
    ) -> Option<Self> {
        let gives_them = |&Self { out, jobs, .. }: &Self| {
            out.values == values
                && [jobs, out.width, out.stride].map(|own| own as usize) == [rows, width, width]
        };
        let launch = handle.withdraw(|last| {
            last.kernel == KERNEL && gives_them(&last.argument()) && is_wanted(&last.argument())
        });
        launch.map(|launch| launch.argument())
    }
}
