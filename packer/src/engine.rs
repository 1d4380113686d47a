//! Which other programs compute a file's function correctly.
//!
//! An engine that refuses a file is an annoyance. One that loads it and computes something else
//! is a trap, and several of the objections here are of that kind.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use tritpack_ternary::{Architecture, Error, Model, Multipliers, Result, Segmenter, text};

use crate::Format;

/// A program that runs GGUF files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// ggml-org's llama.cpp.
    LlamaCpp,
    /// ikawrakow's fork of it.
    IkLlamaCpp,
    /// Microsoft's bitnet.cpp.
    BitnetCpp,
}

impl Engine {
    /// Every engine.
    pub const ALL: &'static [Self] = &[Self::LlamaCpp, Self::IkLlamaCpp, Self::BitnetCpp];

    /// The name that the engine's authors use.
    pub fn name(self) -> &'static str {
        match self {
            Self::LlamaCpp => "llama.cpp",
            Self::IkLlamaCpp => "ik_llama.cpp",
            Self::BitnetCpp => "bitnet.cpp",
        }
    }

    /// Whether the engine has `format` at all, whatever the model.
    #[doc(hidden)]
    pub fn has_format(self, format: Format) -> bool {
        format.layout().objection(self, usize::MAX).is_none()
    }

    /// Whether the engine has the dense type with this id. The forks part ways after BF16.
    pub(crate) fn has_dense_type(self, id: u32) -> bool {
        match self {
            Self::LlamaCpp => id < 100,
            Self::IkLlamaCpp => id != 40,
            Self::BitnetCpp => id <= 30,
        }
    }

    /// A doubt about a model that the engine is meant to run.
    pub(crate) fn caveat(self, model: &Model) -> Option<&'static str> {
        let family = model.architecture.as_ref().ok()?.family.name;
        (self == Self::BitnetCpp && family == "bitnet-b1.58").then_some(
            "some builds of bitnet.cpp are reported to apply SiLU in place of this model's \
             squared ReLU; `tritpack verify --server` checks yours",
        )
    }

    /// Why the engine does not compute `model`, whatever its tensors' types.
    pub(crate) fn objection_to(self, model: &Model) -> Option<&'static str> {
        let architecture = model.architecture.as_ref().ok()?;
        // An engine picks its graph by this name, so what it can do goes by the name too.
        let family = architecture.family.name;
        let attentions = || architecture.attentions();
        let has_divisors = attentions().any(|attention| attention.rope.has_divisors);
        let has_longrope = attentions().any(|attention| attention.rope.is_long());
        let has_window = attentions().any(|attention| attention.window.is_some());
        let is_llama = matches!(family, "llama" | "minicpm");
        let is_bitnet = matches!(family, "bitnet" | "bitnet-b1.58");
        let is_square = attentions().all(|a| a.heads * a.head_size == architecture.width);
        let split = match model.vocabulary().map(|vocabulary| &vocabulary.segmenter) {
            Ok(Segmenter::BytePairs { split, .. }) => split.name,
            _ => "",
        };
        let is_ik = self == Self::IkLlamaCpp;
        let objections = [
            (
                self == Self::LlamaCpp && family == "bitnet-b1.58",
                "it has no BitNet graph with squared ReLU",
            ),
            (
                self == Self::BitnetCpp && family != "llama" && !is_bitnet,
                "it is only known to run BitNet and Llama models",
            ),
            (
                family == "bitnet" && !architecture.tied,
                "its `bitnet` graph has no head apart from the embedding",
            ),
            (
                (is_bitnet || family == "qwen2") && !is_square,
                "its graph needs heads that add up to the model's width",
            ),
            (has_window, "it ignores the sliding window, and so goes wrong on any longer text"),
            (
                !is_llama && (has_divisors || has_longrope),
                "it reads rope factors only for Llama-shaped models",
            ),
            (self != Self::LlamaCpp && has_longrope, "it has no LongRoPE"),
            (is_ik && has_divisors && !is_square, "it expects rope factors of another length"),
            (
                is_ik
                    && family == "minicpm"
                    && (has_divisors || !has_usual_multipliers(architecture)),
                "it ignores MiniCPM's multipliers and rope factors",
            ),
            (self != Self::LlamaCpp && split == "minicpm5", "it lacks this pre-tokenizer"),
        ];
        objections.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }
}

fn has_usual_multipliers(architecture: &Architecture) -> bool {
    let values = |m: Multipliers| [m.embedding, m.residual, m.logit_divisor];
    let usual = crate::keys::usual_multipliers(architecture.layers.len(), architecture.width);
    let mut pairs = values(architecture.multipliers).into_iter().zip(values(usual));
    pairs.all(|(found, usual)| (found / usual - 1.0).abs() < 1e-6)
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut engines = Self::ALL.iter().copied();
        engines.find(|engine| engine.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let hint = format!("use {}", text::list(Self::ALL, "or"));
            Error::usage(format!("`{name}` is no engine"), hint)
        })
    }
}

impl Serialize for Engine {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
