//! Writes plans to disk so that a file with its final name is always complete and synced.

mod destination;
mod earlier;
mod fill;
mod output;
mod staged;
mod stale;

use std::fs::File;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use destination::Destination;
pub use staged::{Staged, publish};
use tritpack_ternary::{Code, Error, Progress, Result};

use self::fill::fill;
use self::output::{OutputFile, Scratch};
use crate::{Plan, compressed};

/// Writes plans of one model, reading it once. The files wait under hidden names for [`publish`].
pub fn write(outputs: &[(&Plan, Destination)], progress: &Progress) -> Result<Vec<Staged>> {
    outputs.iter().try_for_each(|(plan, destination)| destination.check(plan, progress))?;
    let staged = staged::claim_all(outputs, progress)?;
    let mut finals = Vec::new();
    let mut scratches = Vec::new();
    for ((plan, destination), staged) in outputs.iter().zip(&staged) {
        // A compressed file starts empty, since its size is not known.
        let sizes = plan.parts.iter().map(|part| if destination.zstd { 0 } else { part.bytes });
        finals.push(staged.create(sizes)?);
        let scratch = || Scratch::new(plan, staged.folder(), &destination.path);
        scratches.push(destination.zstd.then(scratch).transpose()?);
    }
    while_syncing(finals.iter().flatten(), progress, || {
        let plans = || outputs.iter().map(|(plan, _)| *plan);
        let plain = finals.iter().zip(&scratches).map(|(files, scratch)| match scratch {
            Some(scratch) => &scratch.parts[..],
            None => &files[..],
        });
        fill(&plans().zip(plain).collect::<Vec<_>>(), progress)?;
        for ((files, scratch), plan) in finals.iter().zip(scratches).zip(plans()) {
            let Some(scratch) = scratch else { continue };
            progress.begin("compressing", plan.file_bytes());
            for (output, plain) in files.iter().zip(scratch.into_contents(plan)?) {
                let mut end = 0;
                compressed::compress(&plain, progress, |bytes| {
                    output.write_at(end, bytes)?;
                    end += bytes.len() as u64;
                    Ok(())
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
        let syncer = std::thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                for output in behind.clone() {
                    // A failed write-back is reported once, so this thread's error counts.
                    output.with(File::sync_data)?;
                }
            }
            Ok(())
        });
        let syncer = syncer.map_err(|cause| {
            let message = format!("cannot start a thread: {cause}");
            Error::fault(Code::Threads, message, "free some memory, or pass a smaller --threads")
        })?;
        let outcome = work();
        drop(busy);
        progress.begin("syncing", 0);
        outcome.and(syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    files.try_for_each(|output| output.with(File::sync_all))
}

/// The size that `--zstd` gives the file of `plan`, found by writing it to a temporary one.
pub fn measure_zstd(plan: &Plan, progress: &Progress) -> Result<u64> {
    let folder = std::env::temp_dir();
    let scratch = Scratch::new(plan, &folder, &folder)?;
    fill(&[(plan, &scratch.parts)], progress)?;
    progress.begin("compressing", plan.file_bytes());
    let size = |plain| compressed::compress(plain, progress, |_| Ok(()));
    scratch.into_contents(plan)?.iter().map(size).sum()
}
