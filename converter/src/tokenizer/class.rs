//! The classes of transformers that build their pipeline in code, whatever the files say.

use tritpack_ternary::{Code, Result, Segmenter, Warning};

use super::UNSUPPORTED;
use crate::json::Node;

const END: &str = "<|endoftext|>";

/// A class that can be saved as `vocab.json` and `merges.txt`.
pub(super) struct ByteLevelClass {
    pub(super) name: &'static str,
    /// The name of its [`Split`](tritpack_ternary::Split).
    pub(super) split: &'static str,
    pub(super) nfc: bool,
    /// Its own start, end, unknown and padding tokens.
    pub(super) roles: [Option<&'static str>; 4],
}

pub(super) const BYTE_LEVEL: &[ByteLevelClass] = &[
    ByteLevelClass {
        name: "GPT2Tokenizer",
        split: "gpt2",
        nfc: false,
        roles: [Some(END), Some(END), Some(END), None],
    },
    ByteLevelClass {
        name: "GPTNeoXTokenizer",
        split: "gpt2",
        nfc: true,
        roles: [Some(END), Some(END), Some(END), Some("<|padding|>")],
    },
    ByteLevelClass {
        name: "Qwen2Tokenizer",
        split: "qwen2",
        nfc: true,
        roles: [None, Some(END), Some(END), Some(END)],
    },
    ByteLevelClass {
        name: "Qwen3_5Tokenizer",
        split: "qwen35",
        nfc: true,
        roles: [None, Some(END), Some(END), Some(END)],
    },
];

impl ByteLevelClass {
    /// Says so if `tokenizer.json` cuts or normalizes text otherwise than this class does.
    pub(super) fn contradiction(&self, segmenter: &Segmenter) -> Option<Warning> {
        let Segmenter::BytePairs { split, nfc, .. } = segmenter else { return None };
        // Many models that were trained with a pipeline of their own name GPT-2's class.
        let is_generic = self.name == BYTE_LEVEL[0].name;
        let message = format!(
            "`tokenizer.json` has another pre-tokenizer or normalizer than the class `{}`; \
             tritpack follows the file as transformers 4 does, and transformers 5 the class",
            self.name
        );
        let differs = split.name != self.split || *nfc != self.nfc;
        (differs && !is_generic).then(|| Warning::new(Code::SettingIgnored, message))
    }
}

/// Classes that take the files as they are. 1bitLLM's is a copy of the Llama tokenizer that runs
/// SentencePiece itself.
const PLAIN: [&str; 5] = [
    "PreTrainedTokenizer",
    "TokenizersBackend",
    "PythonBackend",
    "AutoTokenizer",
    "BitnetTokenizer",
];

/// The class that transformers loads a tokenizer with.
#[derive(Clone, Copy)]
pub(super) enum TokenizerClass {
    Llama,
    ByteLevel(&'static ByteLevelClass),
    /// The files say everything, or the class is not known.
    Plain,
}

impl TokenizerClass {
    /// Reads the class from `tokenizer_config.json`, or else from `config.json`.
    pub(super) fn read(settings: Node, config: Node, warnings: &mut Vec<Warning>) -> Result<Self> {
        let declared = settings.at("tokenizer_class").or(config.at("tokenizer_class"));
        let name = match (declared.get::<&str>()?, config.value["model_type"].as_str()) {
            // For this family, transformers passes over the class and takes the files as they are.
            (Some("LlamaTokenizer" | "LlamaTokenizerFast"), Some("mistral")) => PLAIN[0],
            (Some(name), _) => name,
            (None, Some("qwen2" | "qwen3" | "qwen3_moe")) => "Qwen2Tokenizer",
            (None, Some("qwen3_5")) => "Qwen3_5Tokenizer",
            (None, _) => PLAIN[0],
        };
        let own_code = settings.at("auto_map").at("AutoTokenizer").or(settings.at("auto_map"));
        let own_classes =
            own_code.items().filter_map(|path| path.value.as_str()?.rsplit('.').next());
        if let Some(unknown) = own_classes.chain([name]).find(|name| Self::named(name).is_none()) {
            let place = format_args!("`{}`, as the tokenizer's class", declared.file);
            warnings.extend(Warning::unknown_settings(&[unknown], place));
        }

        let class = Self::named(name).unwrap_or(Self::Plain);
        let prefix = settings.at("add_prefix_space");
        if matches!(class, Self::ByteLevel(_)) && prefix.get_or(false)? {
            return Err(prefix.unsupported(UNSUPPORTED));
        }
        Ok(class)
    }

    fn named(name: &str) -> Option<Self> {
        match name.strip_suffix("Fast").unwrap_or(name) {
            "LlamaTokenizer" => Some(Self::Llama),
            name if PLAIN.contains(&name) => Some(Self::Plain),
            name => BYTE_LEVEL.iter().find(|class| class.name == name).map(Self::ByteLevel),
        }
    }
}
