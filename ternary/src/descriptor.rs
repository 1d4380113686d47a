//! Files that can be used in any number, whatever the system's limit on open ones.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many named files stay open. That is all the shards of most models, and leaves room for every
/// thread under a limit as low as 64.
const MAX_KEPT: usize = 16;
static KEPT: AtomicUsize = AtomicUsize::new(0);

/// A file that stays open while few others are, and is otherwise opened for each use.
#[derive(Debug)]
pub struct Descriptor(Access);

#[derive(Debug)]
enum Access {
    Kept(File),
    Reopened(PathBuf, OpenOptions),
}

impl Descriptor {
    /// Opens the existing file at `path`.
    pub fn open(path: &Path, options: &OpenOptions) -> io::Result<Self> {
        let file = options.open(path)?;
        if KEPT.load(Relaxed) < MAX_KEPT {
            return Ok(Self::keep(file));
        }
        Ok(Self(Access::Reopened(std::path::absolute(path)?, options.clone())))
    }

    /// Keeps `file` open in any case, as one without a name must be.
    pub fn keep(file: File) -> Self {
        KEPT.fetch_add(1, Relaxed);
        Self(Access::Kept(file))
    }

    /// Lends the open file to `work`.
    pub fn with<R>(&self, work: impl FnOnce(&File) -> io::Result<R>) -> io::Result<R> {
        match &self.0 {
            Access::Kept(file) => work(file),
            Access::Reopened(path, options) => work(&options.open(path)?),
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Access::Kept(_) = self.0 {
            KEPT.fetch_sub(1, Relaxed);
        }
    }
}
