//! What differs between two models, whatever they are stored as.

use rayon::prelude::*;
use serde::Serialize;
use tritpack_runtime::{Divergence, Ranks};
use tritpack_ternary::{Code, Error, Model, Progress, Result, Warning};
use tritpack_text::Tokenizer;

use crate::compare::{self, Changes, Findings, Pair, ScaleRounding, Setting};
use crate::{reference, text};

/// The most settings that are listed. Two unrelated vocabularies differ in every token.
const LISTED: usize = 1000;

/// The trits that changed from the first model to the second, by direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Flips {
    /// From -1 to 0.
    pub negative_to_zero: u64,
    /// From -1 to 1.
    pub negative_to_positive: u64,
    /// From 0 to -1.
    pub zero_to_negative: u64,
    /// From 0 to 1.
    pub zero_to_positive: u64,
    /// From 1 to -1.
    pub positive_to_negative: u64,
    /// From 1 to 0.
    pub positive_to_zero: u64,
}

impl Flips {
    fn add(&mut self, changes: &Changes) {
        let [negative, zero, positive] = changes.flips;
        self.negative_to_zero += negative[1];
        self.negative_to_positive += negative[2];
        self.zero_to_negative += zero[0];
        self.zero_to_positive += zero[2];
        self.positive_to_negative += positive[0];
        self.positive_to_zero += positive[1];
    }
}

/// A tensor that is ternary in both models.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TernaryTensor {
    /// Its name.
    pub name: String,
    /// Its weights.
    pub weight_count: u64,
    /// Those whose trit changed.
    pub flipped_count: u64,
    /// The same by direction.
    pub flips: Flips,
    /// Those that kept their trit and changed their scale.
    pub rescaled_count: u64,
    /// The largest change of a scale, as a share of the first model's.
    pub max_scale_change: f32,
}

/// A tensor that differs, and is not ternary in at least one model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OtherTensor {
    /// Its name.
    pub name: String,
    /// Its weights.
    pub weight_count: u64,
    /// Those whose value changed.
    pub changed_count: u64,
    /// Whether one side can be the other, quantized to the type that it has.
    pub within_type_error: bool,
}

/// What differs between two models. Row order and format never do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// Whether the two are one model.
    pub same: bool,
    /// The weights of the tensors that are ternary in both.
    pub weight_count: u64,
    /// Those whose trit changed.
    pub flipped_count: u64,
    /// The same by direction.
    pub flips: Flips,
    /// Those that kept their trit and changed their scale.
    pub rescaled_count: u64,
    /// The largest change of a scale, as a share of the first model's.
    pub max_scale_change: f32,
    /// Every tensor that is ternary in both.
    pub tensors: Vec<TernaryTensor>,
    /// The other tensors that differ.
    pub other_tensors: Vec<OtherTensor>,
    /// How many settings, tokens, templates and tensors' shapes differ.
    pub setting_count: usize,
    /// The first thousand of them.
    pub settings: Vec<Setting>,
    /// Settings that differ without making the model another one.
    pub notes: Vec<Setting>,
    /// The mean KL divergence from the first model to the second, if a text was given.
    pub mean_kl: Option<f64>,
    /// The share of that text's positions at which both have the same likeliest token.
    pub top1_agreement: Option<f64>,
    /// What else the user should know.
    pub warnings: Vec<Warning>,
}

/// Compares `a` with `b`, and with a `text` also what they predict for it.
pub fn diff(a: &Model, b: &Model, text: Option<&str>, progress: &Progress) -> Result<Difference> {
    // A text that cannot be used is refused before the weights are read.
    let windows = text.map(|text| shared_tokens(a, b, text)).transpose()?;
    let mut report = Difference::default();
    for (side, model) in [("A", a), ("B", b)] {
        for mut warning in model.warnings.iter().cloned() {
            warning.message = format!("{side}: {}", warning.message);
            report.warnings.push(warning);
        }
    }
    let (pairs, unpaired) = compare::pair_tensors(a, b);
    let graphs = [a, b].map(|model| model.architecture.as_ref().err());
    let words = [a, b].map(|model| model.vocabulary.as_ref().err());
    report.add_settings("architecture", compare::hyperparameters(a, b)?, graphs);
    report.add_settings("tokenizer", compare::vocabularies(a, b), words);
    report.add_settings("tokenizer", compare::templates(a, b), words);
    report.settings.extend(unpaired);
    // A tokenizer that only one side has is found by two of the comparisons.
    report.settings.dedup();
    report.setting_count = report.settings.len();
    report.settings.truncate(LISTED);

    progress.begin("comparing weights", pairs.iter().map(|pair| pair.a.shape.weights()).sum());
    let compare = |pair| Changes::between(pair, ScaleRounding::InEither, progress);
    let changes: Vec<Result<Changes>> = pairs.par_iter().with_max_len(1).map(compare).collect();
    for (pair, changes) in pairs.iter().zip(changes) {
        report.add_tensor(pair, &changes?);
    }
    report.notes.truncate(LISTED);
    let changed_weights = report.flipped_count + report.rescaled_count;
    report.same =
        changed_weights == 0 && report.other_tensors.is_empty() && report.setting_count == 0;

    if let Some(windows) = windows {
        let divergence = divergence(a, b, &windows, progress)?;
        report.mean_kl = Some(divergence.mean_kl());
        report.top1_agreement = Some(divergence.top1_agreement());
    }
    Ok(report)
}

/// What differs between two models' hyperparameters, tokenizers and chat templates.
pub fn differing_settings(a: &Model, b: &Model) -> Result<Vec<Setting>> {
    let findings =
        [compare::hyperparameters(a, b)?, compare::vocabularies(a, b), compare::templates(a, b)];
    Ok(findings.into_iter().flatten().flat_map(|findings| findings.differences).collect())
}

impl Difference {
    /// A part that could not be compared, for these `errors`, may hide any difference. So it counts
    /// as one, unless a side simply lacks it.
    fn add_settings(
        &mut self,
        part: &str,
        findings: Option<Findings>,
        errors: [Option<&Error>; 2],
    ) {
        let Some(findings) = findings else {
            let is_missing =
                |e: &Error| matches!(e.id(), Code::MissingConfig | Code::MissingTokenizer);
            if let [Some(a), Some(b)] = errors
                && !is_missing(a)
                && !is_missing(b)
            {
                let [a, b] = [a, b].map(|error| format!("not understood ({error})"));
                self.settings.push(Setting::new(format!("the {part}"), a, b));
            }
            let message = format!("the {part}s were not compared: neither side's is understood");
            self.warnings.push(Warning::new(Code::NotCompared, message));
            return self.warnings.dedup_by(|a, b| a.message == b.message);
        };
        self.settings.extend(findings.differences);
        self.notes.extend(findings.notes);
    }

    fn add_other_tensor(&mut self, pair: &Pair, changes: &Changes) {
        if changes.changed == 0 {
            return;
        }
        let within_type_error = !changes.is_beyond_type;
        let [a, b] = [pair.a, &pair.b].map(|tensor| tensor.encoding().and_then(|own| own.float()));
        if within_type_error && a.is_some() && b.is_some() && a != b {
            let name = format!("the rounding of tensor `{}`", pair.name);
            return self.notes.push(Setting::new(name, pair.a.stored_as, pair.b.stored_as));
        }
        self.other_tensors.push(OtherTensor {
            name: pair.name.to_owned(),
            weight_count: pair.a.shape.weights(),
            changed_count: changes.changed,
            within_type_error,
        });
    }

    fn add_tensor(&mut self, pair: &Pair, changes: &Changes) {
        if !(pair.a.is_ternary() && pair.b.is_ternary()) {
            return self.add_other_tensor(pair, changes);
        }
        let weight_count = pair.a.shape.weights();
        self.weight_count += weight_count;
        self.flipped_count += changes.flipped();
        self.flips.add(changes);
        self.rescaled_count += changes.changed;
        self.max_scale_change = self.max_scale_change.max(changes.scale_change);
        let mut flips = Flips::default();
        flips.add(changes);
        self.tensors.push(TernaryTensor {
            name: pair.name.to_owned(),
            weight_count,
            flipped_count: changes.flipped(),
            flips,
            rescaled_count: changes.changed,
            max_scale_change: changes.scale_change,
        });
    }
}

/// The windows of `text`, provided that both models have the same tokens for it.
fn shared_tokens(a: &Model, b: &Model, text: &str) -> Result<Vec<Vec<u32>>> {
    let context = a.architecture()?.settings.context.min(b.architecture()?.settings.context);
    let tokenize = |model| text::tokenize(Some(text), &Tokenizer::new(model)?, context);
    let windows = tokenize(a)?;
    if a.architecture()?.settings.vocabulary != b.architecture()?.settings.vocabulary
        || windows != tokenize(b)?
    {
        let message =
            "the two models have different tokens, so their predictions cannot be compared";
        return Err(Error::usage(message, "leave out --text"));
    }
    Ok(windows)
}

/// The reference decoder holds no model whole, so neither does this.
fn divergence(
    a: &Model,
    b: &Model,
    windows: &[Vec<u32>],
    progress: &Progress,
) -> Result<Divergence> {
    let ranks = Ranks::default();
    let weights = reference::weights_read(a, &ranks) + reference::weights_read(b, &ranks);
    progress.begin("comparing predictions", windows.len() as u64 * weights);
    let mut divergence = Divergence::default();
    for tokens in windows {
        let first = reference::logits(a, tokens, &ranks, progress)?;
        let second = reference::logits(b, tokens, &ranks, progress)?;
        first.iter().zip(second.iter()).for_each(|(first, second)| divergence.add(first, second));
    }
    Ok(divergence)
}
