//! Writes plans to disk so that a file with its final name is always complete and synced.

mod fill;
mod staging;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use staging::{Staged, publish};
use tritpack_ternary::{Error, Extent, InputFile, Progress, Result};

use self::fill::fill;
use crate::{Plan, compressed, names};

/// Where and how a plan is to be written.
#[derive(Clone, Debug)]
pub struct Destination {
    /// The file. The parts of a split are named after it.
    pub path: PathBuf,
    /// Whether to compress it, in seekable zstd frames.
    pub zstd: bool,
    /// Whether it may replace a file that differs from it.
    pub force: bool,
}

impl Destination {
    /// The files that `plan` makes here.
    pub fn parts(&self, plan: &Plan) -> Vec<PathBuf> {
        let count = plan.part_count();
        (0..count).map(|index| names::part(&self.path, index, count)).collect()
    }

    /// Refuses what can be seen to fail before anything is written.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        for (path, part) in self.parts(plan).iter().zip(plan.parts.iter()) {
            let Ok(existing) = path.metadata() else { continue };
            let shown = path.display();
            if !existing.is_file() {
                let message = format!("`{shown}` exists and is not a file");
                return Err(Error::refused("invalid_path", message, "write elsewhere with -o"));
            }
            let is_input = |input: &PathBuf| same_file::is_same_file(input, path).unwrap_or(false);
            if plan.model.files.iter().any(is_input) {
                let message = format!("the output `{shown}` is the input");
                return Err(Error::refused("output_is_input", message, "write elsewhere with -o"));
            }
            if !self.force && !self.zstd && existing.len() != part.bytes {
                return Err(staging::exists(path));
            }
        }
        Ok(())
    }
}

/// A file that is being written, with the name that errors call it by.
struct OutputFile {
    file: File,
    path: PathBuf,
}

impl OutputFile {
    /// A file with no name in `folder`, which the system removes however we end.
    fn scratch(folder: &Path, path: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|e| Error::io("write", path, &e))?;
        Ok(Self { file, path: path.to_owned() })
    }

    fn unwritable(&self, cause: &std::io::Error) -> Error {
        Error::io("write", &self.path, cause)
    }

    fn into_input(self) -> Result<Extent> {
        InputFile::new(self.file, &self.path).map(Extent::whole)
    }
}

/// Writes plans of one model, reading it once. The files wait under hidden names for [`publish`].
pub fn write(outputs: &[(&Plan, Destination)], progress: &Progress) -> Result<Vec<Staged>> {
    outputs.iter().try_for_each(|(plan, destination)| destination.check(plan))?;
    let staged = staging::claim_all(outputs, progress)?;
    let (mut finals, mut scratches) = (Vec::new(), Vec::new());
    for ((_, destination), staged) in outputs.iter().zip(&staged) {
        let files = staged.create()?;
        let scratch = |file: &OutputFile| OutputFile::scratch(staged.folder(), &file.path);
        let plain = destination.zstd.then(|| files.iter().map(scratch).collect::<Result<Vec<_>>>());
        scratches.push(plain.transpose()?);
        finals.push(files);
    }
    while_syncing(finals.iter().flatten(), progress, || {
        let files = finals.iter().zip(&scratches).map(|(f, s)| &s.as_ref().unwrap_or(f)[..]);
        fill(&outputs.iter().map(|(plan, _)| *plan).zip(files).collect::<Vec<_>>(), progress)?;
        for ((files, scratch), (plan, _)) in finals.iter().zip(scratches).zip(outputs) {
            let Some(scratch) = scratch else { continue };
            progress.begin("compressing", plan.file_bytes());
            for (output, plain) in files.iter().zip(scratch) {
                compressed::compress(&plain.into_input()?, progress, |bytes| {
                    (&output.file).write_all(bytes).map_err(|cause| output.unwritable(&cause))
                })?;
            }
        }
        Ok(())
    })?;
    Ok(staged)
}

/// Runs `work`, then syncs `files`. A system left alone would start on the disk only then, so a
/// thread keeps it busy meanwhile.
fn while_syncing<'a>(
    mut files: impl Iterator<Item = &'a OutputFile> + Clone + Send,
    progress: &Progress,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(50);
    let (busy, done) = mpsc::channel::<()>();
    let behind = files.clone();
    std::thread::scope(|scope| {
        let syncer = scope.spawn(move || {
            while done.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                for output in behind.clone() {
                    // A failed write-back is reported once, so this thread's error counts.
                    output.file.sync_data().map_err(|cause| output.unwritable(&cause))?;
                }
            }
            Ok(())
        });
        let outcome = work();
        drop(busy);
        progress.begin("syncing", 0);
        outcome.and(syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    files.try_for_each(|output| output.file.sync_all().map_err(|cause| output.unwritable(&cause)))
}

pub(crate) fn measure_zstd(plan: &Plan, progress: &Progress) -> Result<u64> {
    let folder = std::env::temp_dir();
    let files = plan.parts.iter().map(|_| OutputFile::scratch(&folder, &folder));
    let files = files.collect::<Result<Vec<_>>>()?;
    fill(&[(plan, &files)], progress)?;
    progress.begin("compressing", plan.file_bytes());
    let size = |file: OutputFile| compressed::compress(&file.into_input()?, progress, |_| Ok(()));
    files.into_iter().map(size).sum()
}
