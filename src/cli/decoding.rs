//! The options that every decoding command has.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tritpack_kernels::Kernel;
use tritpack_runtime::Split;
use tritpack_ternary::{limits, text};

use super::console::Console;
use super::source::SourceFlags;
use crate::{
    Activations, Chat, DecodeOptions, Delta, Device, GenerateOptions, Layout, Result, Source,
};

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

#[derive(Clone, Copy, ValueEnum)]
enum SplitName {
    Auto,
    Rows,
    Layers,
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
    /// How to keep ternary weights in memory; `auto` takes the faster for this machine and task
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
    /// How MPI ranks divide the model; `auto` takes the faster on this link for this task
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    split: SplitName,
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
        let mut options =
            DecodeOptions::default().device(device).layout(layout).activations(self.activations);
        options.split = match self.split {
            SplitName::Auto => None,
            SplitName::Rows => Some(Split::Rows),
            SplitName::Layers => Some(Split::Layers),
        };
        self.kernel.iter().fold(options, DecodeOptions::kernel)
    }
}

/// How `run` and `chat` choose each token.
#[derive(Args)]
#[group(skip)]
pub(super) struct Choosing {
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample only from this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample only from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample only from tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make the tokens of the prompt and the answer less likely, as transformers does; 1 is none
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Choosing {
    pub fn options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default().seed(self.seed);
        options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        options = self.min_p.into_iter().fold(options, GenerateOptions::min_p);
        options =
            self.repetition_penalty.into_iter().fold(options, GenerateOptions::repetition_penalty);
        options.check()?;
        Ok(options)
    }
}

/// What `run --chat` and `chat` tell the chat template.
#[derive(Args)]
#[group(id = "thinking", multiple = true)]
pub(super) struct Thinking {
    /// How much a reasoning model thinks: none, or a word that its template knows, such as low
    #[arg(long, value_name = "EFFORT")]
    reasoning_effort: Option<String>,
    /// Further variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl Thinking {
    /// A chat that has no messages yet.
    pub fn chat(&self) -> Chat {
        let chat = Chat::default().reasoning_effort(self.reasoning_effort.as_deref());
        chat.chat_template_kwargs(&self.chat_template_kwargs)
    }
}

/// Shows one answer as it comes.
pub(super) struct Display<'a> {
    console: &'a Console,
    is_in_thought: bool,
}

impl<'a> Display<'a> {
    pub fn new(console: &'a Console) -> Self {
        Self { console, is_in_thought: false }
    }

    /// Returns whether anyone still reads.
    pub fn show(&mut self, delta: Delta) -> bool {
        match delta {
            Delta::Reasoning(text) => {
                self.is_in_thought = true;
                self.console.stream_thought(text);
                true
            }
            Delta::Content("") => true,
            Delta::Content(text) => {
                self.end_thought();
                self.console.stream(text)
            }
        }
    }

    /// Sets a thought off from what follows it.
    pub fn end_thought(&mut self) {
        if std::mem::take(&mut self.is_in_thought) {
            self.console.stream_thought("\n\n");
        }
    }
}

/// Reads a prompt or a text to decode.
pub(super) fn read_text(path: &Path) -> Result<String> {
    text::read(path, limits::TEXT_BYTES)
}
