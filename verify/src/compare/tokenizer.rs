//! Compares two tokenizers, and two sets of chat templates.

use std::collections::BTreeSet;

use tritpack_ternary::{Model, Segmenter, TokenKind, Vocabulary};

use super::settings::Weight::{self, Matters, Note};
use super::settings::{Findings, Setting};
use super::writer::{has_foreign_tokenizer, is_first_release};

pub(crate) const TEMPLATE_KEYS: &str = "tokenizer.chat_template";

/// Applies `compare` if both tokenizers are understood, and otherwise goes by the `wanted` keys.
fn of_both(
    a: &Model,
    b: &Model,
    wanted: impl Fn(&str) -> bool,
    compare: impl FnOnce(&Vocabulary, &Vocabulary) -> Findings,
) -> Option<Findings> {
    match (&a.vocabulary, &b.vocabulary) {
        (Ok(a), Ok(b)) => Some(compare(a, b)),
        (Err(_), Err(_)) => Findings::of_keys(a, b, wanted),
        (a, b) => Some(Findings::half_understood("the tokenizer", a, b)),
    }
}

/// The stop tokens that another converter names outright, rather than leaving them to be inferred.
fn keyed_stops(model: &Model) -> Vec<u32> {
    let id =
        |key| model.metadata.as_ref().filter(|_| has_foreign_tokenizer(model))?.get(key).ok()?;
    ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"]
        .into_iter()
        .filter_map(id)
        .collect()
}

/// `None` if neither tokenizer is understood and there are no keys to go by.
pub(crate) fn vocabularies(a: &Model, b: &Model) -> Option<Findings> {
    let beyond_gguf = Weight::only_if(!has_foreign_tokenizer(a) && !has_foreign_tokenizer(b));
    let wanted = |key: &str| key.starts_with("tokenizer.") && !key.starts_with(TEMPLATE_KEYS);
    let is_first_release = [a, b].map(is_first_release);
    let keyed_stops = [a, b].map(keyed_stops);
    of_both(a, b, wanted, |a, b| {
        let mut comparison = Comparison {
            a,
            b,
            beyond_gguf,
            is_first_release,
            keyed_stops,
            findings: Findings::default(),
        };
        comparison.tokens();
        comparison.segmenters();
        comparison.roles();
        comparison.findings
    })
}

/// `None` if neither tokenizer is understood and there are no keys to go by.
pub(crate) fn templates(a: &Model, b: &Model) -> Option<Findings> {
    of_both(
        a,
        b,
        |key| key.starts_with(TEMPLATE_KEYS),
        |a, b| {
            let all = a.templates.iter().chain(&b.templates);
            let names: BTreeSet<&str> = all.map(|(name, _)| name.as_str()).collect();
            let mut findings = Findings::default();
            for name in names {
                let [a, b] =
                    [a, b].map(|words| words.templates.iter().find(|(own, _)| own == name));
                if a != b {
                    let [a, b] =
                        excerpts(a.map(|(_, text)| &text[..]), b.map(|(_, text)| &text[..]));
                    findings
                        .add(Matters, Setting::new(format!("the chat template `{name}`"), a, b));
                }
            }
            findings
        },
    )
}

/// Of each text, the stretch where the two first differ.
fn excerpts(a: Option<&str>, b: Option<&str>) -> [String; 2] {
    const BEFORE: usize = 20;
    const LENGTH: usize = 60;
    let pairs = a.unwrap_or_default().chars().zip(b.unwrap_or_default().chars());
    let start = pairs.take_while(|(a, b)| a == b).count().saturating_sub(BEFORE);
    [a, b].map(|text| match text {
        Some(text) => format!("{:?}", text.chars().skip(start).take(LENGTH).collect::<String>()),
        None => "missing".to_owned(),
    })
}

struct Comparison<'a> {
    a: &'a Vocabulary,
    b: &'a Vocabulary,
    /// The weight of a difference in what only tritpack's own keys record.
    beyond_gguf: Weight,
    /// For each side, whether it is a file of the first release, which could not record two rules.
    is_first_release: [bool; 2],
    keyed_stops: [Vec<u32>; 2],
    findings: Findings,
}

impl Comparison<'_> {
    fn tokens(&mut self) {
        use TokenKind::{Control, Padding, Unknown, UserDefined};
        let a = self.a;
        let b = self.b;
        for id in 0..a.tokens.len().min(b.tokens.len()) {
            let kinds = [a.kinds[id], b.kinds[id]];
            // No text yields a token that only fills a row.
            let weight = Weight::only_if(kinds != [Padding; 2]);
            self.findings.compare(weight, format_args!("token {id}"), &a.tokens[id], &b.tokens[id]);
            // Added tokens are all found in a text alike. Converters guess which to hide in output.
            let are_added =
                kinds.iter().all(|kind| matches!(kind, Control | Unknown | UserDefined));
            let weight = if are_added { self.beyond_gguf } else { Matters };
            self.findings.compare(weight, format_args!("token type {id}"), kinds[0], kinds[1]);
        }
        self.findings.compare(Matters, "the token count", a.tokens.len(), b.tokens.len());
    }

    fn segmenters(&mut self) {
        use Segmenter::{BytePairs, Pieces};
        let beyond_gguf = self.beyond_gguf;
        let findings = &mut self.findings;
        match (&self.a.segmenter, &self.b.segmenter) {
            (
                BytePairs { split: a, merges: a_merges, ignore_merges: a_whole, nfc: a_nfc },
                BytePairs { split: b, merges: b_merges, ignore_merges: b_whole, nfc: b_nfc },
            ) => {
                let share_a_name = a.engine_names.iter().any(|name| b.engine_names.contains(name));
                let weight = if share_a_name { beyond_gguf } else { Matters };
                findings.compare(weight, "the pre-tokenizer", a.name, b.name);
                for (rank, (a, b)) in a_merges.iter().zip(b_merges.iter()).enumerate() {
                    findings.compare(Matters, format_args!("merge {rank}"), a, b);
                }
                findings.compare(Matters, "the merge count", a_merges.len(), b_merges.len());
                findings.compare(Matters, "`ignore_merges`", a_whole, b_whole);
                findings.compare(beyond_gguf, "NFC normalization", a_nfc, b_nfc);
            }
            (
                Pieces {
                    scores: a,
                    space_prefix: a_prefix,
                    prefix_after_added: a_after,
                    prefix_before_space: a_before,
                },
                Pieces {
                    scores: b,
                    space_prefix: b_prefix,
                    prefix_after_added: b_after,
                    prefix_before_space: b_before,
                },
            ) => {
                findings.compare(Matters, "the space before a text", a_prefix, b_prefix);
                if *a_prefix && *b_prefix {
                    findings.compare(
                        beyond_gguf,
                        "the space after an added token",
                        a_after,
                        b_after,
                    );
                    // The first release never put that space.
                    let without = usize::from(*a_before);
                    let weight = if self.is_first_release[without] { Note } else { beyond_gguf };
                    findings.compare(weight, "the space before a space", a_before, b_before);
                }
                self.scores(a, b);
            }
            (BytePairs { .. }, Pieces { .. }) => {
                findings.add(Matters, Setting::new("the algorithm", "BPE", "SentencePiece"));
            }
            (Pieces { .. }, BytePairs { .. }) => {
                findings.add(Matters, Setting::new("the algorithm", "SentencePiece", "BPE"));
            }
        }
    }

    /// Scores only decide the order of merges, and only among the tokens that a merge can yield.
    fn scores(&mut self, a: &[f32], b: &[f32]) {
        let ids = 0..a.len().min(b.len());
        let mut merged: Vec<usize> =
            ids.clone().filter(|&id| self.a.kinds[id].is_merged()).collect();
        merged.sort_by(|&x, &y| a[x].total_cmp(&a[y]));
        let order = |scores: &[f32], pair: &[usize]| scores[pair[0]].partial_cmp(&scores[pair[1]]);
        let are_in_order = merged.windows(2).all(|pair| order(a, pair) == order(b, pair));
        let (harmless, others): (Vec<usize>, Vec<usize>) = (ids.filter(|&id| a[id] != b[id]))
            .partition(|&id| are_in_order || !self.a.kinds[id].is_merged());
        for id in others {
            self.findings.compare(Matters, format_args!("score {id}"), a[id], b[id]);
        }
        if let Some(&id) = harmless.first() {
            let name = format!("score {id}, one of {} that change no merge,", harmless.len());
            self.findings.compare(Note, name, a[id], b[id]);
        }
    }

    fn roles(&mut self) {
        let a = self.a;
        let b = self.b;
        let findings = &mut self.findings;
        let in_template =
            |variable: &str| a.templates.iter().any(|(_, text)| text.contains(variable));
        let has_bytes = matches!(a.segmenter, Segmenter::BytePairs { .. })
            || a.kinds.contains(&TokenKind::Byte);
        let weight = Weight::only_if(a.add_bos || in_template("bos_token"));
        findings.compare(weight, "the start token", a.bos, b.bos);
        // The first release always gave templates the start token.
        let [a_hides, b_hides] = [a, b].map(|words| words.hides_bos_from_templates);
        let showing = usize::from(a_hides);
        let weight = Weight::only_if(in_template("bos_token") && !self.is_first_release[showing]);
        findings.compare(weight, "keeping the start token from templates", a_hides, b_hides);
        let weight = Weight::only_if(!has_bytes || in_template("unk_token"));
        findings.compare(weight, "the unknown token", a.unknown, b.unknown);
        let weight = Weight::only_if(in_template("pad_token"));
        findings.compare(weight, "the padding token", a.padding, b.padding);
        findings.compare(Matters, "adding a start token", a.add_bos, b.add_bos);
        findings.compare(Matters, "adding an end token", a.add_eos, b.add_eos);
        findings.compare(Matters, "the end token", a.stops.first(), b.stops.first());
        let [a_more, b_more] = [a, b].map(|words| BTreeSet::from_iter(words.stops.iter().skip(1)));
        // Another converter may leave a stop out, but has no reason to name one that is none.
        let mut sides = self.keyed_stops.iter().zip([b, a]);
        let is_added = sides.any(|(keyed, other)| keyed.iter().any(|id| !other.stops.contains(id)));
        let weight = if is_added { Matters } else { self.beyond_gguf };
        findings.compare(weight, "the set of other stop tokens", a_more, b_more);
        findings.compare(
            self.beyond_gguf,
            "the list of tokens that strip spaces",
            &a.strips,
            &b.strips,
        );
    }
}
