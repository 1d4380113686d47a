//! The arguments that `bench gemv` and `bench roofline` share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use tritpack_bench::gemv::Sweep;
use tritpack_kernels::Kernel;

use crate::Result;

#[derive(clap::Args)]
pub(super) struct SweepArguments {
    /// Rows of the matrix, which has a scale for each 128 weights
    #[arg(long, value_name = "N", default_value = "32768")]
    rows: NonZeroUsize,
    /// Columns of the matrix
    #[arg(long, value_name = "N", default_value = "16384")]
    columns: NonZeroUsize,
    /// The shares of zeros to try
    #[arg(long, value_name = "Z,..", value_delimiter = ',', value_parser = share,
        default_value = "0,0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9,0.95")]
    zero_densities: Vec<f64>,
    /// The CPU kernel [default: the fastest]
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Also draw the results as a chart
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|z| (0.0..=1.0).contains(z)).ok_or("a share is from 0 to 1")
}

impl SweepArguments {
    pub fn sweep(&self) -> Sweep<'_> {
        Sweep {
            rows: self.rows.get(),
            columns: self.columns.get(),
            zero_densities: &self.zero_densities,
        }
    }

    pub fn kernel(&self) -> Result<Kernel> {
        self.kernel.as_deref().map_or(Ok(Kernel::best()), Kernel::named)
    }
}
