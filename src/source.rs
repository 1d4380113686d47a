//! Where a model is, and how to read it.

use std::path::{Path, PathBuf};

use tritpack_converter::{Location, Watch};
use tritpack_packer::Gguf;
use tritpack_ternary::Model;

use crate::{Absmean, Progress, Result};

/// A model to read: a checkpoint's folder or a file in it, a GGUF file (plain, split or `.zst`),
/// `hf:owner/name[@revision][/file.gguf]`, or the address of a page on the Hugging Face Hub.
///
/// Nothing is read until a task takes it, and a mistyped path never starts a download.
///
/// ```
/// use tritpack::{Absmean, Source};
///
/// let source = Source::new("testdata/bitcpm-master").absmean(Absmean::Row);
/// assert!(source.path().is_dir());
/// ```
#[derive(Clone, Debug)]
pub struct Source {
    path: PathBuf,
    pub(crate) absmean: Option<Absmean>,
}

impl Source {
    /// The model at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), absmean: None }
    }

    /// Takes float projections that are not ternary for master weights, and quantizes them by
    /// `rule`. Weights that are ternary already, or whose config declares a rule, are not affected.
    #[must_use]
    pub fn absmean(mut self, rule: impl Into<Option<Absmean>>) -> Self {
        self.absmean = rule.into();
        self
    }

    /// The path or address, as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Finds the files, and downloads them if they are on the Hub.
    pub(crate) fn locate(&self, progress: &Progress) -> Result<Location> {
        tritpack_converter::locate(&self.path, progress)
    }

    /// The source that `watch` watches, so that a branch on the Hub is not looked up twice.
    pub(crate) fn pinned(&self, watch: &Watch) -> Self {
        Self::new(&watch.location().path).absmean(self.absmean)
    }

    pub(crate) fn open(&self, progress: &Progress) -> Result<Model> {
        self.open_checked(progress, |_| Ok(())).map(|(model, _)| model)
    }

    /// Also refuses a GGUF that fails its digests, since a copy would get new ones that pass. The
    /// watch tells later whether the source is still the one that was opened.
    pub(crate) fn open_intact(&self, progress: &Progress) -> Result<(Model, Watch)> {
        self.open_checked(progress, |gguf| gguf.check_digests(progress))
    }

    fn open_checked(
        &self,
        progress: &Progress,
        check: impl FnOnce(&Gguf) -> Result<()>,
    ) -> Result<(Model, Watch)> {
        let mut watch = Watch::start(self.locate(progress)?);
        let mut model = watch.excuse(self.read(watch.location(), progress, check))?;
        watch.narrow_to(&model.files);
        watch.check()?;
        model.warnings.extend_from_slice(&watch.location().warnings);
        Ok((model, watch))
    }

    fn read(
        &self,
        location: &Location,
        progress: &Progress,
        check: impl FnOnce(&Gguf) -> Result<()>,
    ) -> Result<Model> {
        if !location.is_gguf {
            return tritpack_converter::open(location, self.absmean, progress);
        }
        let gguf = Gguf::open(&location.path, progress)?;
        check(&gguf).map_err(|e| e.in_file(&location.path))?;
        let mut model = gguf.model(self.absmean)?;
        model.provenance.source.clone_from(&location.origin);
        Ok(model)
    }
}
