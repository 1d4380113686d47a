//! The class of every key that can bear on a GGUF's graph.
//!
//! The keys are those of llama.cpp's `llama-arch.cpp`. It reads many of them for other
//! architectures only. A file that sets one of those means a model that no engine computes.

use tritpack_ternary::classes::Class::{Harmless, Honoured, RefusedUnless};
use tritpack_ternary::classes::{KeyTable, Neutral};
use tritpack_ternary::graph_keys::KeyReader;
use tritpack_ternary::graph_keys::names::*;
use tritpack_ternary::{Code, Family, Metadata, Result, Warning};

use super::hadamard;

const UNSUPPORTED: Code = Code::UnsupportedSetting;

/// The keys that follow the architecture's name.
#[rustfmt::skip]
const GRAPH: KeyTable = KeyTable { refusal: UNSUPPORTED, rows: &[
    (Honoured, &[
        LAYERS, CONTEXT, WIDTH, HIDDEN, VOCABULARY, NONLINEARITY, NORM_EPSILON, INPUT_NORM_EPSILON,
        HEADS, KV_HEADS, KEY_SIZE, VALUE_SIZE, WINDOW, WINDOW_PATTERN,
        ROPE_WIDTH, ROPE_BASE, ROPE_SCALING, ROPE_FACTOR, OLD_ROPE_FACTOR, ROPE_MAGNITUDE,
        YARN_MAGNITUDE, ORIGINAL_CONTEXT,
    ]),
    (Harmless("engines only print it"), &["rope.scaling.finetuned", "vocab_size_unpadded"]),
    (Harmless("these graphs have RMS norms alone"), &["attention.layer_norm_epsilon"]),
    (Harmless("it shapes an embedding of the text, not the logits"), &[
        "pooling_type", "classifier.",
    ]),
    (RefusedUnless(Neutral::On), &[
        "attention.causal", "expert_weights_norm", "rope.scaling.yarn_truncate",
    ]),
    (RefusedUnless(Neutral::Number(1.0)), &[
        "embedding_scale", "residual_scale", "logit_scale",
        "attention.output_scale", "attention.value_scale", "num_loops",
        "expert_weights_scale", "expert_group_count", "expert_group_used_count",
        "moe_every_n_layers", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_ext_factor",
        // One stands for a softmax.
        "expert_gating_func",
    ]),
    (RefusedUnless(Neutral::Number(32.0)), &["rope.scaling.yarn_beta_fast"]),
    (RefusedUnless(Neutral::Text("reference")), &["tensor_data_layout"]),
    (RefusedUnless(Neutral::Off), &[
        "expert_count", "expert_used_count", "expert_feed_forward_length",
        "expert_shared_count", "expert_shared_feed_forward_length", "leading_dense_block_count",
        "interleave_moe_layer_step", DRAFT_LAYERS, "use_parallel_residual", "swin_norm",
        "attn_logit_softcapping", "router_logit_softcapping", "final_logit_softcapping",
        "final_logit_sigmoid_capping", "swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp",
        "full_attention_interval", "attention.recurrent_layers", "attention.scale",
        "attention.max_alibi_bias", "attention.clamp_kqv", "attention.qk_clip",
        "attention.temperature_scale", "attention.rope_pattern", "attention.shared_kv_layers",
        "attention.q_lora_rank", "attention.kv_lora_rank", "attention.key_length_swa",
        "attention.value_length_swa", "rope.dimension_count_swa", "rope.freq_base_swa",
        "rope.dimension_sections", "rope.scaling.alpha", "rope.scaling.yarn_log_multiplier",
        "ssm.", "loop.", "adapters.", "hyper_connection.", "attention.indexer.",
    ]),
]};

/// All other keys, by their whole name.
#[rustfmt::skip]
const OTHERS: KeyTable = KeyTable { refusal: UNSUPPORTED, rows: &[
    (Honoured, &[ARCHITECTURE, "split.", "bitcos.", "tritpack.", "tokenizer."]),
    (Honoured, &hadamard::KEYS),
    (Harmless("it describes the file and its origin"), &["general.", "quantize.", "training."]),
    (RefusedUnless(Neutral::Off), &[hadamard::PREFIX, "adapter."]),
]};

/// Refuses the keys that are not supported, and reports those that are not known. The keys of the
/// file's architecture start with `prefix`.
pub(super) fn review(
    metadata: &Metadata,
    prefix: &str,
    family: &Family,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let keys = KeyReader::new(metadata, prefix);
    for key in GRAPH.unknown_keys(&keys, |key| family.own.gguf_keys.contains(&key))? {
        let key = keys.full(key);
        let message = format!("tritpack does not know the key `{key:.100}` of the file's graph");
        warnings.push(Warning::unless_ignored(key, message));
    }
    OTHERS.review_all_but(KeyReader::new(metadata, ""), |key| key.starts_with(prefix), warnings)
}
