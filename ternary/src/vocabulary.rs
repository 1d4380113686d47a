//! A tokenizer as GGUF describes one.

use crate::{Code, Error, Original, Result, TextIndex, Texts, Warning};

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

    /// Whether such a token is found in the text before the text is cut into words.
    pub fn is_added(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }

    /// Whether SentencePiece's merges can yield such a token, so that its score matters.
    pub fn is_merged(self) -> bool {
        matches!(self, Self::Normal | Self::UserDefined)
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
    /// The values of `tokenizer.ggml.pre` that mean it. The first, which is written, is only the
    /// nearest if an earlier split has it too.
    pub engine_names: &'static [&'static str],
    /// The steps, as `tokenizer.json` lists them.
    pub steps: &'static [Step<'static>],
}

impl Split {
    /// The split that engines run for this value of `tokenizer.ggml.pre`.
    pub fn meant_by(engine_name: &str) -> Option<&'static Self> {
        SPLITS.iter().find(|split| split.engine_names.contains(&engine_name))
    }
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
/// The pattern of Mistral's Tekken, which also cuts where a word's case changes.
const CASED_WORDS: Step = Step::Pattern(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));

/// The splits that engines have a name for. Where two share one, the first is what it means.
pub const SPLITS: &[Split] = &[
    Split {
        name: "llama3",
        engine_names: &["llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe", "falcon3"],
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
    // Only bitnet.cpp knows `falcon_e`. With a vocabulary trained under this split, `falcon` gave
    // the same ids for 294 of 300 passages of code, and `tekken` and `falcon3` for one.
    Split {
        name: "falcon-e",
        engine_names: &["falcon", "falcon_e"],
        steps: &[Step::Punctuation, CASED_WORDS, BYTES, Step::Pattern("[0-9]")],
    },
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
        merges: Texts,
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
        /// Whether it also happens where the text has a space already, as in SentencePiece.
        prefix_before_space: bool,
    },
}

/// Tokens, and everything else that turning text into them takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    /// By id.
    pub tokens: Texts,
    /// By id.
    pub kinds: Vec<TokenKind>,
    /// The algorithm.
    pub segmenter: Segmenter,
    /// The token that begins a text.
    pub bos: Option<u32>,
    /// Whether templates are kept from that token, because the tokenizer itself has none.
    pub hides_bos_from_templates: bool,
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
    /// The tokenizer that all this was derived from, if the source is a checkpoint.
    pub original: Option<Original>,
}

/// The tokens that end a turn in the common chat formats.
const TURN_ENDS: [&str; 7] = [
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<|end_of_turn|>",
    "<end_of_turn>",
    "<|END_OF_TURN_TOKEN|>",
];

/// The first of `merges` that does not make one `known` token of two.
fn first_stray_merge<'a>(merges: &'a Texts, known: &TextIndex) -> Option<&'a str> {
    let mut joined = String::new();
    let mut joins = |(left, right): (&str, &str)| {
        joined.clear();
        joined.extend([left, right]);
        [left, right, &joined].into_iter().all(|token| known.find(token).is_some())
    };
    merges.iter().find(|merge| !merge.split_once(' ').is_some_and(&mut joins))
}

impl Vocabulary {
    /// Refuses a vocabulary that an engine would crash on.
    pub fn validate(self) -> Result<Self> {
        let invalid = |message: String| Err(Error::damaged(Code::InvalidTokenizer, message));
        let count = self.tokens.len();
        let special = [self.bos, self.unknown, self.padding].into_iter().flatten();
        let mut ids = special.chain(self.stops.iter().chain(self.strips.iter().flatten()).copied());
        if let Some(id) = ids.find(|&id| id as usize >= count) {
            return invalid(format!("special token {id} is not among the {count} tokens"));
        }
        if (self.add_bos && self.bos.is_none()) || (self.add_eos && self.stops.is_empty()) {
            return invalid("the tokenizer adds a start or end token that it does not name".into());
        }
        let known = TextIndex::new(&self.tokens);
        if let Some(&id) = known.repeated().first() {
            return invalid(format!("the token {:?} has two ids", &self.tokens[id]));
        }
        match &self.segmenter {
            _ if self.kinds.len() != count => invalid("not every token has a type".into()),
            Segmenter::Pieces { scores, .. } if scores.len() != count => {
                invalid("not every token has a score".into())
            }
            Segmenter::Pieces { .. } => Ok(self),
            Segmenter::BytePairs { merges, .. } => match first_stray_merge(merges, &known) {
                Some(merge) => invalid(format!("the merge {merge:?} does not join two tokens")),
                None => Ok(self),
            },
        }
    }

    /// The id of the token with this text. It searches them all.
    pub fn id_of(&self, text: &str) -> Option<u32> {
        self.tokens.position(text).map(|id| id as u32)
    }

    /// Says so if the chat template and the vocabulary disagree on how a turn ends.
    pub fn turn_warning(&self) -> Option<Warning> {
        let template = self.template()?;
        let (written, unwritten): (Vec<&str>, Vec<&str>) =
            TURN_ENDS.into_iter().partition(|mark| template.contains(mark));
        let cause = if written.is_empty() {
            self.unused_turn_end(template, &unwritten)?
        } else {
            // Templates also mention marks that they only look for, so one that is a token will do.
            if written.iter().any(|mark| self.id_of(mark).is_some()) {
                return None;
            }
            format!("ends turns with `{}`, which is no token of the vocabulary", written[0])
        };
        let message = format!("the chat template {cause}, so answers may never end");
        Some(Warning::new(Code::TurnEndMissing, message))
    }

    /// What is wrong with a template that writes none of the usual `marks`.
    fn unused_turn_end(&self, template: &str, marks: &[&str]) -> Option<String> {
        let other_marks = ["<|endoftext|>", "<|end_of_text|>", "</s>"];
        let lacking = |mark: &&str| template.contains(mark) && self.id_of(mark).is_none();
        if !template.contains("eos_token") {
            let mark = other_marks.into_iter().find(lacking)?;
            return Some(format!("ends turns with `{mark}`, which is no token of the vocabulary"));
        }
        let Some(&eos) = self.stops.first() else {
            return Some("ends turns with `eos_token`, which the vocabulary does not name".into());
        };
        let ids: Vec<u32> = marks.iter().filter_map(|mark| self.id_of(mark)).collect();
        let unused = ids.first().filter(|_| !ids.iter().any(|id| self.stops.contains(id)))?;
        Some(format!(
            "ends turns with `{:.100}`, and the stop tokens lack `{}`, the vocabulary's own end of \
             a turn",
            &self.tokens[eos as usize], &self.tokens[*unused as usize]
        ))
    }

    /// The usual chat template.
    pub fn template(&self) -> Option<&str> {
        self.templates.iter().find(|(name, _)| name == "default").map(|(_, text)| text.as_str())
    }
}
