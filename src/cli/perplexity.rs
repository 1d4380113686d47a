//! `tritpack perplexity`.

use std::path::PathBuf;

use super::console::Outcome;
use super::decoding::{Decoding, read_text};
use crate::{Absmean, Context, Decoder, Result, Source};

/// Measure how well a model predicts a text
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tritpack perplexity model.gguf --text wiki.test.raw --context 2048"
)]
pub(super) struct Arguments {
    /// A GGUF, a checkpoint's folder, or hf:owner/name
    source: PathBuf,
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Score separate windows of this many tokens [default: 512, or the model's context if less]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Quantize float projections first, as `convert --absmean` would
    #[arg(long, value_name = "RULE", num_args = 0..=1, require_equals = true, default_missing_value = "tensor")]
    absmean: Option<Absmean>,
    #[command(flatten)]
    decoding: Decoding,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let text = read_text(&self.text)?;
        let source = Source::new(self.source).absmean(self.absmean);
        let mut decoder = Decoder::load(&source, &self.decoding.options(), context)?;
        let score = decoder.perplexity(&text, self.context)?;
        let line = format!(
            "perplexity {:.4} over {} tokens, in windows of {}",
            score.perplexity, score.token_count, score.context
        );
        let mut outcome = Outcome::new(&score, line);
        outcome.warnings = decoder.warnings().to_vec();
        Ok(outcome)
    }
}
