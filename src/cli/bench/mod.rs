//! `tritpack bench`: speed, always beside a limit or a baseline from the same run.

mod checkpoint;
mod cuda;
mod decode;
mod gemm;
mod gemv;
mod operands;
mod roofline;

use std::path::Path;

use comfy_table::{CellAlignment, Table, presets};

use super::console::Outcome;
use crate::{Context, Error, Result};

/// Measure speed on this machine
#[derive(clap::Subcommand)]
#[command(after_help = "\
Examples:
  tritpack bench decode --threads 2 --layout bitcos
  tritpack bench gemv --svg sweep.svg
  tritpack bench gemm --threads 1 --kernel avx2 --sizes 512")]
pub(super) enum Bench {
    Decode(decode::Arguments),
    Gemv(gemv::Arguments),
    Gemm(gemm::Arguments),
    Roofline(roofline::Arguments),
    Checkpoint(checkpoint::Arguments),
}

impl Bench {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        context.install(|| match self {
            Self::Decode(arguments) => arguments.run(context),
            Self::Gemv(arguments) => arguments.run(context),
            Self::Gemm(arguments) => arguments.run(context),
            Self::Roofline(arguments) => arguments.run(context),
            Self::Checkpoint(arguments) => arguments.run(context),
        })
    }
}

/// A field of one of Linux's `/proc` files. Other systems go without.
fn system_fact(file: &str, key: &str) -> Option<String> {
    let facts = std::fs::read_to_string(file).ok()?;
    let (_, value) = facts.lines().find(|line| line.starts_with(key))?.split_once(':')?;
    Some(value.trim().to_owned())
}

/// The processor's name, and the threads in use.
fn hardware(context: &Context) -> String {
    let name = system_fact("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    format!("{name}, --threads {}", context.thread_count())
}

/// Right-aligned columns under their headings.
fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings).add_rows(rows);
    table.column_iter_mut().for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

fn save_chart(path: &Path, svg: &str) -> Result<()> {
    std::fs::write(path, svg).map_err(|cause| Error::io("write", path, &cause))
}
