//! The checks that decode: a sample, and logits beside the reference decoder's or a server's.

use std::time::Duration;

use tritpack_ternary::{Change, Model, Result};

use super::report::{Finding, failed, passed};
use super::{Loss, Sources, Status, TEXT, Verifier, is_damage};
use crate::score::{Divergence, windows};
use crate::{Decoder, Sampler, Tokenizer, reference};

const SAMPLE_PROMPT: &str = "In the beginning";
const SAMPLE_TOKENS: usize = 32;
/// Room for the built-in text in any real vocabulary. A tiny one gets less of it, not a longer run.
const BUILT_IN_TOKENS: usize = 128;
/// The most tokens decoded together, which bounds the logits that are held.
const WINDOW: usize = 256;

impl Verifier<'_> {
    pub(super) fn decode(
        &mut self,
        model: &Model,
        tokenizer: &Tokenizer,
        sources: Option<Sources>,
    ) -> Result<()> {
        let length = model.architecture()?.context.min(WINDOW);
        let mut tokens = tokenizer.encode(self.request.text.unwrap_or(TEXT))?;
        if self.request.text.is_none() {
            tokens.truncate(BUILT_IN_TOKENS);
        }
        crate::check_length(tokens.len() - usize::from(tokenizer.bos().is_some()), usize::MAX)?;
        self.request.settings.ranks.agree_on_tokens(&tokens)?;
        let texts = windows(&tokens, tokenizer.bos(), length);
        let mut decoder = Decoder::load(model, self.request.settings, self.progress)?;
        let footprint = decoder.footprint();
        self.progress.begin("decoding", SAMPLE_TOKENS as u64);
        let finding = match sample(&mut decoder, tokenizer, length) {
            Err(error) if is_damage(&error) => failed(error),
            sample => {
                self.report.sample = Some(sample?);
                passed(format!(
                    "on the {} kernel, in the {} layout",
                    footprint.kernel,
                    footprint.layout.name()
                ))
            }
        };
        if !self.record("decode", finding) {
            return Ok(());
        }
        if let Some(sources) = sources {
            let finding = self.logits(&mut decoder, &sources, &texts)?;
            self.record("logits", finding);
        }
        if let Some(address) = self.request.server {
            let finding = self.server(address, &mut decoder, tokenizer, &texts[0])?;
            self.record("server", finding);
        }
        Ok(())
    }

    fn logits(
        &mut self,
        decoder: &mut Decoder,
        sources: &Sources,
        texts: &[Vec<u32>],
    ) -> Result<Finding> {
        let (ranks, progress) = (&self.request.settings.ranks, self.progress);
        let passes = texts.len() as u64 * if sources.changes.is_empty() { 1 } else { 2 };
        let weights: u64 =
            sources.original.tensors.iter().map(|tensor| tensor.shape.weights()).sum();
        progress.begin("comparing logits", passes * weights / ranks.count() as u64);
        let (mut error, mut loss) = (Divergence::default(), Divergence::default());
        for text in texts {
            let truth = reference::logits(&sources.changed, text, ranks, progress)?;
            decoder.start(text.len())?;
            decoder.logits(text, |logits| {
                error.add(&truth[error.positions % texts[0].len()], logits);
                Ok(())
            })?;
            if !sources.changes.is_empty() {
                let original = reference::logits(&sources.original, text, ranks, progress)?;
                original.iter().zip(&truth).for_each(|(before, after)| loss.add(before, after));
            }
        }
        self.report.mean_kl = Some(error.mean_kl());
        self.report.top1_agreement = Some(error.top1_agreement());
        self.report.loss = (!sources.changes.is_empty()).then(|| Loss {
            changes: sources.changes.iter().map(Change::to_string).collect(),
            mean_kl: loss.mean_kl(),
            top1_agreement: loss.top1_agreement(),
        });
        Ok(judge(error, self.request.max_kl))
    }

    #[cfg(feature = "server")]
    fn server(
        &self,
        (url, patience): (&str, Duration),
        decoder: &mut Decoder,
        tokenizer: &Tokenizer,
        tokens: &[u32],
    ) -> Result<Finding> {
        use super::server::{POSITIONS, Server};

        let ranks = &self.request.settings.ranks;
        let tokens = &tokens[..tokens.len().min(POSITIONS)];
        let logits = decoder.all_logits(tokens)?;
        // Every rank had to decode, but one voice is enough for the server.
        if ranks.rank() > 0 {
            return Ok(super::skipped("rank 0 asks the server"));
        }
        let server = Server::new(url, patience, self.progress)?;
        if let Some(difference) = server.compare_tokens(tokenizer, TEXT)? {
            return Ok(failed(difference));
        }
        Ok(match server.compare_predictions(tokens, &logits)? {
            Ok(divergence) => judge(divergence, self.request.max_kl),
            Err(difference) => failed(difference),
        })
    }

    #[cfg(not(feature = "server"))]
    fn server(
        &self,
        _: (&str, Duration),
        _: &mut Decoder,
        _: &Tokenizer,
        _: &[u32],
    ) -> Result<Finding> {
        Err(tritpack_ternary::Error::usage(
            "this build has no network code for --server",
            "build with the `hub` feature",
        ))
    }
}

fn judge(divergence: Divergence, max_kl: f64) -> Finding {
    let (kl, agreement) = (divergence.mean_kl(), 100.0 * divergence.top1_agreement());
    let (verdict, relation) =
        if kl <= max_kl { (Status::Passed, "within") } else { (Status::Failed, "above") };
    let positions = divergence.positions;
    (
        verdict,
        format!(
            "mean KL {kl:.6}, {relation} {max_kl}; same top token at {agreement:.0}% of {positions} positions"
        ),
    )
}

/// A line that the model writes.
fn sample(decoder: &mut Decoder, tokenizer: &Tokenizer, context: usize) -> Result<String> {
    let mut tokens = tokenizer.encode(SAMPLE_PROMPT)?;
    tokens.truncate(context);
    decoder.generate(&tokens.clone(), SAMPLE_TOKENS, &mut Sampler::greedy(), |token| {
        tokens.push(token);
        Ok(!tokenizer.is_stop(token))
    })?;
    Ok(tokenizer.decode(&tokens)?.split_whitespace().collect::<Vec<_>>().join(" "))
}
