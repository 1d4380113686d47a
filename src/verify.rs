//! Proving a GGUF file by decoding it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tritpack_packer::Gguf;
use tritpack_runtime::{Settings, Task};
use tritpack_ternary::{Model, Rule};
use tritpack_verify::{Gates, Request, Rounded, RuleTrials, SavedLogits};

use crate::source::Opened;
use crate::{Context, DecodeOptions, Error, Fingerprint, Result, Source, Verification};

/// What to verify a file against. By default it is checked alone.
#[derive(Clone, Debug)]
pub struct VerifyOptions {
    against: Option<Source>,
    ignored_settings: Vec<String>,
    pub(crate) text: Option<String>,
    pub(crate) gates: Gates,
    saved: Option<Arc<SavedLogits>>,
    server: Option<String>,
    server_timeout: Duration,
    decoding: DecodeOptions,
}

impl Default for VerifyOptions {
    fn default() -> Self {
        Self {
            against: None,
            ignored_settings: Vec::new(),
            text: None,
            gates: Gates::default(),
            saved: None,
            server: None,
            server_timeout: Duration::from_secs(30),
            decoding: DecodeOptions::default(),
        }
    }
}

impl VerifyOptions {
    /// Also compares every weight, setting and token with this source, and the logits with the
    /// reference decoder's. Changes that the file records, a rule among them, are repeated on it.
    #[must_use]
    pub fn against(mut self, source: impl Into<Option<Source>>) -> Self {
        self.against = source.into();
        self
    }

    /// Waives the refusal of a key in the file that tritpack does not know, as
    /// [`Source::ignore_setting`] does for a source.
    #[must_use]
    pub fn ignore_setting(mut self, key: impl Into<String>) -> Self {
        self.ignored_settings.push(key.into());
        self
    }

    /// Fails a file whose weights do not have this fingerprint.
    #[must_use]
    pub fn fingerprint(mut self, fingerprint: impl Into<Option<Fingerprint>>) -> Self {
        self.gates.fingerprint = fingerprint.into();
        self
    }

    /// Decodes this text, rather than a built-in one.
    #[must_use]
    pub fn text(mut self, text: impl Into<Option<String>>) -> Self {
        self.text = text.into();
        self
    }

    /// Fails a file whose mean KL divergence from the reference decoder, saved logits or a server is
    /// above this. The default is 0.02, and from the reference also as much as rounding explains.
    #[must_use]
    pub fn max_kl(mut self, limit: f64) -> Self {
        self.gates.max_kl = Some(limit);
        self
    }

    /// Fails a file whose requested changes, such as absmean, cost a mean KL divergence above this.
    #[must_use]
    pub fn max_loss(mut self, limit: f64) -> Self {
        self.gates.max_loss = Some(limit);
        self
    }

    /// Fails a file whose perplexity on the text is above this.
    #[must_use]
    pub fn max_perplexity(mut self, limit: f64) -> Self {
        self.gates.max_perplexity = Some(limit);
        self
    }

    /// Fails on a setting that tritpack has never seen, on a check that could not be made, and on
    /// a model that predicts little better than chance.
    #[must_use]
    pub fn strict(mut self, strict: bool) -> Self {
        self.gates.strict = strict;
        self
    }

    /// Also compares the file with what another framework computed for `tokens`: a row of `logits`
    /// after each token.
    #[must_use]
    pub fn saved_logits(mut self, tokens: Vec<u32>, logits: Vec<f32>) -> Self {
        self.saved = Some(Arc::new(SavedLogits { tokens, logits }));
        self
    }

    /// Also checks the llama.cpp or ik_llama.cpp server at this address, which has the file loaded.
    #[must_use]
    pub fn server(mut self, url: impl Into<Option<String>>) -> Self {
        self.server = url.into();
        self
    }

    /// Waits this long for a server that is loading, busy or silent. The default is 30 seconds.
    #[must_use]
    pub fn server_timeout(mut self, timeout: Duration) -> Self {
        self.server_timeout = timeout;
        self
    }

    /// Decodes the file this way.
    #[must_use]
    pub fn decoding(mut self, options: DecodeOptions) -> Self {
        self.decoding = options;
        self
    }

    /// Refuses options that cannot be used, before anything is read.
    pub(crate) fn check(&self) -> Result<()> {
        self.gates.check()?;
        self.saved.as_deref().map_or(Ok(()), SavedLogits::check)
    }

    fn settings(&self, context: &Context) -> Result<Settings> {
        Ok(Settings { task: Task::verifying(), ..self.decoding.settings(context)? })
    }

    /// `source` under `rule`, and how that rule compares with the others on its `masters`.
    fn rounded(
        &self,
        source: &Source,
        masters: &Model,
        rule: Rule,
        trials: Option<RuleTrials>,
        context: &Context,
    ) -> Result<Rounded> {
        let progress = &context.progress;
        let open = |rule| source.with_rule(Some(rule)).open(progress);
        let model = open(rule)?;
        let trials = match trials {
            None if masters.check_runnable().is_ok() => {
                let settings = self.settings(context)?;
                Some(RuleTrials::run(
                    masters,
                    open,
                    Some(rule),
                    self.text.as_deref(),
                    &settings,
                    progress,
                )?)
            }
            trials => trials,
        };
        Ok(Rounded { rule, model, trials })
    }

    /// Verifies `file` on the current threads.
    fn run(
        &self,
        file: &Gguf,
        model: Result<Model>,
        mmproj: Option<&Path>,
        source: Option<&mut tritpack_verify::Source>,
        context: &Context,
    ) -> Result<Verification> {
        let request = Request {
            text: self.text.as_deref(),
            gates: self.gates,
            saved: self.saved.as_deref(),
            server: self.server.as_deref().map(|url| (url, self.server_timeout)),
            mmproj,
            settings: &self.settings(context)?,
        };
        tritpack_verify::verify(file, model, source, &request, &context.progress)
    }
}

/// Verifies a GGUF file. One that is wrong gives a report that says so, and only one that cannot
/// be opened gives an error.
///
/// ```
/// use tritpack::{Context, VerifyOptions, verify};
///
/// let options = VerifyOptions::default();
/// let refusal = verify("testdata/bitnet", &options, &Context::default()).unwrap_err();
/// assert_eq!(refusal.code(), "usage");
/// ```
pub fn verify(
    file: impl Into<PathBuf>,
    options: &VerifyOptions,
    context: &Context,
) -> Result<Verification> {
    options.check()?;
    let file = Source::new(file);
    let progress = &context.progress;
    context.install(|| {
        let location = file.locate(progress)?;
        if !location.is_gguf {
            let message = format!("`{}` is not a GGUF file", file.path().display());
            let hint = "verify a GGUF, and name its checkpoint with --against";
            return Err(Error::usage(message, hint));
        }
        let VerifyOptions { gates, server, saved, .. } = options;
        let has_logits = saved.is_some();
        let shared = format!("{gates:?}, --server {server:?}, --logits {has_logits}");
        context.ranks.agree("options", shared)?;

        let file = Gguf::open(&location.path, progress)?;
        // A file that holds no model gets a report that says why.
        let model = file.model(None);
        if let Ok(mut model) = model.clone() {
            model.ignore_settings(&options.ignored_settings);
            model.check_settings().map_err(|error| error.in_file(&location.path))?;
        }
        let open = |source: &Source| {
            let source = source.as_read_for(&file);
            let original = source.open(progress)?;
            if file.is_mmproj() {
                return Ok(tritpack_verify::Source::new(tower_of(original)?, None));
            }
            let rule = tritpack_verify::Source::rule_between(&file, &original);
            let rounded = rule.map(|rule| options.rounded(&source, &original, rule, None, context));
            Ok(tritpack_verify::Source::new(original, rounded.transpose()?))
        };
        let mut source = options.against.as_ref().map(open).transpose()?;
        let mmproj = file.mmproj_path();
        mmproj.iter().try_for_each(|path| location.download_beside(path, progress))?;
        options.run(&file, model, mmproj.as_deref(), source.as_mut(), context)
    })
}

/// What an `mmproj` file is verified against.
fn tower_of(source: Model) -> Result<Model> {
    if source.is_mmproj() {
        return Ok(source);
    }
    source.vision.map(|tower| *tower).ok_or_else(|| {
        let message = format!("`{}` has no whole vision tower to compare with", source.name);
        Error::usage(message, "name the checkpoint that the mmproj file was made from")
    })
}

/// Verifies the files of one conversion, which share its open source and the reference's work.
pub(crate) struct OutputVerifier<'a> {
    source: tritpack_verify::Source,
    options: &'a VerifyOptions,
    context: &'a Context,
}

impl<'a> OutputVerifier<'a> {
    pub(crate) fn new(
        opened: &Opened,
        options: &'a VerifyOptions,
        context: &'a Context,
    ) -> Result<Self> {
        let Opened { model, settled, trials, .. } = opened;
        let source = match settled.rule {
            Some(rule) => {
                let original = settled.with_rule(None).open(&context.progress)?;
                let was_rounded = original.provenance.changes != model.provenance.changes;
                let rounded = was_rounded
                    .then(|| options.rounded(settled, &original, rule, trials.clone(), context));
                tritpack_verify::Source::new(original, rounded.transpose()?)
            }
            None => tritpack_verify::Source::new(model.clone(), None),
        };
        Ok(Self { source, options, context })
    }

    /// Verifies a file that was just written and its `mmproj`, whatever their names.
    pub(crate) fn verify(
        &mut self,
        path: &Path,
        mmproj: Option<&Path>,
        is_last: bool,
    ) -> Result<Verification> {
        self.source.has_more_files = !is_last;
        let file = Gguf::open(path, &self.context.progress)?;
        self.options.run(&file, file.model(None), mmproj, Some(&mut self.source), self.context)
    }
}
