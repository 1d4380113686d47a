//! Proves a file: alone, against its source, and against an engine that has it loaded.
//!
//! Checks go from the cheap to the dear. Those that compare settings are all made; after any
//! failure, those that read or decode are skipped.

mod report;
#[cfg(feature = "server")]
mod server;
mod settings;
mod weights;

use std::path::Path;
use std::time::Duration;

use tritpack_packer::Gguf;
use tritpack_ternary::absmean::Absmean;
use tritpack_ternary::{Change, Error, ErrorKind, Model, Progress, Result, Warning};

pub use self::report::{Check, Loss, Status, Verification};
use self::report::{Finding, failed, passed, skipped};
use crate::decoder::fingerprint;
use crate::score::{Divergence, windows};
use crate::{Decoder, Sampler, Settings, Tokenizer, reference};

/// From the King James Bible, Lincoln and Austen: plain prose that any English model can follow.
const TEXT: &str = "In the beginning God created the heaven and the earth. And the earth was \
    without form, and void; and darkness was upon the face of the deep.\nFour score and seven years \
    ago our fathers brought forth on this continent a new nation, conceived in liberty.\nIt is a \
    truth universally acknowledged, that a single man in possession of a good fortune must be in \
    want of a wife.";
const SAMPLE_PROMPT: &str = "In the beginning";
const SAMPLE_TOKENS: usize = 32;
/// The most tokens decoded together, which bounds the logits that are held.
const WINDOW: usize = 256;

/// Opens the source, with absmean for floats that are not ternary if a rule is given.
pub type OpenSource<'a> = &'a (dyn Fn(Option<Absmean>) -> Result<Model> + Sync);

/// What to verify a file against, and how.
pub struct Request<'a> {
    /// What the file was made from.
    pub source: Option<OpenSource<'a>>,
    /// The text to compare logits over, in place of the built-in one.
    pub text: Option<&'a str>,
    /// The mean KL divergence above which a file fails.
    pub max_kl: f64,
    /// A llama.cpp server's address, and how long to wait for each answer.
    pub server: Option<(&'a str, Duration)>,
    /// How to decode.
    pub settings: &'a Settings,
}

/// Makes every check that `request` allows. Only input that cannot be opened at all is an error.
pub fn verify(path: &Path, request: &Request, progress: &Progress) -> Result<Verification> {
    let mut verifier = Verifier { request, progress, report: Verification::default() };
    verifier.run(path)?;
    let mut report = verifier.report;
    let (source, server) = (request.source.is_some(), request.server.is_some());
    let planned = [
        ("structure", true),
        ("tokenizer", true),
        ("hyperparameters", source),
        ("vocabulary", source),
        ("template", source),
        ("weights", source),
        ("decode", true),
        ("logits", source),
        ("server", server),
    ];
    report.passed = report.failure().is_none();
    let detail =
        if report.passed { "the model cannot be decoded" } else { "an earlier check failed" };
    for (name, _) in planned.into_iter().filter(|&(_, wanted)| wanted) {
        if report.checks.iter().all(|check| check.name != name) {
            report.checks.push(Check { name, status: Status::Skipped, detail: detail.into() });
        }
    }
    Ok(report)
}

/// Is the same for ranks that see one file on a shared disk, and differs between copies of it.
fn identity(path: &Path) -> String {
    let times = path.metadata().ok().map(|file| (file.created().ok(), file.modified().ok()));
    format!("{:?} {times:?}", path.canonicalize().ok())
}

/// Whether an error says that a file is wrong, rather than beyond us.
fn is_damage(error: &Error) -> bool {
    matches!(error.code(), "inconsistent" | "invalid_metadata" | "invalid_tokenizer" | "non_finite")
}

/// The source as it is, and as the changes that the file records make it.
struct Sources {
    original: Model,
    changed: Model,
    changes: Vec<Change>,
}

struct Verifier<'a> {
    request: &'a Request<'a>,
    progress: &'a Progress,
    report: Verification,
}

impl Verifier<'_> {
    /// Records a finding, and says whether all is well so far.
    fn record(&mut self, name: &'static str, (status, detail): Finding) -> bool {
        self.report.checks.push(Check { name, status, detail });
        self.report.failure().is_none()
    }

    fn run(&mut self, path: &Path) -> Result<()> {
        let (file, copy) = (&Gguf::open(path, self.progress)?, identity(path));
        let (ranks, progress) = (&self.request.settings.ranks, self.progress);
        // A source that cannot be opened is the user's mistake, and is worth hearing of first.
        let original = self.request.source.map(|open| open(None)).transpose()?;
        if ranks.count() > 1 {
            let digests = file.stored().iter().filter_map(|tensor| tensor.digest);
            let digest = digests.fold(0, |all: u64, one| all.rotate_left(5) ^ one);
            ranks.agree(
                "model digest",
                format!("{digest:016x} over {} tensors", file.stored().len()),
            )?;
            ranks.agree(
                "source",
                original.as_ref().map(fingerprint).transpose()?.unwrap_or_default(),
            )?;
        }
        if !self.record("digests", weights::digests(file, &copy, ranks, progress)?) {
            return Ok(());
        }
        let Some(model) = self.structure(file)? else { return Ok(()) };
        self.report.warnings.clone_from(&model.warnings);
        let tokenizer = Tokenizer::new(&model);
        self.record("tokenizer", round_trip(&tokenizer));

        let sources = original.map(|original| self.compare(&model, original)).transpose()?;
        if self.report.failure().is_some() {
            return Ok(());
        }
        match (&model.architecture, &tokenizer) {
            (Ok(_), Ok(tokenizer)) => self.decode(&model, tokenizer, sources),
            (Err(unknown), _) | (_, Err(unknown)) if self.request.server.is_some() => {
                Err(unknown.clone())
            }
            (Err(unknown), _) | (_, Err(unknown)) => {
                self.report.warnings.push(Warning::new(
                    "not_decoded",
                    format!("the file was not decoded: {unknown}"),
                ));
                self.record("decode", skipped(unknown));
                Ok(())
            }
        }
    }

    fn structure(&mut self, file: &Gguf) -> Result<Option<Model>> {
        let model = match file.check_padding().and_then(|()| file.model(None)) {
            Err(error)
                if error.kind() == ErrorKind::Refused
                    && !error.code().starts_with("unsupported") =>
            {
                self.record("structure", failed(error));
                return Ok(None);
            }
            outcome => outcome?,
        };
        let mismatch =
            model.architecture.as_ref().err().filter(|e| is_damage(e)).map(Error::to_string);
        let unreadable = weights::readable(&model, &self.request.settings.ranks, self.progress)?;
        let sound = || passed(format!("all {} tensors are whole and valid", model.tensors.len()));
        let finding = mismatch.or(unreadable).map_or_else(sound, failed);
        Ok(self.record("structure", finding).then_some(model))
    }

    fn compare(&mut self, file: &Model, original: Model) -> Result<Sources> {
        self.record("hyperparameters", settings::hyperparameters(file, &original));
        self.record("vocabulary", settings::vocabulary(file, &original));
        self.record("template", settings::template(file, &original));
        let changes = file.provenance.requests_since(&original.provenance);
        let rule = changes.iter().find_map(|change| match change {
            Change::Absmean(rule) => Some(*rule),
            _ => None,
        });
        let mut changed = match self.request.source {
            Some(open) if rule.is_some() => open(rule)?,
            _ => original.clone(),
        };
        if self.report.failure().is_none() {
            // Without later changes the rows stay in the source's order, so that the reference
            // decoder also checks their permutation.
            if changes.len() > usize::from(rule.is_some()) {
                changed = changed.in_gguf_order();
            }
            changes.iter().try_for_each(|change| changed.apply(change, self.progress))?;
            let (ranks, ordered) = (&self.request.settings.ranks, changed.in_gguf_order());
            self.record("weights", weights::compare(file, &ordered, ranks, self.progress)?);
        }
        Ok(Sources { original, changed, changes })
    }

    fn decode(
        &mut self,
        model: &Model,
        tokenizer: &Tokenizer,
        sources: Option<Sources>,
    ) -> Result<()> {
        let length = model.architecture()?.context.min(WINDOW);
        let tokens = tokenizer.encode(self.request.text.unwrap_or(TEXT))?;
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
        let ranks = &self.request.settings.ranks;
        let tokens = &tokens[..tokens.len().min(server::POSITIONS)];
        let logits = decoder.all_logits(tokens)?;
        // Every rank had to decode, but one voice is enough for the server.
        if ranks.rank() > 0 {
            return Ok(skipped("rank 0 asks the server"));
        }
        let server = server::Server::new(url, patience, self.progress)?;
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
        Err(Error::usage(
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

fn round_trip(tokenizer: &Result<Tokenizer>) -> Finding {
    let returned =
        tokenizer.as_ref().map_err(Error::clone).and_then(|t| t.decode(&t.encode(TEXT)?));
    match returned {
        Ok(text) if text.trim_start() == TEXT => {
            passed("a text comes back unchanged from its tokens")
        }
        Ok(text) => failed(format!("a text comes back from its tokens as {text:?}")),
        Err(error) if is_damage(&error) => failed(error),
        Err(error) => skipped(error),
    }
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
