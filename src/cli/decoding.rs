//! The options that every decoding command has.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use tritpack_kernels::Kernel;
use tritpack_ternary::{limits, text};

use super::source::SourceFlags;
use crate::{Activations, DecodeOptions, Device, GenerateOptions, Layout, Result, Source};

/// The model that a command decodes.
#[derive(Args)]
#[group(skip)]
pub(super) struct Subject {
    /// A GGUF, a checkpoint's folder, or hf:owner/name
    source: PathBuf,
    #[command(flatten)]
    source_flags: SourceFlags,
}

impl Subject {
    pub fn source(&self) -> Source {
        self.source_flags.source(&self.source)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum LayoutName {
    Auto,
    TwoBit,
    Bitcos,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum DeviceName {
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Args)]
#[command(next_help_heading = "Decoding options")]
pub(super) struct Decoding {
    /// How to keep ternary weights in memory; `auto` takes the faster on this machine
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    layout: LayoutName,
    #[arg(long, value_name = "NAME",
        help = format!("The CPU kernel: {} [default: the fastest]", text::list(Kernel::NAMES, "or")))]
    kernel: Option<String>,
    /// The activations that share an int8 scale [default: as the model was trained]
    #[arg(long, value_name = "token|128")]
    activations: Option<Activations>,
    /// Where to decode
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    pub device: DeviceName,
}

impl Decoding {
    pub fn options(&self) -> DecodeOptions {
        let layout = match self.layout {
            LayoutName::Auto => None,
            LayoutName::TwoBit => Some(Layout::TwoBit),
            LayoutName::Bitcos => Some(Layout::Bitcos),
        };
        let device = match self.device {
            DeviceName::Cpu => Device::Cpu,
            DeviceName::Cuda => Device::Cuda,
            DeviceName::Wgpu => Device::Wgpu,
        };
        let options =
            DecodeOptions::default().device(device).layout(layout).activations(self.activations);
        self.kernel.iter().fold(options, DecodeOptions::kernel)
    }
}

/// How `run` and `chat` choose each token.
#[derive(Args)]
#[group(skip)]
pub(super) struct Choosing {
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Sample only from this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Sample only from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Sample only from tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Choosing {
    pub fn options(&self) -> Result<GenerateOptions> {
        let options = GenerateOptions::default().temperature(self.temperature).seed(self.seed);
        let options = options.top_k(self.top_k).top_p(self.top_p).min_p(self.min_p);
        options.check()?;
        Ok(options)
    }
}

/// Reads a prompt or a text to decode.
pub(super) fn read_text(path: &Path) -> Result<String> {
    text::read(path, limits::TEXT_BYTES)
}
