//! `tritpack verify`.

use std::path::PathBuf;
use std::time::Duration;

use tritpack_ternary::text::printable;

use super::console::Outcome;
use super::decoding::{Decoding, read_text};
use crate::{Context, Result, Source, Status, Verification, VerifyOptions, verify};

/// Check a GGUF by decoding it: alone, against its source, or against a running engine
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tritpack verify model.gguf
  tritpack verify model.gguf --against checkpoint/ --text sample.txt
  tritpack verify model.gguf --server http://127.0.0.1:8080
  mpirun -n 4 --hostfile hosts tritpack verify model.gguf --against checkpoint/")]
pub(super) struct Arguments {
    /// The file: plain, the first part of a split, or .zst
    gguf: PathBuf,
    /// Compare weights, settings, tokens and logits with what the file was made from
    #[arg(long, value_name = "SOURCE")]
    against: Option<PathBuf>,
    /// Compare logits over this text, rather than a built-in one
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Fail above this mean KL divergence
    #[arg(long, value_name = "X", default_value_t = 0.02)]
    max_kl: f64,
    /// Check a llama.cpp or ik_llama.cpp server that has the file loaded
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Wait this long for a server that is loading, busy or silent
    #[arg(long, value_name = "SECONDS", default_value_t = 30, requires = "server")]
    server_timeout: u32,
    #[command(flatten)]
    decoding: Decoding,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let options = VerifyOptions::default()
            .against(self.against.map(Source::new))
            .text(self.text.as_deref().map(read_text).transpose()?)
            .max_kl(self.max_kl)
            .server(self.server)
            .server_timeout(Duration::from_secs(self.server_timeout.into()))
            .decoding(self.decoding.options());
        let report = verify(&self.gguf, &options, context)?;
        let verdict = report
            .failure()
            .map_or("passed".into(), |check| format!("FAILED the {} check", check.name));
        let name = printable(&self.gguf.to_string_lossy());
        let mut outcome =
            Outcome::new(&report, format!("{}{name}: {verdict}", describe(&report, "")));
        (outcome.failed, outcome.warnings) = (!report.passed, report.warnings);
        Ok(outcome)
    }
}

/// A line for each check, then for the loss and the sample, each behind `indent`.
pub(super) fn describe(report: &Verification, indent: &str) -> String {
    let line = |status: &str, name: &str, detail: &str| {
        format!("{indent}{status:<8}{name:<16}{}\n", printable(detail))
    };
    let checks = report.checks.iter().map(|check| {
        let status = match check.status {
            Status::Passed => "passed",
            Status::Failed => "FAILED",
            _ => "skipped",
        };
        line(status, check.name, &check.detail)
    });
    let loss = report.loss.iter().map(|loss| {
        let (kl, agreement) = (loss.mean_kl, 100.0 * loss.top1_agreement);
        line(
            "",
            "loss",
            &format!(
                "the changes asked for cost a mean KL of {kl:.4}; same top token at {agreement:.0}%"
            ),
        )
    });
    checks.chain(loss).chain(report.sample.iter().map(|text| line("", "sample", text))).collect()
}
