//! What a checkpoint says about its tokenizer beyond what GGUF can hold.

/// The rules of a checkpoint's own tokenizer, kept so that a conversion can be compared with it.
/// The tokens themselves are those of the [`Vocabulary`](crate::Vocabulary) that holds this.
#[derive(Clone, Debug, PartialEq)]
pub enum Original {
    /// A tokenizer of the `tokenizers` library.
    Pipeline(Pipeline),
    /// A SentencePiece model.
    SentencePiece {
        /// Its table of replacements, as the file has it. Empty if there are none.
        character_map: Vec<u8>,
        /// Whether it drops spaces at both ends of a text, and makes one of several.
        removes_extra_spaces: bool,
    },
}

/// The stages and options of a `tokenizer.json`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pipeline {
    /// The normalizer, as JSON.
    pub normalizer: String,
    /// The pre-tokenizer, as JSON.
    pub pre_tokenizer: String,
    /// The added tokens that are looked for in the normalized text, in rising order.
    pub normalized: Vec<u32>,
    /// The ids that each merge joins, in rank order, where the vocabulary has scores instead.
    pub merges: Vec<[u32; 2]>,
    /// Whether a word that is a token is taken whole.
    pub ignore_merges: bool,
    /// Whether a character without a token is spelled in byte tokens.
    pub byte_fallback: bool,
    /// The token for what is left without one. If there is none, such text is dropped.
    pub unknown: Option<u32>,
    /// Whether several unknown tokens in a row become one.
    pub fuse_unknown: bool,
}
