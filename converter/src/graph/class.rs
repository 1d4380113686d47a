//! The model classes that are understood. A new one with a known graph is one row.

use tritpack_ternary::{Error, Family, Result};

use crate::json::Node;

/// A class of transformers or of a repository's own code, with the defaults of its config.
pub(crate) struct Class {
    /// As in `architectures`. It is asked first, since 1bitLLM's `model_type` says `llama`.
    name: &'static str,
    model_type: &'static str,
    /// The graph for each value of `hidden_act`. The first is the default.
    pub(super) graphs: &'static [(&'static str, Family)],
    pub(super) norm_epsilon: f64,
    pub(super) rope_base: f64,
    pub(super) context: usize,
    pub(super) head_size: Option<usize>,
    pub(super) tied: bool,
    /// Whether its layers always quantize their weights as they run.
    pub(crate) has_masters: bool,
}

const LLAMA: Class = Class {
    name: "LlamaForCausalLM",
    model_type: "llama",
    graphs: &[("silu", Family::Llama)],
    norm_epsilon: 1e-6,
    rope_base: 1e4,
    context: 2048,
    head_size: None,
    tied: false,
    has_masters: false,
};

const CLASSES: &[Class] = &[
    LLAMA,
    Class { name: "LLaMAForCausalLM", ..LLAMA },
    Class { name: "MobileLLMForCausalLM", model_type: "mobilellm", ..LLAMA },
    Class {
        name: "BitNetForCausalLM",
        model_type: "bitnet",
        graphs: &[("relu2", Family::BitNetB158), ("silu", Family::BitNet)],
        norm_epsilon: 1e-5,
        rope_base: 5e5,
        ..LLAMA
    },
    // 1bitLLM's class, one capital letter away from the one above.
    Class {
        name: "BitnetForCausalLM",
        graphs: &[("silu", Family::BitNet), ("relu2", Family::BitNetB158)],
        has_masters: true,
        ..LLAMA
    },
    Class {
        name: "MiniCPMForCausalLM",
        model_type: "minicpm",
        graphs: &[("silu", Family::MiniCpm)],
        tied: true,
        ..LLAMA
    },
    Class {
        name: "Qwen3ForCausalLM",
        model_type: "qwen3",
        graphs: &[("silu", Family::Qwen3)],
        context: 32768,
        head_size: Some(128),
        ..LLAMA
    },
    Class {
        name: "Qwen3MoeForCausalLM",
        model_type: "qwen3_moe",
        graphs: &[("silu", Family::Qwen3Moe)],
        context: 32768,
        ..LLAMA
    },
];

/// Ternary models whose graphs we lack, by the start of their class and their model type.
const AUDITED_ONLY: [([&str; 2], &str); 2] = [
    (["Qwen3_5", "qwen3_5"], "Ternary Bonsai 27B's linear attention"),
    (["Maple", "maple"], "Maple's sliding attention"),
];

impl Class {
    pub(crate) fn of(config: Node) -> Result<&'static Self> {
        let (name, key): (&str, fn(&Self) -> &str) = match config.at("architectures").items().next()
        {
            Some(name) => (name.require()?, |class| class.name),
            None => (config.at("model_type").require()?, |class| class.model_type),
        };
        CLASSES.iter().find(|class| key(class) == name).ok_or_else(|| {
            let known =
                AUDITED_ONLY.iter().find(|(starts, _)| starts.iter().any(|s| name.starts_with(s)));
            let reason = known.map_or(String::new(), |(_, graph)| format!(": it needs {graph}"));
            let message = format!("the architecture `{name}` is not supported{reason}");
            Error::unsupported("unsupported_architecture", message)
        })
    }

    /// Whether a checkpoint without a head uses its embedding as one.
    pub(crate) fn ties_head(config: Node) -> Result<bool> {
        let default = Self::of(config).is_ok_and(|class| class.tied);
        Ok(config.at("tie_word_embeddings").get_or(default)?
            || config.at("share_embedding").get_or(false)?)
    }
}
