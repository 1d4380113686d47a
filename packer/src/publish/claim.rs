//! A hidden folder that one process at a time builds an output in.
//!
//! It is held by a lock on a file in there. The system drops the lock however its holder ends. So a
//! second run for the same output waits its turn, and whoever holds the lock knows that anything
//! else in the folder was left by a killed run.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use same_file::Handle;
use tritpack_ternary::{Error, Progress, Result};

use super::disk::parent;
use super::switch;
use crate::names;

const LOCK: &str = "lock";

/// The folder, empty at first. Dropping this removes it with whatever is still in there.
pub(crate) struct Claim {
    folder: PathBuf,
    _lock: File,
}

/// What [`remove_live_staging`] works with.
struct Live {
    /// This process's hidden folders that no output depends on.
    folders: Vec<PathBuf>,
    /// Address space, never touched, whose release leaves room to list those folders.
    reserve: Vec<u8>,
}

static LIVE: Mutex<Live> = Mutex::new(Live { folders: Vec::new(), reserve: Vec::new() });

fn live() -> MutexGuard<'static, Live> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the unfinished outputs of a process that is about to exit without unwinding.
///
/// It never waits, so it may be called from a failed allocation, even one of its own. What it
/// leaves is removed by the next run. Afterwards, any thread that begins or ends an output blocks.
pub fn remove_live_staging() {
    let Ok(mut live) = LIVE.try_lock() else { return };
    live.reserve = Vec::new();
    live.folders.iter().for_each(|folder| _ = fs::remove_dir_all(folder));
    std::mem::forget(live);
}

fn hidden_folder(output: &Path) -> PathBuf {
    output.with_file_name(format!(".{}.partial", names::file_name(output)))
}

/// The lock of `folder`, unless another process has it or has just given it up.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let attempt = || {
        // The folder gets emptied, which must not happen to what a link points at.
        if !folder.symlink_metadata()?.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        let path = folder.join(LOCK);
        let lock = File::options().create(true).truncate(false).write(true).open(&path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                return Err(error);
            }
            _ => {}
        }
        // The last holder removes the file, and a lock on a removed file keeps nobody out.
        let is_current = Handle::from_file(lock.try_clone()?)? == Handle::from_path(&path)?;
        Ok(is_current.then_some(lock))
    };
    attempt().or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(None) } else { Err(e) })
}

impl Claim {
    /// Waits for `.NAME.partial` beside `output`.
    pub(crate) fn beside(output: &Path, progress: &Progress) -> Result<Self> {
        /// glibc takes up to 1 MiB at a time from the system.
        const RESERVE_BYTES: usize = 2 << 20;
        let unwritable = |cause| Error::io("write", output, &cause);
        fs::create_dir_all(parent(output)).map_err(unwritable)?;
        let folder = hidden_folder(output);
        let lock = loop {
            if let Some(lock) = try_lock(&folder).map_err(unwritable)? {
                break lock;
            }
            progress.begin("waiting for another conversion to this output", 0);
            progress.advance(0)?;
            std::thread::sleep(Duration::from_millis(20));
        };
        let claim = Self { folder, _lock: lock };
        claim.empty().map_err(unwritable)?;
        let mut live = live();
        live.folders.push(claim.folder.clone());
        // Without the reserve, `remove_live_staging` may only get less far.
        _ = live.reserve.try_reserve(RESERVE_BYTES);
        Ok(claim)
    }

    /// Removes what a killed run left beside `output`, if that can be done.
    pub(super) fn remove_litter(output: &Path, progress: &Progress) {
        if output.file_name().is_some() && hidden_folder(output).exists() {
            _ = Self::beside(output, progress);
        }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Keeps [`remove_live_staging`] away from the folder.
    pub(super) fn keep_on_exit(&self) {
        live().folders.retain(|folder| *folder != self.folder);
    }

    /// Removes everything in the folder but the lock, once no output depends on it.
    fn empty(&self) -> io::Result<()> {
        switch::settle(&self.folder)?;
        fs::read_dir(&self.folder)?.try_for_each(|entry| match entry? {
            entry if entry.file_name() == LOCK => Ok(()),
            entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
            entry => fs::remove_file(entry.path()),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.keep_on_exit();
        // Whatever cannot be removed now is removed by the next run.
        _ = self.empty();
        _ = fs::remove_file(self.folder.join(LOCK));
        _ = fs::remove_dir(&self.folder);
    }
}
