//! The class that transformers' `AutoTokenizer` loads a checkpoint's tokenizer with.
//!
//! Most classes take only the tokens and merges from `tokenizer.json`, and build the other stages
//! in code. So the class decides how text is cut, and `model_type` may decide the class.

use std::path::Path;

use serde_json::{Value, json};
use tritpack_ternary::{Code, Error, Result, SPLITS, Step, Warning};

use super::UNSUPPORTED;
use crate::json::{Node, is_present};

const END: &str = "<|endoftext|>";

/// A class that can be saved as `vocab.json` and `merges.txt`.
pub(super) struct ByteLevelClass {
    pub(super) name: &'static str,
    /// The name of its [`Split`](tritpack_ternary::Split).
    split: &'static str,
    nfc: bool,
    /// Its own start, end, unknown and padding tokens.
    pub(super) roles: [Option<&'static str>; 4],
}

pub(super) const GPT2: &str = "GPT2Tokenizer";
pub(super) const GPT_NEOX: &str = "GPTNeoXTokenizer";
const QWEN2: &str = "Qwen2Tokenizer";
const QWEN3_5: &str = "Qwen3_5Tokenizer";
const LLAMA: &str = "LlamaTokenizer";
const GENERIC: &str = "TokenizersBackend";

pub(super) const BYTE_LEVEL: &[ByteLevelClass] = &[
    ByteLevelClass {
        name: GPT2,
        split: "gpt2",
        nfc: false,
        roles: [Some(END), Some(END), Some(END), None],
    },
    ByteLevelClass {
        name: GPT_NEOX,
        split: "gpt2",
        nfc: true,
        roles: [Some(END), Some(END), Some(END), Some("<|padding|>")],
    },
    ByteLevelClass {
        name: QWEN2,
        split: "qwen2",
        nfc: true,
        roles: [None, Some(END), Some(END), Some(END)],
    },
    ByteLevelClass {
        name: QWEN3_5,
        split: "qwen35",
        nfc: true,
        roles: [None, Some(END), Some(END), Some(END)],
    },
];

/// Classes that take the files as they are. 1bitLLM's is a copy of the Llama tokenizer that runs
/// SentencePiece itself.
const PLAIN: [&str; 6] = [
    GENERIC,
    "PreTrainedTokenizer",
    "PythonBackend",
    "AutoTokenizer",
    "BloomTokenizer",
    "BitnetTokenizer",
];

/// The other classes of transformers 5.27, without the ending `Tokenizer`. Each has rules of its
/// own. For a name that it does not have, transformers takes the files as they are.
const OTHERS: &str = "Albert Barthez Bartpho Bert BertGeneration BertJapanese Bertweet BigBird \
    BioGpt Blenderbot BlenderbotSmall ByT5 CLIP CTRL Camembert Canine Clvp CodeGen CodeLlama Cohere \
    ConvBert Cpm CpmAnt DPRContextEncoder DPRQuestionEncoder DPRReader Deberta DebertaV2 Dia \
    DistilBert Ergo Esm Esmc FNet FSMT FastSpeech2Conformer Flaubert Funnel GPTNeoXJapanese GPTSw3 \
    Gemma Herbert Lasr LayoutLMv2 LayoutLMv3 LayoutXLM Luke M2M100 MBart MBart50 MLuke MPNet Marian \
    MarkupLM Mgpstr MistralCommonBackend MyT5 Nllb Nougat OpenAIGPT PLBart Parakeet Pegasus \
    Perceiver Phobert Pop2Piano ProphetNet Rag Reformer RemBert RoCBert RoFormer Roberta \
    SeamlessM4T SentencePieceBackend Siglip Siglip2 Speech2Text SpeechT5 Splinter T5 Tapas Tipsv2 \
    Udop VideoPrism Vits Wav2Vec2CTC Wav2Vec2PhonemeCTC Whisper XGLM XLM XLMRoberta XLNet";

impl ByteLevelClass {
    /// Its normalizer and its pre-tokenizer, as `tokenizer.json` spells them.
    pub(super) fn stages(&self) -> Value {
        let splits = SPLITS.iter().filter(|split| split.name == self.split);
        let stages: Vec<Value> = splits.flat_map(|split| split.steps).map(stage).collect();
        json!({
            "normalizer": self.nfc.then(|| json!({ "type": "NFC" })),
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": stages },
        })
    }
}

/// `step` as `tokenizer.json` spells it.
fn stage(step: &Step) -> Value {
    match *step {
        Step::Pattern(pattern) => json!({
            "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false,
        }),
        Step::Digits { individual } => json!({ "type": "Digits", "individual_digits": individual }),
        Step::Punctuation => json!({ "type": "Punctuation", "behavior": "Contiguous" }),
        Step::ByteLevel { pattern } => json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": pattern,
        }),
    }
}

/// The class that transformers loads a tokenizer with.
#[derive(Clone, Copy)]
pub(super) enum TokenizerClass {
    Llama,
    ByteLevel(&'static ByteLevelClass),
    /// The files say everything.
    Plain,
}

impl TokenizerClass {
    /// Chooses the class as `AutoTokenizer.from_pretrained` does.
    pub(super) fn read(
        folder: &Path,
        settings: Node,
        config: Node,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let own_code = settings.at("auto_map").at("AutoTokenizer").or(settings.at("auto_map"));
        review_own_code(folder, own_code, warnings)?;
        let declared = settings.at("tokenizer_class").or(config.at("tokenizer_class"));
        let model_type = config.value["model_type"].as_str().unwrap_or_default();
        let may_override = !own_code.value.is_array();
        let name = match (model_type, declared.get::<&str>()?) {
            (_, Some(name)) if !may_override => name,
            ("qwen2", _) | ("qwen3" | "qwen3_moe", None) => QWEN2,
            // Prism's type is Qwen3.5 with a rotation, and has that model's tokenizer files.
            ("qwen3_5" | "qwen3_5_moe" | "prism_hadamard_qwen35", _) => QWEN3_5,
            ("qwen3_5_text", None) => QWEN3_5,
            ("mistral" | "granite", _) | (_, None) => GENERIC,
            (_, Some(name)) => name,
        };
        let Some(class) = Self::named(name) else {
            let stem = name.trim_end_matches("Fast").trim_end_matches("Tokenizer");
            if OTHERS.split(' ').any(|other| other == stem) {
                let hint = "if the tokenizer's files say all that this class does, set \
                            `tokenizer_class` to `TokenizersBackend`";
                return Err(declared.unsupported(UNSUPPORTED).with_hint(hint));
            }
            let place = format_args!("`{}`, as the tokenizer's class", declared.file);
            warnings.extend(Warning::unknown_settings(&[name], place));
            return Ok(Self::Plain);
        };
        let prefix = settings.at("add_prefix_space");
        if matches!(class, Self::ByteLevel(_)) && prefix.get_or(false)? {
            return Err(prefix.unsupported(UNSUPPORTED));
        }
        let tekken_pattern = settings.at("fix_mistral_regex");
        if model_type == "mistral" && tekken_pattern.get_or(false)? {
            return Err(tekken_pattern.unsupported(UNSUPPORTED));
        }
        Ok(class)
    }

    fn named(name: &str) -> Option<Self> {
        match name.strip_suffix("Fast").unwrap_or(name) {
            LLAMA => Some(Self::Llama),
            name if PLAIN.contains(&name) => Some(Self::Plain),
            name => BYTE_LEVEL.iter().find(|class| class.name == name).map(Self::ByteLevel),
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Llama => LLAMA,
            Self::ByteLevel(class) => class.name,
            Self::Plain => GENERIC,
        }
    }

    /// Says that the files decide where transformers would let this class decide.
    pub(super) fn passed_over(self) -> Warning {
        let message = format!(
            "tritpack cuts text as the tokenizer's files say, and as transformers 4 does; version \
             5 uses the rules of `{}` instead, which this vocabulary was not made for",
            self.name()
        );
        Warning::new(Code::SettingIgnored, message)
    }

    /// Its own start, end, unknown and padding tokens.
    pub(super) fn roles(self) -> [Option<&'static str>; 4] {
        match self {
            Self::Llama => [Some("<s>"), Some("</s>"), Some("<unk>"), None],
            Self::ByteLevel(class) => class.roles,
            Self::Plain => [None; 4],
        }
    }
}

/// Refuses a tokenizer that is the checkpoint's own code. `classes` are written `module.Class`, or
/// `repository--module.Class`. If the module is gone, no loader can run it.
fn review_own_code(folder: &Path, classes: Node, warnings: &mut Vec<Warning>) -> Result<()> {
    let paths = classes.items().filter_map(|path| path.value.as_str()?.rsplit_once('.'));
    for (module, class) in paths.filter(|(_, class)| TokenizerClass::named(class).is_none()) {
        if module.contains("--") || is_present(&folder.join(format!("{module}.py"))) {
            let message = format!(
                "`auto_map` in `{}` makes the tokenizer `{class:.100}` of `{module:.100}.py`, \
                 which is code that tritpack does not run",
                classes.file
            );
            let hint = "if the tokenizer's files say all that this code does, remove `auto_map` \
                        there; or name another tokenizer with --tokenizer";
            return Err(Error::refused(UNSUPPORTED, message, hint));
        }
        let place = format_args!("`{}`, as the tokenizer's class", classes.file);
        warnings.extend(Warning::unknown_settings(&[class], place));
    }
    Ok(())
}
