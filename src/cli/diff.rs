//! `tritpack diff`.

use std::path::PathBuf;

use super::console::Outcome;
use super::decoding::read_text;
use super::show::{percent, table};
use super::source::SourceFlags;
use crate::{Context, DiffOptions, Difference, Flips, Result, Setting, diff};

/// The most lines of one kind that are shown. `--json` has more.
const SHOWN: usize = 20;

/// Say which trits, scales, settings and tokens differ between two models
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tritpack diff downloaded.gguf checkpoint/
  tritpack diff base/ tuned/ --absmean --tensors --text sample.txt

The exit code is 0 if the two are one model, and 1 if they differ.")]
pub(super) struct Arguments {
    /// A checkpoint folder, a GGUF, or hf:owner/name[@revision]
    a: PathBuf,
    /// The model to compare it with, in any storage
    b: PathBuf,
    #[command(flatten)]
    source_flags: SourceFlags,
    /// Show a line for each tensor that differs
    #[arg(long)]
    tensors: bool,
    /// Also give the mean KL divergence from A to B over this text
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let text = self.text.as_deref().map(read_text).transpose()?;
        let [a, b] = [self.a, self.b].map(|path| self.source_flags.source(path));
        let report = diff(&a, &b, &DiffOptions::default().text(text), context)?;

        let verdict = if report.same { "A and B are one model." } else { "A and B differ." };
        let parts = [
            Some(summary(&report)),
            if self.tensors { tensors(&report) } else { None },
            settings("setting", &report.settings),
            settings("harmless difference", &report.notes),
            Some(verdict.to_owned()),
        ];
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n");
        let mut outcome = Outcome::new(&report, text);
        outcome.failed = !report.same;
        outcome.warnings = report.warnings;
        Ok(outcome)
    }
}

const DIRECTIONS: [&str; 6] = ["-1 to 0", "-1 to 1", "0 to -1", "0 to 1", "1 to -1", "1 to 0"];

/// The counts in the order of [`DIRECTIONS`].
fn by_direction(flips: &Flips) -> [u64; 6] {
    [
        flips.negative_to_zero,
        flips.negative_to_positive,
        flips.zero_to_negative,
        flips.zero_to_positive,
        flips.positive_to_negative,
        flips.positive_to_zero,
    ]
}

fn summary(report: &Difference) -> String {
    let Difference { weight_count, flipped_count, rescaled_count, .. } = *report;
    let mut rows = Vec::new();
    let mut add = |name: &str, text: String| rows.push(vec![name.to_owned(), text]);

    let moved = report.tensors.iter().filter(|tensor| tensor.flipped_count > 0).count();
    let share = percent(flipped_count as f64 / weight_count.max(1) as f64);
    let place = format!("{moved} of {} tensors", report.tensors.len());
    add("trits", format!("{flipped_count} of {weight_count} changed ({share}), in {place}"));
    if flipped_count > 0 {
        let counts = DIRECTIONS.iter().zip(by_direction(&report.flips));
        let counts: Vec<String> = counts.map(|(name, count)| format!("{name}: {count}")).collect();
        add("directions", counts.join(", "));
    }
    let largest = 100.0 * report.max_scale_change;
    match rescaled_count {
        0 => add("scales", "none changed".to_owned()),
        _ => add("scales", format!("changed for {rescaled_count} weights, by up to {largest:.3}%")),
    }
    match &report.other_tensors[..] {
        [] => add("other tensors", "none changed".to_owned()),
        all if all.iter().all(|tensor| tensor.within_type_error) => {
            add("other tensors", format!("{} changed, each within its type's error", all.len()));
        }
        all => add("other tensors", format!("{} changed, the first `{}`", all.len(), all[0].name)),
    }
    add("settings", format!("{} differ", report.setting_count));
    if let Some((kl, agreement)) = report.mean_kl.zip(report.top1_agreement) {
        let agreement = 100.0 * agreement;
        add("predictions", format!("mean KL {kl:.6}; same top token at {agreement:.0}%"));
    }
    table(rows, 0..0)
}

fn tensors(report: &Difference) -> Option<String> {
    let header = ["tensor", "weights", "changed"].into_iter().chain(DIRECTIONS).chain(["scales"]);
    let mut rows = vec![header.map(str::to_owned).collect::<Vec<_>>()];
    for tensor in report.tensors.iter().filter(|t| t.flipped_count + t.rescaled_count > 0) {
        let counts = [tensor.weight_count, tensor.flipped_count].into_iter();
        let counts = counts.chain(by_direction(&tensor.flips)).map(|count| count.to_string());
        let scales = format!("{:.3}%", 100.0 * tensor.max_scale_change);
        rows.push([tensor.name.clone()].into_iter().chain(counts).chain([scales]).collect());
    }
    for tensor in &report.other_tensors {
        let [weights, changed] = [tensor.weight_count, tensor.changed_count].map(|n| n.to_string());
        rows.push(vec![tensor.name.clone(), weights, changed]);
    }
    (rows.len() > 1).then(|| table(rows, 1..10))
}

fn settings(title: &str, settings: &[Setting]) -> Option<String> {
    let mut rows = vec![[title, "A", "B"].map(str::to_owned).to_vec()];
    for Setting { name, a, b, .. } in settings.iter().take(SHOWN) {
        rows.push(vec![name.clone(), a.clone(), b.clone()]);
    }
    if settings.len() > SHOWN {
        rows.push(vec!["and more, which --json lists".to_owned()]);
    }
    (!settings.is_empty()).then(|| table(rows, 0..0))
}
