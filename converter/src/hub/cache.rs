//! One repository in the cache that the Hub's clients share.
//!
//! `blobs/<etag>` holds each content, `snapshots/<commit>/<file>` links to it, and `refs/<revision>`
//! names a commit. A snapshot has only the files that someone asked for, so it takes a listing of the
//! commit to tell a file that does not exist from one that was never fetched.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use hf_hub::{CacheRepo, Repo, RepoType};
use serde_json::{Map, Value, json};
use tritpack_ternary::{Progress, Result};

use super::blob::unwritable;
use super::environment;
use super::retry::TICK;
use crate::address::{Address, is_commit, is_relative};

/// Where we keep listings, and where Python's `snapshot_download` does. Its entries have hashes that
/// we do not know for files that we do not fetch, so we only read those.
const LISTINGS: [&str; 2] = ["tritpack", "trees"];

pub(super) struct Cache {
    repository: CacheRepo,
    revision: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(address: &Address) -> Self {
        let root = environment::cache();
        let revision = address.revision.clone();
        let repository = Repo::with_revision(address.id(), RepoType::Model, revision.clone());
        Self {
            revision,
            folder: root.join(repository.folder_name()),
            locks: root.join(".locks").join(repository.folder_name()),
            repository: hf_hub::Cache::new(root).repo(repository),
        }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.repository.pointer_path(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.repository.blob_path(etag)
    }

    /// The commit that the revision stood for when it was last fetched.
    pub(super) fn commit(&self) -> Option<String> {
        let reference = fs::read_to_string(self.folder.join("refs").join(&self.revision));
        let commit = reference.as_deref().map_or(self.revision.as_str(), str::trim);
        is_commit(commit).then(|| commit.to_owned())
    }

    pub(super) fn set_commit(&self, commit: &str) -> Result<()> {
        if self.commit().as_deref() == Some(commit) {
            return Ok(());
        }
        self.repository.create_ref(commit).map_err(|cause| unwritable(&self.folder, &cause))
    }

    /// All the files of `commit`, fetched or not, if a client has noted them.
    pub(super) fn listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        LISTINGS.iter().find_map(|folder| {
            let text = fs::read(self.folder.join(folder).join(format!("{commit}.json"))).ok()?;
            let listing: Value = serde_json::from_slice(&text).ok()?;
            let files = listing["files"].as_object().filter(|_| listing["format_version"] == 1)?;
            Some(files.keys().filter(|file| is_relative(file)).cloned().collect())
        })
    }

    pub(super) fn set_listing(&self, commit: &str, files: &BTreeSet<String>) {
        if self.listing(commit).as_ref() == Some(files) {
            return;
        }
        let files: Map<_, _> = files.iter().map(|file| (file.clone(), json!({}))).collect();
        let listing = json!({ "format_version": 1, "files": files }).to_string();
        let folder = self.folder.join(LISTINGS[0]);
        // A cache that is read-only still serves, and half a listing does not parse.
        let _ = fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{commit}.json")), listing));
    }

    /// The files of `commit` that are here.
    pub(super) fn present(&self, commit: &str) -> BTreeSet<String> {
        files_below(&self.snapshot(commit))
    }

    /// The files that Python's client has asked for, and found that `commit` does not have.
    pub(super) fn absent(&self, commit: &str) -> BTreeSet<String> {
        files_below(&self.folder.join(".no_exist").join(commit))
    }

    /// Waits until no other process, Python's client included, is fetching this content.
    pub(super) fn lock(&self, etag: &str, progress: &Progress) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let failed = |cause| unwritable(&path, &cause);
        fs::create_dir_all(&self.locks).map_err(failed)?;
        // Windows does not lock a file that is open only for appending.
        let lock =
            File::options().create(true).read(true).append(true).open(&path).map_err(failed)?;
        // Where the file system has no locks, the checksum catches two writers that collide.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            progress.begin("waiting for another download of this file", 0);
            progress.advance(0)?;
            std::thread::sleep(TICK);
        }
        Ok(lock)
    }

    /// Makes the blob `etag` the content of `file` in `commit`.
    pub(super) fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let pointer = self.snapshot(commit).join(file);
        let link = || {
            fs::create_dir_all(pointer.parent().unwrap_or(&pointer))?;
            // A link whose blob was removed is in the way.
            if pointer.is_symlink() {
                fs::remove_file(&pointer)?;
            }
            // Windows follows a link only if its target has the system's own separators.
            let up = std::iter::repeat_n("..", file.split('/').count() + 1);
            let target: PathBuf = up.chain(["blobs", etag]).collect();
            if environment::allows_links() && symlink(&target, &pointer).is_ok() {
                return Ok(());
            }
            let blob = self.blob(etag);
            fs::hard_link(&blob, &pointer).or_else(|_| fs::rename(&blob, &pointer))
        };
        link().map_err(|cause| unwritable(&pointer, &cause))
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}

fn files_below(folder: &Path) -> BTreeSet<String> {
    let mut files = BTreeSet::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_below(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else {
            files.insert(name);
        }
    }
    files
}
