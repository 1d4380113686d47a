//! What a verification found.

use serde::Serialize;
use tritpack_ternary::Warning;

/// How a check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It found nothing wrong.
    Passed,
    /// It found a difference or damage.
    Failed,
    /// It could not be made, or an earlier failure left it without meaning.
    Skipped,
}

/// One question that was asked of a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// `digests`, `structure`, `tokenizer`, `hyperparameters`, `vocabulary`, `template`,
    /// `weights`, `decode`, `logits` or `server`.
    pub name: &'static str,
    /// The answer.
    pub status: Status,
    /// What was compared, or the first thing that differs.
    pub detail: String,
}

/// What the changes that were asked for cost, measured between two runs of the reference decoder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Loss {
    /// The changes, as the file records them.
    pub changes: Vec<String>,
    /// The mean KL divergence from the source to the changed source.
    pub mean_kl: f64,
    /// The share of positions at which both have the same likeliest token.
    pub top1_agreement: f64,
}

/// The verdict on a file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether no check failed.
    pub passed: bool,
    /// The checks, in the order they were made.
    pub checks: Vec<Check>,
    /// The mean KL divergence from the reference decoder on the source to the file.
    pub mean_kl: Option<f64>,
    /// The share of positions at which both have the same likeliest token.
    pub top1_agreement: Option<f64>,
    /// The cost of `--absmean`, `--lossy` and `--embeddings`, which does not fail a file.
    pub loss: Option<Loss>,
    /// A prompt and the file's greedy continuation of it.
    pub sample: Option<String>,
    /// What else the user should know.
    pub warnings: Vec<Warning>,
}

impl Verification {
    /// The first check that failed.
    pub fn failure(&self) -> Option<&Check> {
        self.checks.iter().find(|check| check.status == Status::Failed)
    }
}

/// A check's status and detail.
pub(super) type Finding = (Status, String);

pub(super) fn passed(detail: impl Into<String>) -> Finding {
    (Status::Passed, detail.into())
}

pub(super) fn failed(detail: impl ToString) -> Finding {
    (Status::Failed, detail.to_string())
}

pub(super) fn skipped(detail: impl ToString) -> Finding {
    (Status::Skipped, detail.to_string())
}
