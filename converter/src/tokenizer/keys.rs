//! The class of each key in the tokenizer's JSON files, after the sources of transformers and of
//! the `tokenizers` library.

use serde_json::{Map, Value};
use tritpack_ternary::{Result, Warning};

use super::UNSUPPORTED;
use crate::json::Node;
use tritpack_ternary::classes::Class::{self, Harmless, Honoured, RefusedUnless};
use tritpack_ternary::classes::{KeyTable, Neutral};

const fn table(rows: &'static [(Class, &'static [&'static str])]) -> KeyTable {
    KeyTable { refusal: UNSUPPORTED, rows }
}

/// `tokenizer.json`.
pub(super) const PIPELINE: KeyTable = table(&[
    (Honoured, &["added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor"]),
    (Honoured, &["decoder"]),
    (Harmless("the format has had one version"), &["version"]),
    (Harmless("transformers sets these anew for each call"), &["truncation", "padding"]),
]);

/// Its `model`.
pub(super) const MODEL: KeyTable = table(&[
    (Honoured, &["type", "vocab", "merges", "ignore_merges", "byte_fallback"]),
    (Honoured, &["unk_token", "fuse_unk"]),
    (Harmless("it is noise for training, and a warning says that it is left out"), &["dropout"]),
    (RefusedUnless(Neutral::Off), &["continuing_subword_prefix", "end_of_word_suffix"]),
]);

/// An added token, in any file.
pub(super) const ADDED_TOKEN: KeyTable = table(&[
    (Honoured, &["id", "content", "special", "lstrip", "rstrip", "normalized"]),
    (Harmless("it names the Python class"), &["__type"]),
    (RefusedUnless(Neutral::Off), &["single_word"]),
]);

/// The table for a stage of `tokenizer.json` that has this `type`, if such a stage is read.
pub(super) fn stage(kind: &str) -> Option<KeyTable> {
    const OFFSETS: Class = Harmless("it changes the offsets of tokens, not their ids");
    Some(table(match kind {
        "Sequence" => {
            &[(Honoured, &["type", "normalizers", "pretokenizers", "processors", "decoders"])]
        }
        "NFC" | "ByteFallback" | "Fuse" => &[(Honoured, &["type"])],
        "Prepend" => &[(Honoured, &["type", "prepend"])],
        "Replace" => &[(Honoured, &["type", "pattern", "content"])],
        "Split" => &[(Honoured, &["type", "pattern", "behavior", "invert"])],
        "Punctuation" => &[(Honoured, &["type", "behavior"])],
        "Digits" => &[(Honoured, &["type", "individual_digits"])],
        "ByteLevel" => {
            &[(Honoured, &["type", "add_prefix_space", "use_regex"]), (OFFSETS, &["trim_offsets"])]
        }
        "Metaspace" => &[
            (Honoured, &["type", "replacement", "prepend_scheme", "add_prefix_space", "split"]),
            (Harmless("it repeats `replacement`"), &["str_rep"]),
        ],
        "TemplateProcessing" => &[
            (Honoured, &["type", "single", "special_tokens"]),
            (Harmless("a prompt is one text"), &["pair"]),
        ],
        "Strip" => &[
            (Honoured, &["type"]),
            (
                Harmless("it trims a whole text, and what is generated continues one"),
                &["content", "start", "stop"],
            ),
        ],
        _ => return None,
    }))
}

const SPECIAL_TOKENS: (Class, &[&str]) =
    (Honoured, &["additional_special_tokens", "extra_special_tokens"]);

/// `special_tokens_map.json`.
pub(super) const ROLES: KeyTable = table(&[SPECIAL_TOKENS]);

/// `tokenizer_config.json`.
pub(super) const SETTINGS: KeyTable = table(&[
    SPECIAL_TOKENS,
    (Honoured, &["model_specific_special_tokens", "added_tokens_decoder", "chat_template"]),
    (Honoured, &["add_bos_token", "add_eos_token", "add_prefix_space", "legacy"]),
    (Honoured, &["tokenizer_class", "auto_map", "sp_model_kwargs", "fix_mistral_regex"]),
    (
        Harmless("it shapes batches, and tritpack neither pads nor truncates"),
        &[
            "model_max_length",
            "max_len",
            "max_length",
            "stride",
            "padding",
            "padding_side",
            "pad_to_multiple_of",
            "pad_token_type_id",
            "truncation",
            "truncation_side",
            "truncation_strategy",
            "model_input_names",
            "return_token_type_ids",
            "trim_offsets",
        ],
    ),
    (
        Harmless("it tidies or parses decoded text, and changes no id"),
        &[
            "clean_up_tokenization_spaces",
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
            "spaces_between_special_tokens",
            "errors",
            "response_schema",
            "response_template",
            "tool_parser_type",
        ],
    ),
    (
        Harmless("it records how the tokenizer was loaded"),
        &[
            "backend",
            "is_local",
            "local_files_only",
            "name_or_path",
            "_name_or_path",
            "_commit_hash",
            "_from_auto",
            "files_loaded",
            "from_slow",
            "use_fast",
            "trust_remote_code",
            "verbose",
            "processor_class",
            "special_tokens_map_file",
            "tokenizer_file",
            "vocab_file",
            "merges_file",
        ],
    ),
    (Harmless("it repeats the number of tokens"), &["vocab_size"]),
    (Harmless("it served a built-in template that is gone"), &["use_default_system_prompt"]),
    (Harmless("only `sanitize_control_tokens` reads it"), &["chat_control_tokens"]),
    (Harmless("it repeats the pre-tokenizer, and no loader reads it"), &["pretokenize_regex"]),
    (RefusedUnless(Neutral::Off), &["split_special_tokens", "sanitize_control_tokens"]),
    // Each of these puts another tokenizer or template in place of the files'. The last is mlx-lm's.
    (
        RefusedUnless(Neutral::Off),
        &["fast_tokenizer_files", "init_inputs", "gguf_file", "chat_template_type"],
    ),
]);

/// `sp_model_kwargs`, all of which change how SentencePiece encodes.
pub(super) const SENTENCEPIECE_OPTIONS: KeyTable = table(&[]);

/// `chat_template.json`.
pub(super) const TEMPLATE_FILE: KeyTable = table(&[(Honoured, &["chat_template"])]);

/// Settings of `generation_config.json` that forbid or force tokens. GGUF cannot hold them.
pub(super) const TOKEN_RULES: &[&str] = &[
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_decoder_ids",
    "forced_eos_token_id",
    "sequence_bias",
    "suppress_tokens",
    "token_healing",
];

/// `generation_config.json`.
pub(super) const GENERATION: KeyTable = table(&[
    (Honoured, &["eos_token_id"]),
    (Honoured, &["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]),
    (Harmless("a warning names each string that is no stop token"), &["stop_strings"]),
    (Harmless("it steers the sampler, and a warning says that it is left out"), TOKEN_RULES),
    (
        Harmless("it fills an empty prompt or a batch, and the tokenizer names its own"),
        &["bos_token_id", "pad_token_id", "decoder_start_token_id"],
    ),
    (
        Harmless("it is a default for the sampler, which whoever runs the model sets"),
        &[
            "do_sample",
            "top_h",
            "typical_p",
            "epsilon_cutoff",
            "eta_cutoff",
            "presence_penalty",
            "frequency_penalty",
            "encoder_repetition_penalty",
            "no_repeat_ngram_size",
            "encoder_no_repeat_ngram_size",
            "renormalize_logits",
            "remove_invalid_values",
            "guidance_scale",
            "watermarking_config",
            "penalty_alpha",
            "dola_layers",
            "num_beams",
            "num_beam_groups",
            "diversity_penalty",
            "early_stopping",
            "length_penalty",
            "exponential_decay_length_penalty",
            "num_return_sequences",
            "max_length",
            "max_new_tokens",
            "min_length",
            "min_new_tokens",
            "max_time",
        ],
    ),
    (
        Harmless("it sets how transformers computes, or what it returns"),
        &[
            "use_cache",
            "cache_implementation",
            "cache_config",
            "max_cache_len",
            "return_legacy_cache",
            "compile_config",
            "disable_compile",
            "continuous_batching_config",
            "prefill_chunk_size",
            "low_memory",
            "output_attentions",
            "output_hidden_states",
            "output_scores",
            "output_logits",
            "return_dict_in_generate",
        ],
    ),
    (
        Harmless("it tunes speculative decoding"),
        &[
            "use_mtp",
            "speculation_type",
            "is_assistant",
            "num_assistant_tokens",
            "num_assistant_tokens_schedule",
            "assistant_confidence_threshold",
            "assistant_early_exit",
            "assistant_ensemble_weight",
            "assistant_lookbehind",
            "target_lookbehind",
            "prompt_lookup_num_tokens",
            "max_matching_ngram_size",
        ],
    ),
    (
        Harmless("it records how the file was made"),
        &["transformers_version", "_from_model_config", "_commit_hash"],
    ),
]);

/// Whether `setting` gives a token a role. transformers takes any `*_token` with a text for one.
pub(super) fn is_role(setting: &Node) -> bool {
    setting.key.ends_with("_token") && (setting.value.is_string() || setting.value.is_object())
}

/// Reviews a file that may also name roles, of which there is no fixed list.
pub(super) fn review_beside_roles(
    table: &KeyTable,
    file: Node,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let others = file.members().filter(|setting| !is_role(setting));
    let others: Map<String, Value> =
        others.map(|setting| (setting.key.to_owned(), setting.value.clone())).collect();
    table.review(Node { value: &Value::Object(others), ..file }, warnings)
}

/// `node`, if it is an object or missing. Any other value would read as an empty object.
pub(super) fn object(node: Node) -> Result<Node> {
    if node.is_set() && !node.value.is_object() { Err(node.invalid("an object")) } else { Ok(node) }
}

/// `node`, if it is a list or missing.
pub(super) fn list(node: Node) -> Result<Node> {
    if node.is_set() && !node.value.is_array() { Err(node.invalid("a list")) } else { Ok(node) }
}
