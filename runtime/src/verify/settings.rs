//! Compares everything but the weights with the source's.

use std::fmt::Debug;

use tritpack_ternary::{Architecture, Model, Segmenter, Vocabulary};

use super::report::{Finding, failed, passed, skipped};

/// Describes a difference, if there is one.
fn differs<T: PartialEq + Debug>(what: &str, file: T, source: T) -> Option<String> {
    (file != source).then(|| format!("{what} is {file:?} in the file and {source:?} in the source"))
}

fn lists_differ<T: PartialEq + Debug>(what: &str, file: &[T], source: &[T]) -> Option<String> {
    let first = file.iter().zip(source).position(|(a, b)| a != b);
    let entry = first.and_then(|i| differs(&format!("{what} {i}"), &file[i], &source[i]));
    entry.or_else(|| differs(&format!("the {what} count"), file.len(), source.len()))
}

pub(super) fn hyperparameters(file: &Model, source: &Model) -> Finding {
    let (a, b): (&Architecture, &Architecture) = match (&file.architecture, &source.architecture) {
        (Ok(a), Ok(b)) => (a, b),
        (Err(unknown), Err(_)) => return carried(file, source).unwrap_or_else(|| skipped(unknown)),
        (Err(unknown), _) | (_, Err(unknown)) => {
            return failed(format!("only one side is understood: {unknown}"));
        }
    };
    // Other converters do not record how activations are rounded.
    let records_activations = |model: &Model| {
        model.metadata.as_ref().is_none_or(|keys| keys.value("tritpack.activations").is_some())
    };
    let ordered = source.in_gguf_order();
    let b = ordered.architecture().unwrap_or(b);
    let differences = [
        differs("the architecture, and so the activation,", a.family.name, b.family.name),
        differs("the context length", a.context, b.context),
        differs("the norm's epsilon", a.norm_epsilon, b.norm_epsilon),
        lists_differ("layer", &a.layers, &b.layers),
        differs("the architecture", a, b),
        differs("the activation scale", file.activations.name(), source.activations.name())
            .filter(|_| records_activations(file) && records_activations(source)),
    ];
    differences
        .into_iter()
        .flatten()
        .next()
        .map_or_else(|| passed("all equal the source's"), failed)
}

/// For two GGUFs of an architecture that is not understood, compares its keys as they stand.
fn carried(file: &Model, source: &Model) -> Option<Finding> {
    let (ours, theirs) = (file.metadata.as_ref()?, source.metadata.as_ref()?);
    let prefix = format!("{}.", theirs.value("general.architecture")?.as_str()?);
    let keys = ours.iter().chain(theirs.iter()).map(|(key, _)| key);
    let mut keys = keys.filter(|key| key.starts_with(&prefix) || *key == "general.architecture");
    let difference =
        keys.find_map(|key| differs(&format!("`{key}`"), ours.value(key), theirs.value(key)));
    Some(
        difference
            .map_or_else(|| passed(format!("all `{prefix}*` keys equal the source's")), failed),
    )
}

/// Applies `compare` if both sides have a vocabulary that is understood.
fn of_vocabularies(
    file: &Model,
    source: &Model,
    compare: impl Fn(&Vocabulary, &Vocabulary) -> Finding,
) -> Finding {
    match (file.vocabulary(), source.vocabulary()) {
        (Ok(file), Ok(source)) => compare(file, source),
        (Err(unknown), Err(_)) => skipped(unknown),
        (Err(unknown), _) | (_, Err(unknown)) => {
            failed(format!("only one side has a tokenizer: {unknown}"))
        }
    }
}

fn segmenters_differ(file: &Vocabulary, source: &Vocabulary) -> Option<String> {
    use Segmenter::{BytePairs, Pieces};
    match (&file.segmenter, &source.segmenter) {
        (BytePairs { split: a, merges: x, .. }, BytePairs { split: b, merges: y, .. }) => {
            let options = "the tokenizers differ in normalization or `ignore_merges`";
            differs("the pre-tokenizer", a.name, b.name)
                .or_else(|| lists_differ("merge", x, y))
                .or_else(|| (file.segmenter != source.segmenter).then(|| options.into()))
        }
        (
            Pieces { scores: a, prefix_before_space: in_file, .. },
            Pieces { scores: b, prefix_before_space: in_source, .. },
        ) => lists_differ("score", &used_scores(file, a), &used_scores(source, b))
            .or_else(|| differs("the space prefix", space_prefix(file), space_prefix(source)))
            // Earlier releases and other converters cannot record that this space is left out.
            .or_else(|| differs("the space before a space", *in_file, *in_file || *in_source)),
        _ => Some("one tokenizer is byte-level BPE and the other SentencePiece".into()),
    }
}

/// Converters differ in the score that they give a token which no merge yields.
fn used_scores(vocabulary: &Vocabulary, scores: &[f32]) -> Vec<f32> {
    let scored = vocabulary.kinds.iter().zip(scores);
    scored.map(|(kind, &score)| if kind.is_merged() { score } else { 0.0 }).collect()
}

fn space_prefix(vocabulary: &Vocabulary) -> &'static str {
    match vocabulary.segmenter {
        Segmenter::Pieces { space_prefix: true, prefix_after_added: true, .. } => "always",
        Segmenter::Pieces { space_prefix: true, .. } => "first",
        _ => "never",
    }
}

/// The end-of-sequence token, then the other stop tokens, whose order means nothing.
fn stops(vocabulary: &Vocabulary) -> Vec<u32> {
    let mut stops = vocabulary.stops.clone();
    stops.get_mut(1..).unwrap_or_default().sort_unstable();
    stops
}

pub(super) fn vocabulary(file: &Model, source: &Model) -> Finding {
    of_vocabularies(file, source, |a, b| {
        let differences = [
            lists_differ("token", &a.tokens, &b.tokens),
            lists_differ("token type", &a.kinds, &b.kinds),
            segmenters_differ(a, b),
            differs("the start token", a.bos, b.bos),
            differs("the list of stop tokens", stops(a), stops(b)),
            differs(
                "adding a start and an end token",
                (a.add_bos, a.add_eos),
                (b.add_bos, b.add_eos),
            ),
            differs("the unknown token", a.unknown, b.unknown),
            differs("the padding token", a.padding, b.padding),
            differs("the list of tokens that strip spaces", &a.strips, &b.strips),
        ];
        let equal =
            || passed(format!("all {} tokens and their rules equal the source's", a.tokens.len()));
        differences.into_iter().flatten().next().map_or_else(equal, failed)
    })
}

pub(super) fn template(file: &Model, source: &Model) -> Finding {
    of_vocabularies(file, source, |a, b| {
        let mut all = a.templates.iter().chain(&b.templates);
        match all
            .find(|template| !(a.templates.contains(template) && b.templates.contains(template)))
        {
            Some((name, _)) => {
                failed(format!("the chat template `{name}` differs from the source's"))
            }
            None if a.templates.is_empty() => passed("neither side has a chat template"),
            None => passed("the chat template equals the source's"),
        }
    })
}
