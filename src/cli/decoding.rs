//! The options that every decoding command has.

use std::path::Path;

use clap::{Args, ValueEnum};
use tritpack_kernels::Kernel;
use tritpack_ternary::{limits, text};

use crate::{Activations, DecodeOptions, Device, Layout, Result};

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
        let device = if self.device == DeviceName::Cuda { Device::Cuda } else { Device::Cpu };
        let options =
            DecodeOptions::default().device(device).layout(layout).activations(self.activations);
        self.kernel.iter().fold(options, DecodeOptions::kernel)
    }
}

/// Reads a prompt or a text to decode.
pub(super) fn read_text(path: &Path) -> Result<String> {
    text::read(path, limits::TEXT_BYTES)
}
