//! `tritpack bench checkpoint`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::value_parser;
use serde_json::json;
use tritpack_bench::synthetic::Checkpoint;

use crate::cli::console::Outcome;
use crate::{Context, Result};

const EXAMPLES: &str = "\
Examples:
  tritpack bench checkpoint full
  tritpack bench checkpoint tenth --layers 3 --vocabulary 12826
  tritpack bench checkpoint masters --masters";

/// Write an F16 Llama checkpoint with BitNet 2B4T's shapes (4.8 GB), to time converters on
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(in crate::cli) struct Arguments {
    /// A new or empty folder
    folder: PathBuf,
    /// Decoder blocks, of 139 MB each
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    layers: u32,
    /// Tokens, of 5 kB each
    #[arg(long, value_name = "N", default_value_t = 128_256)]
    #[arg(value_parser = value_parser!(u32).range(Checkpoint::MIN_VOCABULARY as i64..))]
    vocabulary: u32,
    /// Write master weights, which need absmean, instead of floats that are ternary already
    #[arg(long)]
    masters: bool,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let checkpoint = Checkpoint {
            layers: self.layers as usize,
            vocabulary: self.vocabulary as usize,
            masters: self.masters,
        };
        let bytes = checkpoint.write(&self.folder, &context.progress)?;
        let path = self.folder.display().to_string();
        let text = format!("wrote {} of weights to {path}\n", ByteSize(bytes).display().si());
        Ok(Outcome::new(&json!({ "path": path, "bytes": bytes }), text))
    }
}
