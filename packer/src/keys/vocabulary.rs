//! A tokenizer under llama.cpp's keys, with `tritpack.tokenizer.*` for what those cannot say.
//!
//! Our keys only ever refine the engines'. Where an edit has made the two disagree, the engines'
//! win, so that we see the tokenizer that they will use.

use tritpack_ternary::{
    Code, Error, Metadata, Result, SPLITS, Segmenter, Split, Texts, TokenKind, Value, ValueType,
    Vocabulary, Warning, limits,
};

use super::tokenizer_classes;

const MODEL: &str = "tokenizer.ggml.model";
pub(super) const PRE: &str = "tokenizer.ggml.pre";
pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub(super) const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub(super) const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
const ENGINES_NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub(super) const TEMPLATE: &str = "tokenizer.chat_template";
pub(super) const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";
const SPLIT: &str = "tritpack.tokenizer.split";
const NFC: &str = "tritpack.tokenizer.nfc";
const IGNORE_MERGES: &str = "tritpack.tokenizer.ignore_merges";
const PREFIX_AFTER_ADDED: &str = "tritpack.tokenizer.prefix_after_added";
const PREFIX_BEFORE_SPACE: &str = "tritpack.tokenizer.prefix_before_space";
const HIDES_BOS: &str = "tritpack.tokenizer.hide_bos_from_templates";
const STRIPS: [&str; 2] = ["tritpack.tokenizer.strip_left", "tritpack.tokenizer.strip_right"];
const MORE_STOPS: &str = "tritpack.tokenizer.more_stop_ids";
/// The stop tokens that engines have a key for.
const STOPS: [&str; 3] = ["eos", "eot", "eom"];
/// Tokens at which llama.cpp stops whatever the keys say, in build 9222 and since.
const KNOWN_STOPS: [&str; 8] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<EOT>",
];
/// Vocabularies whose pre-tokenizer goes without saying: a token that marks each, its id if other
/// vocabularies have that token too, and the value of `pre`.
const KNOWN_VOCABULARIES: [(&str, Option<usize>, &str); 4] = [
    ("<|begin_of_text|>", None, "llama-bpe"),
    ("<|endoftext|>", Some(151_643), "qwen2"),
    ("<|endoftext|>", Some(50_256), "gpt-2"),
    ("<|padding|>", Some(1), "gpt-2"),
];
/// The one value of `pre` that is read, and for which llama.cpp refuses a file.
const FORK_NAME: &str = "falcon_e";

fn id_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// The value of `pre` under which engines come nearest to these settings.
pub(crate) fn engine_name(split: &Split, ignore_merges: bool, nfc: bool) -> &'static str {
    match split.engine_names[0] {
        "llama-bpe" if !ignore_merges => "dbrx",
        "gpt-2" if nfc => "olmo",
        name => name,
    }
}

/// Whether engines take a word that is a token whole under this value of `pre`.
pub(crate) fn implies_ignore_merges(pre: &str) -> bool {
    matches!(pre, "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "minicpm5")
}

fn is_known_stop(vocabulary: &Vocabulary, id: u32) -> bool {
    KNOWN_STOPS.contains(&&vocabulary.tokens[id as usize])
}

/// The stop tokens in the order of their keys. If the keys are too few, those after the first go
/// to the tokens that engines do not know by their text.
fn stops_by_need(vocabulary: &Vocabulary) -> Vec<u32> {
    let mut stops = vocabulary.stops.clone();
    if stops.len() > STOPS.len() {
        stops[1..].sort_by_key(|&id| is_known_stop(vocabulary, id));
    }
    stops
}

/// The stop tokens that engines will find neither under a key nor by their text. `carried` is the
/// metadata that the file takes over from a GGUF source.
pub(crate) fn stops_that_engines_miss(
    vocabulary: &Vocabulary,
    carried: Option<&Metadata>,
) -> Vec<u32> {
    let mut missed = match carried {
        Some(metadata) => metadata.get(MORE_STOPS).ok().flatten().unwrap_or_default(),
        None => stops_by_need(vocabulary).get(STOPS.len()..).unwrap_or_default().to_vec(),
    };
    missed.retain(|&id| !is_known_stop(vocabulary, id));
    missed
}

/// Puts the pre-tokenizer that was assumed or translated on reading `metadata` into it, so that
/// engines neither fall back on their default split nor refuse the file.
pub(crate) fn name_pre_tokenizer(vocabulary: &Vocabulary, metadata: &mut Metadata) {
    let Segmenter::BytePairs { split, ignore_merges, nfc, .. } = vocabulary.segmenter else {
        return;
    };
    if !matches!(metadata.value(PRE).and_then(Value::as_str), None | Some("default" | FORK_NAME)) {
        return;
    }
    let name = engine_name(split, ignore_merges, nfc);
    metadata.set_text(PRE, name);
    if Split::meant_by(name) == Some(split) {
        return;
    }
    metadata.set_text(SPLIT, split.name);
    metadata.set(IGNORE_MERGES, Value::Bool(ignore_merges));
    metadata.set(NFC, Value::Bool(nfc));
    // With these keys the file counts as ours, in which no stop token is inferred.
    let keyed = STOPS.map(|role| metadata.get::<u32>(&id_key(role)).ok().flatten());
    let mut inferred = vocabulary.stops.clone();
    inferred.retain(|&id| !keyed.contains(&Some(id)));
    if !inferred.is_empty() {
        metadata.set_counts(MORE_STOPS, inferred.into_iter().map(|id| id as usize));
    }
}

pub(crate) fn write(vocabulary: &Vocabulary, metadata: &mut Metadata) {
    let mut flags = vec![(ADD_BOS, vocabulary.add_bos), (ADD_EOS, vocabulary.add_eos)];
    match vocabulary.segmenter {
        Segmenter::BytePairs { split, ref merges, ignore_merges, nfc } => {
            metadata.set_text(MODEL, "gpt2");
            metadata.set_text(PRE, engine_name(split, ignore_merges, nfc));
            metadata.set(MERGES, Value::Texts(merges.clone()));
            metadata.set_text(SPLIT, split.name);
            flags.extend([(IGNORE_MERGES, ignore_merges), (NFC, nfc)]);
        }
        Segmenter::Pieces { ref scores, space_prefix, prefix_after_added, prefix_before_space } => {
            metadata.set_text(MODEL, "llama");
            metadata.set_text(PRE, "default");
            metadata.set_array(SCORES, ValueType::F32, scores.iter().copied().map(Value::F32));
            flags.extend([(SPACE_PREFIX, space_prefix), (PREFIX_AFTER_ADDED, prefix_after_added)]);
            flags.push((PREFIX_BEFORE_SPACE, prefix_before_space));
        }
    }
    metadata.set(TOKENS, Value::Texts(vocabulary.tokens.clone()));
    let kinds = vocabulary.kinds.iter().map(|&kind| Value::I32(kind as i32));
    metadata.set_array(KINDS, ValueType::I32, kinds);
    flags.extend(vocabulary.hides_bos_from_templates.then_some((HIDES_BOS, true)));
    for (key, flag) in flags {
        metadata.set(key, Value::Bool(flag));
    }

    let Vocabulary { bos, unknown, padding, strips: [left, right], .. } = vocabulary;
    let stops = stops_by_need(vocabulary);
    let special = [("bos", bos), ("unknown", unknown), ("padding", padding)];
    let special = special.into_iter().filter_map(|(role, id)| Some((role, id.as_ref()?)));
    for (role, &id) in special.chain(STOPS.into_iter().zip(&stops)) {
        metadata.set(id_key(role), Value::U32(id));
    }
    let more_stops = stops.get(STOPS.len()..).unwrap_or_default();
    for (key, ids) in [(MORE_STOPS, more_stops), (STRIPS[0], left), (STRIPS[1], right)] {
        if !ids.is_empty() {
            metadata.set_counts(key, ids.iter().map(|&id| id as usize));
        }
    }

    let mut named = Vec::new();
    for (name, template) in &vocabulary.templates {
        if name == "default" {
            metadata.set_text(TEMPLATE, template);
        } else {
            metadata.set_text(format!("{TEMPLATE}.{name}"), template);
            named.push(name);
        }
    }
    if !named.is_empty() {
        metadata.set_texts(TEMPLATE_NAMES, named);
    }
}

pub(crate) fn read(metadata: &Metadata, warnings: &mut Vec<Warning>) -> Result<Vocabulary> {
    let model = metadata.get::<&str>(MODEL)?.unwrap_or("none");
    if !matches!(model, "gpt2" | "llama") {
        return Err(unknown_tokenizer(MODEL, model));
    }
    tokenizer_classes::review(metadata, warnings);
    let tokens: Texts = metadata.require(TOKENS)?;
    let count = limits::TOKENS.check(tokens.len() as u64)?;
    let kinds = metadata.get::<Vec<u32>>(KINDS)?.unwrap_or_else(|| vec![0; count]);
    let kinds = kinds.into_iter().map(|id| TokenKind::from_id(id).unwrap_or(TokenKind::Normal));
    let segmenter = match model {
        "gpt2" => byte_pairs(metadata, &tokens, warnings)?,
        _ => Segmenter::Pieces {
            scores: metadata.require(SCORES)?,
            space_prefix: metadata.get(SPACE_PREFIX)?.unwrap_or(true),
            prefix_after_added: metadata.get(PREFIX_AFTER_ADDED)?.unwrap_or(true),
            // The first release never put that space, and its files keep their meaning.
            prefix_before_space: (metadata.get(PREFIX_BEFORE_SPACE)?)
                .unwrap_or(metadata.value(PREFIX_AFTER_ADDED).is_none()),
        },
    };

    // What a foreign file leaves out takes llama.cpp's default; what ours leaves out is not there.
    let is_foreign = [SPLIT, PREFIX_AFTER_ADDED].iter().all(|key| metadata.value(key).is_none());
    let id = |role: &str, in_sentencepiece: Option<u32>| -> Result<Option<u32>> {
        // Converters write -1 for a token that is not there.
        let id = metadata.get::<u32>(&id_key(role))?.filter(|&id| id != u32::MAX);
        Ok(id.or(in_sentencepiece.filter(|_| is_foreign && model == "llama")))
    };
    let ids = |key: &str| metadata.get::<Vec<u32>>(key).map(Option::unwrap_or_default);
    let mut stops: Vec<u32> =
        [id("eos", Some(2))?, id("eot", None)?, id("eom", None)?].into_iter().flatten().collect();
    stops.extend(ids(MORE_STOPS)?);
    let templates = templates(metadata)?;
    if is_foreign {
        stops.extend(ends_of_turn(&tokens, &templates));
    }
    let mut seen = std::collections::HashSet::new();
    stops.retain(|&id| seen.insert(id));
    let bos = id("bos", Some(1))?;
    let usually_adds_bos = !matches!(segmenter, Segmenter::BytePairs { ignore_merges: false, .. });

    let vocabulary = Vocabulary {
        tokens,
        kinds: kinds.collect(),
        segmenter,
        bos,
        hides_bos_from_templates: metadata.get(HIDES_BOS)?.unwrap_or(false),
        stops,
        unknown: id("unknown", Some(0))?,
        padding: id("padding", None)?,
        add_bos: metadata.get(ADD_BOS)?.unwrap_or(usually_adds_bos && bos.is_some()),
        add_eos: metadata.get(ADD_EOS)?.unwrap_or(false),
        strips: [ids(STRIPS[0])?, ids(STRIPS[1])?],
        templates,
        original: None,
    };
    let vocabulary = vocabulary.validate()?;
    warnings.extend(vocabulary.turn_warning());
    Ok(vocabulary)
}

fn unknown_tokenizer(key: &str, value: &str) -> Error {
    let message = format!("`{key}` is `{value:.100}`, a tokenizer that is not supported");
    Error::unsupported(Code::UnknownTokenizer, message)
}

fn byte_pairs(
    metadata: &Metadata,
    tokens: &Texts,
    warnings: &mut Vec<Warning>,
) -> Result<Segmenter> {
    let merges = metadata.require(MERGES)?;
    let pre = match metadata.get::<&str>(PRE)? {
        // Microsoft's own file of BitNet 2B4T is among those without one.
        None | Some("default") => {
            let known = |(token, id, _): &&(&str, Option<usize>, &str)| match id {
                Some(id) => tokens.get(*id) == Some(token),
                None => tokens.position(token).is_some(),
            };
            let Some(&(.., guess)) = KNOWN_VOCABULARIES.iter().find(known) else {
                let message = format!("the file has no `{PRE}`, and its vocabulary is not known");
                let hint = format!(
                    "run `tritpack pack` on it with `--set {PRE}=NAME`; docs/tokenizers.md lists \
                     the names"
                );
                return Err(Error::refused(Code::UnknownTokenizer, message, hint));
            };
            let message = format!("the file names no pre-tokenizer; `{guess}` is assumed");
            warnings.push(Warning::new(Code::PreTokenizerGuessed, message));
            guess
        }
        Some(pre) => pre,
    };
    let name = metadata.get::<&str>(SPLIT)?;
    if let Some(split) = SPLITS.iter().find(|split| Some(split.name) == name) {
        let ignore_merges = metadata.require(IGNORE_MERGES)?;
        let nfc = metadata.require(NFC)?;
        if engine_name(split, ignore_merges, nfc) == pre {
            return Ok(Segmenter::BytePairs { split, merges, ignore_merges, nfc });
        }
    }
    let split = Split::meant_by(pre).ok_or_else(|| unknown_tokenizer(PRE, pre))?;
    // Engines skip the normalizer, but the tokenizers that these names stand for have it.
    let usual_nfc = matches!(pre, "qwen2" | "qwen35" | "deepseek-r1-qwen" | "olmo" | "mpt");
    let nfc = metadata.get(ENGINES_NFC)?.unwrap_or(usual_nfc);
    Ok(Segmenter::BytePairs { split, merges, ignore_merges: implies_ignore_merges(pre), nfc })
}

fn templates(metadata: &Metadata) -> Result<Vec<(String, String)>> {
    let named = metadata.iter().filter_map(|(key, _)| match key.strip_prefix(TEMPLATE)? {
        "" => Some(("default", key)),
        rest => Some((rest.strip_prefix('.')?, key)),
    });
    named
        .map(|(name, key)| Ok((name.to_owned(), metadata.require::<&str>(key)?.to_owned())))
        .collect()
}

/// Engines also stop at tokens that they know by their text, so files often do not name them.
fn ends_of_turn(tokens: &Texts, templates: &[(String, String)]) -> Vec<u32> {
    let in_use = |mark: &&str| templates.iter().any(|(_, template)| template.contains(mark));
    let marks = ["<|eot_id|>", "<|im_end|>", "<|end|>"].into_iter().filter(in_use);
    marks.filter_map(|mark| Some(tokens.position(mark)? as u32)).collect()
}
