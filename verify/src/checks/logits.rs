//! What rounding and the requested changes cost, from end to end.
//!
//! The engine may be as far from the reference as rounding explains. What the user asked for is
//! reported, warned of when it is large, and limited only by the user.

use tritpack_runtime::{Decoder, Divergence, Ranks, Surprise};
use tritpack_ternary::{Change, Code, Model, Progress, Result, Warning};

use super::noise::Noise;
use super::{USUAL_KL, judge};
use crate::reference::{self, Rows};
use crate::request::{Known, Source};
use crate::{Check, Loss};

/// A source as the changes that a file records make it.
pub(crate) struct Changed {
    pub model: Model,
    pub changes: Vec<Change>,
    /// One for each change that could not be repeated.
    pub warnings: Vec<Warning>,
}

impl Changed {
    pub fn new(source: &Source, file: &Model, progress: &Progress) -> Result<Self> {
        let mut changes = file.provenance.requests_since(&source.original.provenance);
        // A new template or stop token has checks of its own, and a waiver changes nothing.
        changes.retain(|change| !matches!(change, Change::Set { .. } | Change::IgnoredSetting(_)));
        let unknown = changes.extract_if(.., |change| matches!(change, Change::Unknown(_)));
        let warnings = unknown.map(|change| {
            let message = format!(
                "the file records the change `{:.100}`, which this release cannot repeat on the \
                 source; what it changed counts as a difference",
                change.to_string()
            );
            Warning::new(Code::UnknownSetting, message)
        });
        let warnings = warnings.collect();
        let mut model = source.ternary().clone();
        // Merged scales are sums over rows, which were made in a GGUF's order.
        if changes.iter().any(|change| matches!(change, Change::MergedScales(..))) {
            model = model.in_gguf_order();
        }
        changes.iter().try_for_each(|change| model.apply(change, progress))?;
        Ok(Self { model, changes, warnings })
    }

    fn goes_beyond_rounding(&self) -> bool {
        self.changes.iter().any(|change| !matches!(change, Change::Rounded(_)))
    }
}

/// Sums over all windows of a text.
#[derive(Default)]
pub(crate) struct Measures {
    /// How well the engine predicts the text.
    pub surprise: Surprise,
    /// From the reference on the changed source to the engine.
    pub rounding: Divergence,
    /// The total of that divergence that is usual, or that rounding explains.
    allowed_kl: f64,
    /// From the reference on the source to the reference on the changed source.
    loss: Divergence,
    /// The same from the source under its rule alone.
    later_loss: Divergence,
    /// How well the reference predicts the text, on the source and on the changed source.
    before: Surprise,
    after: Surprise,
}

/// Decodes `windows` on the engine and, if there is a source, on the reference too. Without
/// `noise`, no more than the usual divergence between the two is allowed.
pub(crate) fn measure(
    decoder: &mut Decoder,
    mut source: Option<(&mut Source, &Changed)>,
    noise: Option<&Noise>,
    windows: &[Vec<u32>],
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Measures> {
    let window_count = windows.len() as u64;
    match &source {
        Some((source, changed)) => {
            let has_stage_between = source.rounded.is_some() && changed.goes_beyond_rounding();
            let passes = 1 + u64::from(!changed.changes.is_empty()) + u64::from(has_stage_between);
            let weights = reference::weights_read(&changed.model, ranks);
            progress.begin("comparing logits", window_count * passes * weights);
        }
        None => progress.begin("scoring the text", windows.iter().map(|w| w.len() as u64).sum()),
    }
    let mut measures = Measures::default();
    for tokens in windows {
        let mut truth = None;
        if let Some((source, changed)) = &mut source {
            let logits = truth.insert(source.logits(changed, tokens, ranks, progress)?);
            if !changed.changes.is_empty() {
                measures.add_loss(source, changed, tokens, logits, ranks, progress)?;
            }
        }
        decoder.start(tokens.len())?;
        let mut position = 0;
        let earlier_kl = measures.rounding.total_kl();
        decoder.logits(tokens, |logits| {
            if let Some(truth) = &truth {
                measures.rounding.add(truth.row(position), logits);
            }
            position += 1;
            if let Some(&next) = tokens.get(position) {
                measures.surprise.add(logits, next);
            }
            Ok(())
        })?;
        let kl = (measures.rounding.total_kl() - earlier_kl) / tokens.len() as f64;
        let explained = match (noise, &truth) {
            (Some(noise), Some(truth)) if kl > USUAL_KL => noise.explained_kl(tokens, truth, kl)?,
            _ => 0.0,
        };
        measures.allowed_kl += explained.max(USUAL_KL) * tokens.len() as f64;
        if let (Some((source, changed)), Some(logits), [_]) = (&mut source, truth, windows)
            && source.has_more_files
        {
            source.known =
                Some(Known { changes: changed.changes.clone(), tokens: tokens.clone(), logits });
        }
    }
    Ok(measures)
}

impl Source {
    /// The reference's logits for the changed source. Several formats of one model share them.
    fn logits(
        &mut self,
        changed: &Changed,
        tokens: &[u32],
        ranks: &Ranks,
        progress: &Progress,
    ) -> Result<Rows> {
        match self.known.take() {
            Some(known) if known.changes == changed.changes && known.tokens == tokens => {
                Ok(known.logits)
            }
            _ => reference::logits(&changed.model, tokens, ranks, progress),
        }
    }
}

/// Whether a perplexity is nearer to a blind guess than any working model's is. A guess has the
/// vocabulary's size; this is a 10th of that for 128,256 tokens, and a 3rd for 512.
pub(crate) fn is_near_chance(perplexity: f64, vocabulary: usize) -> bool {
    perplexity > (vocabulary as f64).powf(0.8)
}

/// Whether the perplexities `before` and `after` rounding are those of master weights. Rounding ruins
/// an ordinary model by orders of magnitude, while masters predict no better as floats than as trits.
pub(crate) fn are_master_weights(before: f64, after: f64, vocabulary: usize) -> bool {
    const TOLERATED_RISE: f64 = 1.5;
    // On a text that the model cannot predict, only a clear gain tells.
    let rise = if is_near_chance(after, vocabulary) { 0.5 } else { TOLERATED_RISE };
    after <= rise * before
}

impl Measures {
    fn add_loss(
        &mut self,
        source: &Source,
        changed: &Changed,
        tokens: &[u32],
        after: &Rows,
        ranks: &Ranks,
        progress: &Progress,
    ) -> Result<()> {
        let before = reference::logits(&source.original, tokens, ranks, progress)?;
        before.iter().zip(after.iter()).for_each(|(before, after)| self.loss.add(before, after));
        for (position, &next) in tokens[1..].iter().enumerate() {
            self.before.add(before.row(position), next);
            self.after.add(after.row(position), next);
        }
        drop(before);
        if let Some(rounded) = source.rounded.as_ref().filter(|_| changed.goes_beyond_rounding()) {
            let between = reference::logits(&rounded.model, tokens, ranks, progress)?;
            between.iter().zip(after.iter()).for_each(|(from, to)| self.later_loss.add(from, to));
        }
        Ok(())
    }

    /// The check `logits`, and a warning if it passes only because rounding explains the divergence.
    pub fn logits(&self, max_kl: Option<f64>) -> (Check, Option<Warning>) {
        let kl = self.rounding.mean_kl();
        if max_kl.is_some() || kl <= USUAL_KL {
            return (judge("logits", self.rounding, max_kl), None);
        }
        let allowed = self.allowed_kl / self.rounding.positions as f64;
        if kl <= allowed {
            let message = format!(
                "the file's predictions are a mean KL of {kl:.3} from the reference decoder's. This \
                 model is unusually sensitive to rounding, which moves the reference about as far; \
                 --max-kl sets a limit"
            );
            return (
                judge("logits", self.rounding, None),
                Some(Warning::new(Code::LargeKl, message)),
            );
        }
        let message = format!("mean KL {kl:.6}, above the {allowed:.3} that rounding explains");
        (Check::failed("logits", message), None)
    }

    /// What the changes cost, if there are any. Rounding by the wrong rule is damage like any other.
    pub fn loss(&self, changed: &Changed, vocabulary: usize, is_wrong_rule: bool) -> Option<Loss> {
        let perplexities = self.before.perplexity().zip(self.after.perplexity());
        let master_weights = !is_wrong_rule
            && changed.changes.iter().any(|c| matches!(c, Change::Rounded(_)))
            && perplexities
                .is_some_and(|(before, after)| are_master_weights(before, after, vocabulary));
        (!changed.changes.is_empty()).then(|| Loss {
            changes: changed.changes.iter().map(Change::to_string).collect(),
            mean_kl: self.loss.mean_kl(),
            top1_agreement: self.loss.top1_agreement(),
            perplexity_before: self.before.perplexity(),
            perplexity_after: self.after.perplexity(),
            master_weights,
            damage: match master_weights {
                true if changed.goes_beyond_rounding() => self.later_loss.mean_kl(),
                true => 0.0,
                false => self.loss.mean_kl(),
            },
        })
    }
}

/// Says so if a model with this `perplexity` is of no use.
pub(crate) fn near_chance(
    perplexity: f64,
    vocabulary: usize,
    loss: Option<&Loss>,
) -> Option<Warning> {
    let before = loss.and_then(|loss| loss.perplexity_before);
    let cause = match before.filter(|&before| !is_near_chance(before, vocabulary)) {
        Some(before) => {
            format!("the changes that were asked for ruined it, for it was {before:.1}")
        }
        None => "it is untrained or broken, or does not know the text's language".to_owned(),
    };
    let message = format!(
        "the model predicts the text little better than chance: its perplexity is {perplexity:.0}, \
         and a blind guess has {vocabulary}; {cause}"
    );
    is_near_chance(perplexity, vocabulary).then(|| Warning::new(Code::NearChance, message))
}

/// The check `perplexity`.
pub(crate) fn gate_perplexity(perplexity: f64, limit: f64) -> Check {
    match perplexity <= limit {
        true => Check::passed("perplexity", format!("{perplexity:.2}, within {limit}")),
        false => Check::failed("perplexity", format!("{perplexity:.2}, above {limit}")),
    }
}

/// The check `loss`, if there is a limit. Without one, a large loss gets a warning.
pub(crate) fn gate_loss(
    loss: Option<&Loss>,
    max_loss: Option<f64>,
) -> (Option<Check>, Option<Warning>) {
    // At this divergence, about one likeliest token in five has changed.
    const LARGE_LOSS: f64 = 0.1;
    let damage = loss.map_or(0.0, |loss| loss.damage);
    let cost = format!("the changes that were asked for cost a mean KL of {damage:.4}");
    match max_loss {
        Some(limit) if damage <= limit => {
            (Some(Check::passed("loss", format!("{cost}, within {limit}"))), None)
        }
        Some(limit) => (Some(Check::failed("loss", format!("{cost}, above {limit}"))), None),
        None => {
            let message =
                format!("{cost}, which is a noticeably other model; --max-loss limits that");
            (None, (damage > LARGE_LOSS).then(|| Warning::new(Code::LargeLoss, message)))
        }
    }
}
