//! Proves a file: alone, against its source, and against an engine that has it loaded.
//!
//! Checks go from the cheap to the dear. Those that compare settings are all made; after any
//! failure, those that read or decode are skipped.

mod decoding;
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
use crate::engine::fingerprint;

use crate::{Settings, Tokenizer};

/// From the King James Bible, Lincoln and Austen: plain prose that any English model can follow.
const TEXT: &str = "In the beginning God created the heaven and the earth. And the earth was \
    without form, and void; and darkness was upon the face of the deep.\nFour score and seven years \
    ago our fathers brought forth on this continent a new nation, conceived in liberty.\nIt is a \
    truth universally acknowledged, that a single man in possession of a good fortune must be in \
    want of a wife.";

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
        match (&model.check_runnable(), &tokenizer) {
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
