//! `tritpack inspect`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tritpack_ternary::Code;

use super::console::Outcome;
use crate::{Absmean, Audit, Context, Detail, Error, InspectOptions, Result, Source, Warning};

const EXAMPLES: &str = "\
Examples:
  tritpack inspect hf:microsoft/bitnet-b1.58-2B-4T
  tritpack inspect out/*.gguf --markdown --html report.html
  tritpack inspect model.gguf --tensors --csv > tensors.csv
  tritpack inspect model.gguf --max-bits-per-weight 1.7";

/// Audit zero density and bits per weight, as stored and in every format
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Arguments {
    /// A checkpoint folder, a GGUF, or hf:owner/name[@revision][/file.gguf]
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Audit what absmean would make of float weights: tensor, tensor-bf16, row or a group size
    #[arg(long, value_name = "RULE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "tensor")]
    absmean: Option<Absmean>,
    /// List every tensor, layer and role
    #[arg(long)]
    tensors: bool,
    /// Print CSV: a row for each model, or with --tensors for each tensor
    #[arg(long, conflicts_with_all = ["markdown", "json"])]
    csv: bool,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also write a self-contained page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Measure each format's size under zstd, which takes as long as converting to it
    #[arg(long)]
    measure_zstd: bool,
    /// Exit 1 if a model's ternary tensors take more bits per weight than this
    #[arg(long, value_name = "X", value_parser = positive)]
    max_bits_per_weight: Option<f64>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number.is_finite() && number > 0.0);
    number.ok_or("expected a number above zero, such as 1.7")
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let sources: Vec<_> =
            self.sources.iter().map(|path| Source::new(path).absmean(self.absmean)).collect();
        self.html.as_deref().map_or(Ok(()), check_page_path)?;
        let options = InspectOptions::default().measure_zstd(self.measure_zstd);
        let mut inspection = crate::inspect(&sources, &options, context)?;

        let over = |audit| over_limit(audit, self.max_bits_per_weight?);
        let excesses: Vec<Warning> = inspection.audits().filter_map(over).collect();
        inspection.warnings.extend(excesses.iter().cloned());
        let error = inspection.error().cloned();
        let is_empty = inspection.audits().next().is_none();
        let unwritten = self.html.as_deref().filter(|_| !is_empty).and_then(|path| {
            write_page(path, &inspection.to_html()).err().map(|e| Error::io("write", path, &e))
        });

        let detail = if self.tensors { Detail::Tensors } else { Detail::Summary };
        let text = match self {
            // The error says it all.
            _ if is_empty && sources.len() == 1 => String::new(),
            Self { csv: true, .. } => inspection.to_csv(detail),
            Self { markdown: true, .. } => inspection.to_markdown(detail),
            _ => inspection.to_text(detail),
        };
        let mut outcome = Outcome::new(&inspection, text);
        (outcome.failed, outcome.error) = (!excesses.is_empty(), error.or(unwritten));
        // Findings are part of the report, except in CSV, which has no place for them.
        let findings: HashSet<_> =
            inspection.audits().flat_map(|a| &a.findings).map(|f| &f.message).collect();
        let is_news = |warning: &&Warning| self.csv || !findings.contains(&warning.message);
        outcome.warnings = inspection.warnings.iter().filter(is_news).cloned().collect();
        Ok(outcome)
    }
}

fn over_limit(audit: &Audit, limit: f64) -> Option<Warning> {
    // A model without ternary tensors must not pass for having nothing to measure.
    let bits = audit.ternary.bits_per_weight.or(audit.file_bits_per_weight)?;
    let message =
        format!("`{}` takes {bits:.4} bits per weight, above the limit of {limit}", audit.source);
    (bits > limit).then(|| Warning::new(Code::BitsPerWeightExceeded, message))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses a wrong path before the audit rather than after it.
fn check_page_path(path: &Path) -> Result<()> {
    fs::metadata(folder(path)).map_err(|cause| Error::io("write", path, &cause))?;
    // In `inspect --html *.gguf` the first model would be taken for the page.
    let is_page = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("html"));
    let is_taken = fs::metadata(path).is_ok_and(|old| old.is_dir() || !is_page && old.len() > 0);
    if is_taken {
        let message = format!("`{}` exists, and is not an .html file", path.display());
        return Err(Error::refused(
            Code::OutputExists,
            message,
            "name the page: --html report.html",
        ));
    }
    Ok(())
}

/// Replaces a file only with a whole page. A pipe or a device is written to as it is.
fn write_page(path: &Path, page: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|old| !old.is_file()) {
        return fs::write(path, page);
    }
    // A page is for sharing, so it gets the usual permissions, not a temporary file's.
    let mut file = tempfile::Builder::new().make_in(folder(path), |name| File::create_new(name))?;
    file.write_all(page.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
