//! Where a model is, and how to read it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tritpack_converter::{Location, Needed, OpenOptions, SourceName, Watch};
use tritpack_packer::Gguf;
use tritpack_runtime::{Settings, Task};
use tritpack_ternary::{Change, Code, Model, Rule, Sampling};
use tritpack_verify::{RuleTrials, vocabulary_rule};

use crate::{Absmax, Absmean, Error, Progress, Result, Warning};

/// A model to read: a checkpoint's folder or a file in it, a file of weights alone, a GGUF file
/// (plain, split or `.zst`), `hf:owner/name[@revision][/file]`, or the address of a page on the
/// Hugging Face Hub.
///
/// Nothing is read until a task takes it, and a mistyped path never starts a download.
///
/// ```
/// use tritpack::{Absmean, Source};
///
/// let source = Source::new("testdata/bitcpm-master").absmean(Absmean::Row);
/// assert!(source.path().is_dir());
/// ```
#[derive(Clone, Debug, Default)]
pub struct Source {
    path: PathBuf,
    pub(crate) rule: Option<Rule>,
    pub(crate) finds_rule: bool,
    ignored_settings: Vec<String>,
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) weights_only: bool,
    /// Whether a GGUF's vision tower is read from the `mmproj` file beside it.
    pub(crate) reads_mmproj: bool,
    /// The text that rules are tried on, in place of the built-in one.
    pub(crate) trial_text: Option<String>,
    /// Whether a setting that may change the model is only a warning, for tasks that do not run it.
    carries_unknown_settings: bool,
    /// The sample that it is opened for, if it is not read whole.
    pub(crate) sampling: Option<Arc<Sampling>>,
}

/// A source that is open.
pub(crate) struct Opened {
    pub model: Model,
    /// Tells later whether the files are still the ones that were opened.
    pub watch: Watch,
    /// The source with its place and its rule settled, so that neither is looked for twice.
    pub settled: Source,
    /// How each rule did, if they were tried.
    pub trials: Option<RuleTrials>,
}

impl Source {
    /// The model at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// Takes float projections that are not ternary for master weights, and rounds them by `rule`.
    /// Weights that are ternary already, or whose config declares a rule, are not affected.
    #[must_use]
    pub fn absmean(mut self, rule: impl Into<Option<Absmean>>) -> Self {
        let other = self.rule.filter(|rule| !matches!(rule, Rule::Absmean(_)));
        self.rule = rule.into().map(Rule::Absmean).or(other);
        self
    }

    /// Instead of [`absmean`](Self::absmean), rounds as ternary-qat does, which includes the
    /// embedding and the head.
    #[must_use]
    pub fn absmax(mut self, rule: impl Into<Option<Absmax>>) -> Self {
        let other = self.rule.filter(|rule| !matches!(rule, Rule::Absmax(_)));
        self.rule = rule.into().map(Rule::Absmax).or(other);
        self
    }

    /// Unless a rule is given, tries each known one on a text and takes the best, as
    /// `--absmean=auto` does. A model that none of them leaves working is refused. If the
    /// projections are ternary already, the embedding and the head are tried.
    #[must_use]
    pub fn find_rule(mut self, find: bool) -> Self {
        self.finds_rule = find;
        self
    }

    /// Waives the refusal of a setting that tritpack does not know, or of `auto_map`. A file that
    /// is made from the source records that.
    #[must_use]
    pub fn ignore_setting(mut self, key: impl Into<String>) -> Self {
        self.ignored_settings.push(key.into());
        self
    }

    /// Takes a checkpoint's tokenizer and chat templates from another source.
    #[must_use]
    pub fn tokenizer(mut self, source: impl Into<PathBuf>) -> Self {
        self.tokenizer = Some(source.into());
        self
    }

    /// The path or address, as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What was asked for, as a manifest records it.
    pub(crate) fn request(&self) -> serde_json::Value {
        let auto = || self.finds_rule.then(|| "absmean=auto".to_owned());
        serde_json::json!({
            "path": self.path.to_string_lossy(),
            "rule": self.rule.map(|rule| rule.to_string()).or_else(auto),
            "ignore_setting": self.ignored_settings,
            "tokenizer": self.tokenizer.as_deref().map(Path::to_string_lossy),
        })
    }

    /// The same source, for a task that carries settings along without depending on them.
    pub(crate) fn carrying_unknown_settings(&self) -> Self {
        Self { carries_unknown_settings: true, ..self.clone() }
    }

    /// The same source under another rule, or as it is stored.
    pub(crate) fn with_rule(&self, rule: Option<Rule>) -> Self {
        Self { rule, finds_rule: false, ..self.clone() }
    }

    /// The same source, read as it was when `file` was made from it, but for the rule.
    pub(crate) fn as_read_for(&self, file: &Gguf) -> Self {
        let recorded = file.provenance().unwrap_or_default().requests().into_iter();
        let mut source = recorded.fold(self.with_rule(None), |source, change| match change {
            Change::IgnoredSetting(key) => source.ignore_setting(key),
            _ => source,
        });
        source.weights_only = file.is_weights_only();
        source.reads_mmproj = file.is_mmproj() || file.mmproj_path().is_some();
        source
    }

    /// The same source for a task that is given one tokenizer for several, of which a GGUF keeps its own.
    pub(crate) fn among_several(&self, progress: &Progress) -> Result<Self> {
        let has_own = self.tokenizer.is_some() && self.locate(progress)?.is_gguf;
        Ok(Self { tokenizer: self.tokenizer.clone().filter(|_| !has_own), ..self.clone() })
    }

    /// Finds the files, and downloads them if they are on the Hub.
    pub(crate) fn locate(&self, progress: &Progress) -> Result<Location> {
        match &self.sampling {
            Some(sampling) => tritpack_converter::locate_sample(&self.path, sampling, progress),
            None => tritpack_converter::locate(&self.path, Needed::Model, progress),
        }
    }

    pub(crate) fn open(&self, progress: &Progress) -> Result<Model> {
        self.open_checked(progress, |_| Ok(())).map(|opened| opened.model)
    }

    /// Opens a source that is to be copied. A GGUF that fails its digests is refused, since a copy
    /// would get new ones that pass, and so is one whose weights are in another order than is read.
    pub(crate) fn open_intact(&self, progress: &Progress) -> Result<Opened> {
        let opened = self.open_checked(progress, |gguf| gguf.check_digests(progress))?;
        tritpack_verify::check_weight_order(&opened.model, progress)?;
        Ok(opened)
    }

    fn open_checked(
        &self,
        progress: &Progress,
        check: impl Fn(&Gguf) -> Result<()>,
    ) -> Result<Opened> {
        let mut watch = Watch::start(self.locate(progress)?);
        let locate = |path: &PathBuf| tritpack_converter::locate(path, Needed::Tokenizer, progress);
        let tokenizer = self.tokenizer.as_ref().map(locate).transpose()?;
        let read = |rule| {
            let model = self.read(watch.location(), tokenizer.as_ref(), rule, progress, &check);
            watch.prefer_source_changed_error(model)
        };

        let mut rule = self.rule;
        let mut model = read(rule)?;
        let mut trials = None;
        if self.finds_rule && rule.is_none() {
            let text = self.trial_text.as_deref();
            let settings = Settings { task: Task::verifying(), ..Settings::on_cpu() };
            let open = |rule| read(Some(rule));
            if model.ternary.is_ok() {
                rule = vocabulary_rule(&model, open, text, &settings, progress)?;
            } else {
                let tried = RuleTrials::run(&model, open, None, text, &settings, progress)?;
                rule = Some(tried.choose()?);
                trials = Some(tried);
            }
            if rule.is_some() {
                model = read(rule)?;
            }
        }
        watch.narrow_to(&model.files);
        watch.check()?;
        model.files.extend(tokenizer.iter().flat_map(tokenizer_files));
        let settled = Self {
            path: watch.location().path.clone(),
            tokenizer: tokenizer.map(|location| location.path),
            ..self.with_rule(rule)
        };
        Ok(Opened { model, watch, settled, trials })
    }

    fn read(
        &self,
        location: &Location,
        tokenizer: Option<&Location>,
        rule: Option<Rule>,
        progress: &Progress,
        check: impl Fn(&Gguf) -> Result<()>,
    ) -> Result<Model> {
        let mut model = if location.is_gguf {
            if tokenizer.is_some() {
                let message = format!("`{}` is a GGUF, not a checkpoint", self.path.display());
                return Err(Error::usage(message, "leave out --tokenizer: a GGUF has its own"));
            }
            let gguf = Gguf::open_with(&location.path, |path| location.open(path), progress)?;
            check(&gguf).map_err(|e| e.in_file(&location.path))?;
            let mut model = gguf.model(rule)?;
            model.provenance.source.clone_from(&location.origin);
            if let Some(path) = gguf.mmproj_path().filter(|_| self.reads_mmproj) {
                location.download_beside(&path, progress)?;
                add_tower(&mut model, &path, progress, check)?;
            }
            model
        } else {
            let folder = tokenizer.map(|tokenizer| tokenizer.folder_and_file().0);
            let options = OpenOptions { rule, tokenizer: folder, weights_only: self.weights_only };
            let mut model = tritpack_converter::open(location, options, progress)?;
            if let Some(gguf) = tokenizer.filter(|tokenizer| tokenizer.is_gguf) {
                take_vocabulary(&mut model, &gguf.path, progress)?;
            }
            model
        };
        model.ignore_settings(&self.ignored_settings);
        if !self.carries_unknown_settings {
            model.check_settings()?;
        }
        Ok(model)
    }
}

/// `sources` without the `mmproj` file of any of them, which a pattern such as `*.gguf` names too.
pub(crate) fn without_own_towers(sources: &[Source]) -> Vec<Source> {
    let tower = |Source { path, .. }: &Source| {
        let SourceName { name, is_gguf, .. } = SourceName::of(path);
        is_gguf.then(|| tritpack_packer::mmproj_beside(&path.with_file_name(name)))
    };
    let towers: HashSet<PathBuf> = sources.iter().filter_map(tower).collect();
    sources.iter().filter(|source| !towers.contains(&source.path)).cloned().collect()
}

/// The files by which an output is known to replace the tokenizer at `location`.
fn tokenizer_files(location: &Location) -> Vec<PathBuf> {
    if location.is_gguf {
        return vec![location.path.clone()];
    }
    let files = ["tokenizer.json", "tokenizer.model", "vocab.json"].into_iter();
    files.map(|file| location.folder_and_file().0.join(file)).filter(|path| path.exists()).collect()
}

/// Gives `model` the vision tower in the `mmproj` file at `path`, or warns that there is none.
fn add_tower(
    model: &mut Model,
    path: &Path,
    progress: &Progress,
    check: impl Fn(&Gguf) -> Result<()>,
) -> Result<()> {
    if path.exists() {
        let mmproj = Gguf::open(path, progress)?;
        check(&mmproj).map_err(|e| e.in_file(path))?;
        model.vision = Some(Box::new(mmproj.tower()?));
    } else {
        let name = path.file_name().unwrap_or_default().display();
        let message = format!("left out the vision tower: `{name}` is not beside the model");
        model.warnings.push(Warning::new(Code::TensorsLeftOut, message));
    }
    Ok(())
}

/// Gives `model` the vocabulary of the GGUF at `path`.
fn take_vocabulary(model: &mut Model, path: &Path, progress: &Progress) -> Result<()> {
    let vocabulary = Gguf::open(path, progress)?.model(None)?.vocabulary.and_then(|vocabulary| {
        model.architecture.iter().try_for_each(|graph| graph.check_vocabulary(&vocabulary))?;
        Ok(vocabulary)
    });
    model.vocabulary = Ok(vocabulary.map_err(|error| error.in_file(path))?);
    Ok(())
}
