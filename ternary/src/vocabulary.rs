//! A tokenizer as GGUF describes one.

use std::collections::HashSet;

use crate::{Error, Result};

/// What a token is for. The values are those of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A piece of text that merges produce.
    Normal = 1,
    /// Stands for text that has no token.
    Unknown = 2,
    /// An added token that is no text, such as the end of a turn.
    Control = 3,
    /// Any other added token.
    UserDefined = 4,
    /// Fills a row of the embedding that has no token.
    Padding = 5,
    /// SentencePiece's `<0xNN>`.
    Byte = 6,
}

impl TokenKind {
    /// The kind with this value, in GGUF or in a SentencePiece model.
    pub fn from_id(id: u32) -> Option<Self> {
        use TokenKind::*;
        [Normal, Unknown, Control, UserDefined, Padding, Byte].into_iter().find(|&k| k as u32 == id)
    }
}

/// One step in cutting text into the words that BPE works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Each match of the pattern is a word.
    Pattern(&'a str),
    /// Each digit, or each run of digits, is a word.
    Digits {
        /// Whether digits stand alone.
        individual: bool,
    },
    /// Each run of punctuation is a word.
    Punctuation,
    /// Bytes become printable characters.
    ByteLevel {
        /// Whether GPT-2's pattern cuts the text first.
        pattern: bool,
    },
}

/// A way of cutting text into words.
#[derive(Debug, PartialEq, Eq)]
pub struct Split {
    /// Our name for it, in `tritpack.tokenizer.split`.
    pub name: &'static str,
    /// The values of `tokenizer.ggml.pre` that mean it. The first is written.
    pub engine_names: &'static [&'static str],
    /// The steps, as `tokenizer.json` lists them.
    pub steps: &'static [Step<'static>],
}

macro_rules! words {
    ($letters:literal, $digits:literal, $marks:literal) => {
        Step::Pattern(concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?",
            $letters,
            "+|",
            $digits,
            r"| ?[^\s\p{L}",
            $marks,
            r"\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    };
}

const BYTES: Step = Step::ByteLevel { pattern: false };
const GPT2: Step = Step::ByteLevel { pattern: true };
const DIGIT: Step = Step::Digits { individual: true };

/// The splits that engines have a name for. Where two share one, the first is what it means.
pub const SPLITS: &[Split] = &[
    Split {
        name: "llama3",
        engine_names: &[
            "llama-bpe",
            "llama3",
            "llama-v3",
            "dbrx",
            "smaug-bpe",
            "falcon3",
            "falcon_e",
        ],
        steps: &[words!(r"\p{L}", r"\p{N}{1,3}", ""), BYTES],
    },
    Split {
        name: "qwen2",
        engine_names: &["qwen2", "deepseek-r1-qwen", "stablelm2"],
        steps: &[words!(r"\p{L}", r"\p{N}", ""), BYTES],
    },
    Split {
        name: "qwen35",
        engine_names: &["qwen35"],
        steps: &[words!(r"[\p{L}\p{M}]", r"\p{N}", r"\p{M}"), BYTES],
    },
    Split { name: "gpt2", engine_names: &["gpt-2", "olmo", "mpt"], steps: &[GPT2] },
    Split { name: "smollm", engine_names: &["smollm", "starcoder"], steps: &[DIGIT, GPT2] },
    Split {
        name: "falcon",
        engine_names: &["falcon"],
        steps: &[
            Step::Punctuation,
            GPT2,
            Step::Digits { individual: false },
            Step::Pattern("[0-9][0-9][0-9]"),
        ],
    },
    // Engines run their `falcon3` as the Llama 3 split; their `falcon` is the nearer one.
    Split { name: "falcon3", engine_names: &["falcon"], steps: &[Step::Punctuation, GPT2, DIGIT] },
    Split {
        name: "minicpm5",
        engine_names: &["minicpm5"],
        steps: &[Step::Pattern(r"\p{N}{1,3}"), words!(r"\p{L}", r"\p{N}+", ""), BYTES],
    },
];

/// How text becomes tokens.
#[derive(Clone, Debug, PartialEq)]
pub enum Segmenter {
    /// Byte-level BPE.
    BytePairs {
        /// How text is cut into words.
        split: &'static Split,
        /// `left right`, in rank order.
        merges: Vec<String>,
        /// Whether a word that is a token is taken whole.
        ignore_merges: bool,
        /// Whether text is brought to Unicode's composed form first.
        nfc: bool,
    },
    /// SentencePiece BPE with byte fallback.
    Pieces {
        /// Of each token. The higher merges first.
        scores: Vec<f32>,
        /// Whether a space is put before the text.
        space_prefix: bool,
        /// Whether that also happens after each added token.
        prefix_after_added: bool,
    },
}

/// Tokens, and everything else that turning text into them takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    /// By id.
    pub tokens: Vec<String>,
    /// By id.
    pub kinds: Vec<TokenKind>,
    /// The algorithm.
    pub segmenter: Segmenter,
    /// The token that begins a text.
    pub bos: Option<u32>,
    /// The tokens that end generation. The first is the end-of-sequence token.
    pub stops: Vec<u32>,
    /// The token for unknown text.
    pub unknown: Option<u32>,
    /// The padding token.
    pub padding: Option<u32>,
    /// Whether encoding puts `bos` first.
    pub add_bos: bool,
    /// Whether encoding puts the end-of-sequence token last.
    pub add_eos: bool,
    /// Added tokens that swallow the white space on their left, and on their right.
    pub strips: [Vec<u32>; 2],
    /// Jinja chat templates by name. The usual one is `default`.
    pub templates: Vec<(String, String)>,
}

impl Vocabulary {
    /// Refuses a vocabulary that an engine would crash on.
    pub fn validate(self) -> Result<Self> {
        let invalid = |message: String| Err(Error::damaged("invalid_tokenizer", message));
        let count = self.tokens.len();
        let special = [self.bos, self.unknown, self.padding].into_iter().flatten();
        let mut ids = special.chain(self.stops.iter().chain(self.strips.iter().flatten()).copied());
        if let Some(id) = ids.find(|&id| id as usize >= count) {
            return invalid(format!("special token {id} is not among the {count} tokens"));
        }
        if (self.add_bos && self.bos.is_none()) || (self.add_eos && self.stops.is_empty()) {
            return invalid("the tokenizer adds a start or end token that it does not name".into());
        }
        let mut known = HashSet::with_capacity(count);
        if let Some(token) = self.tokens.iter().find(|token| !known.insert(token.as_str())) {
            return invalid(format!("the token {token:?} has two ids"));
        }
        match &self.segmenter {
            _ if self.kinds.len() != count => invalid("not every token has a type".into()),
            Segmenter::Pieces { scores, .. } if scores.len() != count => {
                invalid("not every token has a score".into())
            }
            Segmenter::Pieces { .. } => Ok(self),
            Segmenter::BytePairs { merges, .. } => {
                let joins = |(left, right): (&str, &str)| {
                    [left, right, &[left, right].concat()].iter().all(|t| known.contains(t))
                };
                match merges.iter().find(|merge| !merge.split_once(' ').is_some_and(joins)) {
                    Some(merge) => invalid(format!("the merge {merge:?} does not join two tokens")),
                    None => Ok(self),
                }
            }
        }
    }

    /// The usual chat template.
    pub fn template(&self) -> Option<&str> {
        self.templates.iter().find(|(name, _)| name == "default").map(|(_, text)| text.as_str())
    }
}
