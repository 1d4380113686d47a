//! The class of each `tokenizer.*` key, after llama.cpp's `llama-vocab.cpp`.

use tritpack_ternary::{Code, Metadata, Value, Warning, text};

/// What becomes of a key.
#[derive(Clone, Copy)]
enum Class {
    /// It is read.
    Honoured,
    /// It changes no id and no stop, for the reason given.
    Harmless(#[expect(dead_code, reason = "the reason is for the table's reader")] &'static str),
    /// It asks for something that is not done, unless it is off or empty.
    Ignored,
}

/// Keys under `tokenizer.`, with their class.
const KEYS: &[(Class, &[&str])] = &[
    (
        Class::Honoured,
        &[
            "chat_template",
            "ggml.model",
            "ggml.pre",
            "ggml.tokens",
            "ggml.token_type",
            "ggml.scores",
            "ggml.merges",
            "ggml.bos_token_id",
            "ggml.eos_token_id",
            "ggml.eot_token_id",
            "ggml.eom_token_id",
            "ggml.unknown_token_id",
            "ggml.padding_token_id",
            "ggml.add_bos_token",
            "ggml.add_eos_token",
            "ggml.add_space_prefix",
            "ggml.normalizer.nfc",
        ],
    ),
    (Class::Harmless("it lists the templates, which have keys of their own"), &["chat_templates"]),
    (Class::Harmless("no engine reads it"), &["huggingface.json", "rwkv.world"]),
    (Class::Harmless("it tidies decoded text"), &["ggml.clean_spaces"]),
    (
        Class::Harmless("it serves encoders and rerankers"),
        &[
            "ggml.token_type_count",
            "ggml.seperator_token_id",
            "ggml.cls_token_id",
            "ggml.mask_token_id",
            "ggml.add_sep_token",
        ],
    ),
    (
        Class::Harmless("it serves prompts that fill in the middle of a text"),
        &[
            "ggml.fim_pre_token_id",
            "ggml.fim_suf_token_id",
            "ggml.fim_mid_token_id",
            "ggml.fim_pad_token_id",
            "ggml.fim_rep_token_id",
            "ggml.fim_sep_token_id",
            "ggml.prefix_token_id",
            "ggml.suffix_token_id",
            "ggml.middle_token_id",
        ],
    ),
    (
        Class::Ignored,
        &[
            "ggml.suppress_tokens",
            "ggml.remove_extra_whitespaces",
            "ggml.precompiled_charsmap",
            "ggml.normalizer.lowercase",
            "ggml.normalizer.strip_accents",
            "ggml.metaspace.prepend_scheme",
            "ggml.dna_auto_tags",
        ],
    ),
];

/// Keys under `tritpack.tokenizer.`. Any other is a later release's.
const OWN_KEYS: [&str; 9] = [
    "split",
    "nfc",
    "ignore_merges",
    "prefix_after_added",
    "prefix_before_space",
    "strip_left",
    "strip_right",
    "more_stop_ids",
    "hide_bos_from_templates",
];

/// Names the tokenizer's keys that are not applied, and those that were never seen.
pub(super) fn review(metadata: &Metadata, warnings: &mut Vec<Warning>) {
    let mut ignored = Vec::new();
    let mut unknown = Vec::new();
    for (key, value) in metadata.iter() {
        if key.strip_prefix("tritpack.tokenizer.").is_some_and(|own| !OWN_KEYS.contains(&own)) {
            unknown.push(key);
        }
        let Some(name) = key.strip_prefix("tokenizer.") else { continue };
        let name = if name.starts_with("chat_template.") { "chat_template" } else { name };
        match KEYS.iter().find(|(_, names)| names.contains(&name)) {
            Some((Class::Ignored, _)) if !is_off(value) => ignored.push(format!("`{key}`")),
            Some(_) => {}
            None => unknown.push(key),
        }
    }
    if !ignored.is_empty() {
        let message = format!("tritpack does not apply {}", text::list(ignored, "or"));
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    warnings.extend(Warning::unknown_settings(&unknown, "the GGUF's metadata"));
}

fn is_off(value: &Value) -> bool {
    value.array_length() == Some(0) || *value == Value::Bool(false)
}
