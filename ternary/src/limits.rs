//! How large input may be. Each limit is checked before anything is allocated for it.

use crate::{Code, Error, Result};

/// An upper bound on something that a file declares.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    what: &'static str,
    /// The largest value that is accepted.
    pub max: u64,
}

/// A GGUF's metadata and tensor directory, or a safetensors header.
pub const HEADER_BYTES: Limit = Limit { what: "the header's size in bytes", max: 100_000_000 };
/// Keys in a GGUF's metadata.
pub const METADATA_KEYS: Limit = Limit { what: "the number of metadata keys", max: 100_000 };
/// Array elements, over all of a GGUF's metadata.
pub const METADATA_VALUES: Limit = Limit { what: "the number of metadata values", max: 8_000_000 };
/// Arrays within arrays in GGUF metadata.
pub const NESTING: Limit = Limit { what: "the depth of nested arrays", max: 8 };
/// `config.json` and the other small settings files.
pub const SETTINGS_BYTES: Limit = Limit { what: "the file's size in bytes", max: 16 << 20 };
/// A tokenizer, a shard index, or a text to decode.
pub const TEXT_BYTES: Limit = Limit { what: "the file's size in bytes", max: 256 << 20 };
/// Values in one JSON file.
pub const JSON_VALUES: Limit = Limit { what: "the number of JSON values", max: 10_000_000 };
/// Tensors in a model.
pub const TENSORS: Limit = Limit { what: "the number of tensors", max: 1_000_000 };
/// Weights in a row. Sums of that many int8 products stay far inside an i32.
pub const COLUMNS: Limit = Limit { what: "the length of a row", max: 1 << 20 };
/// Rows in a tensor, over all its experts.
pub const ROWS: Limit = Limit { what: "the number of rows", max: 1 << 26 };
/// Layers in a model.
pub const LAYERS: Limit = Limit { what: "the number of layers", max: 4096 };
/// Values in a head of a delta-net, whose state grows with the square of that.
pub const DELTA_HEAD: Limit = Limit { what: "the size of a delta-net's head", max: 1024 };
/// Tokens in a vocabulary.
pub const TOKENS: Limit = Limit { what: "the size of the vocabulary", max: 4_000_000 };
/// An array of logits or tokens from another framework.
pub const SAVED_VALUES: Limit = Limit { what: "the number of values", max: 1 << 29 };
/// How many times larger than its zstd file a GGUF may be.
pub const ZSTD_EXPANSION: Limit = Limit { what: "the zstd expansion ratio", max: 256 };
/// Names, literals, operators and stretches of text in a chat template.
pub const TEMPLATE_TOKENS: Limit = Limit { what: "the chat template's length", max: 250_000 };
/// The steps that rendering a chat template may take, apart from those that the conversation adds.
/// Building 64 bytes is a step too, so this also bounds its memory.
pub const TEMPLATE_STEPS: Limit = Limit { what: "the chat template's work", max: 2_000_000 };
/// Operators, branches and values within each other in a chat template. Python stops there too.
pub const TEMPLATE_DEPTH: Limit = Limit { what: "the chat template's nesting", max: 1000 };
/// The text that a chat template may add to a message.
pub const TEMPLATE_BYTES: Limit = Limit { what: "the chat template's output", max: 1 << 20 };

impl Limit {
    /// Passes `value` through if it is within the limit.
    pub fn check(self, value: u64) -> Result<usize> {
        if value <= self.max {
            return Ok(value as usize);
        }
        Err(Error::refused(
            Code::LimitExceeded,
            format!("{} is {value}, above the limit of {}", self.what, self.max),
            "no real model comes near this limit (docs/limits.md): the file is probably damaged",
        ))
    }
}
