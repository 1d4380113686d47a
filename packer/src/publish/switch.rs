//! Replaces several files in one step, although the system renames one at a time.
//!
//! ```text
//! config.json -> .model.partial/.switch/current/0
//!
//! .switch/old/0, 1, ..    hard links to the old files
//!         new/0, 1, ..    the new files
//!         current -> old
//!         next -> new
//!         names           the name that each number stands for
//! ```
//!
//! Each name first becomes a link through `current`, which leaves its content as it was. Renaming
//! `next` to `current` then changes them all. Last, [`settle`] puts in each link's place the file
//! that it leads to. That one function thus finishes a switch, undoes one that failed, and tidies
//! up after one that was killed, and until it has run the links give one whole model.
//!
//! On a file system without links, the names are missing where they would be links.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use tritpack_ternary::{Error, Result};

use super::commit::Change;
use super::disk::{entry, parent, rename_new, sync_names, unless_missing};

const FOLDER: &str = ".switch";
const OLD: &str = "old";
const NEW: &str = "new";
const CURRENT: &str = "current";
const NEXT: &str = "next";
const NAMES: &str = "names";

/// Windows lets only administrators make links.
#[cfg(not(unix))]
fn symlink(_target: impl AsRef<Path>, _link: impl AsRef<Path>) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

struct Switch<'a> {
    staging: &'a Path,
    /// Paths from the folder that holds `staging`.
    names: Vec<OsString>,
}

impl Switch<'_> {
    fn own(&self, name: &str) -> PathBuf {
        self.staging.join(FOLDER).join(name)
    }

    fn file(&self, side: &str, number: usize) -> PathBuf {
        self.own(side).join(number.to_string())
    }

    fn path(&self, number: usize) -> PathBuf {
        self.staging.with_file_name(&self.names[number])
    }

    /// What the link in a name's place holds. It is relative, so the folder may be moved.
    fn target(&self, number: usize) -> PathBuf {
        let up = Path::new(&self.names[number]).iter().skip(1).map(|_| "..");
        let staging = self.staging.file_name().unwrap_or_default();
        PathBuf::from_iter(up).join(staging).join(FOLDER).join(CURRENT).join(number.to_string())
    }

    /// Builds the switch's folder, and says whether the file system has links.
    fn prepare(&self, changes: &[Change]) -> io::Result<bool> {
        [OLD, NEW].into_iter().try_for_each(|side| fs::create_dir_all(self.own(side)))?;
        for (number, change) in changes.iter().enumerate() {
            change.new.iter().try_for_each(|new| fs::rename(new, self.file(NEW, number)))?;
        }
        let links = symlink(OLD, self.own(CURRENT)).and_then(|()| symlink(NEW, self.own(NEXT)));
        if links.is_err() {
            File::create_new(self.own(NEXT))?;
        }
        let mut names = File::create_new(self.own(NAMES))?;
        names.write_all(&serde_json::to_vec(&self.names)?)?;
        names.sync_all()?;
        [&self.own(NEW), &self.own(""), self.staging].into_iter().try_for_each(sync_names)?;
        Ok(links.is_ok())
    }

    /// Makes a name follow `current`.
    fn redirect(&self, number: usize, change: &Change, has_links: bool) -> io::Result<()> {
        let old = self.file(OLD, number);
        if !change.replaces() {
            return if has_links { symlink(self.target(number), &change.path) } else { Ok(()) };
        }
        if !has_links || fs::hard_link(&change.path, &old).is_err() {
            return fs::rename(&change.path, old);
        }
        let link = self.own("link");
        symlink(self.target(number), &link)?;
        fs::rename(link, &change.path)
    }

    fn sync_outputs(&self) -> io::Result<()> {
        let paths: Vec<PathBuf> = (0..self.names.len()).map(|number| self.path(number)).collect();
        let mut folders: Vec<&Path> = paths.iter().map(|path| parent(path)).collect();
        folders.dedup();
        folders.into_iter().try_for_each(|folder| unless_missing(sync_names(folder)).map(drop))
    }

    fn flip(&self) -> io::Result<()> {
        sync_names(&self.own(OLD))?;
        self.sync_outputs()?;
        fs::rename(self.own(NEXT), self.own(CURRENT))?;
        sync_names(&self.own(""))
    }

    fn settle(&self) -> io::Result<()> {
        let side = if entry(&self.own(NEXT))?.is_some() { OLD } else { NEW };
        for number in (0..self.names.len()).rev() {
            let (path, file) = (self.path(number), self.file(side, number));
            let has_file = entry(&file)?.is_some();
            match entry(&path)? {
                None if has_file => rename_new(&file, &path)?,
                Some(link) if link.is_symlink() && path.read_link()? == self.target(number) => {
                    if has_file {
                        fs::rename(file, path)?
                    } else {
                        fs::remove_file(path)?
                    }
                }
                // It is settled, was never redirected, or has become somebody else's.
                _ => {}
            }
        }
        self.sync_outputs()?;
        fs::remove_file(self.own(NAMES))?;
        sync_names(&self.own(""))
    }
}

/// Makes `changes` in one step. After an error, `staging` must be settled.
pub(super) fn run(staging: &Path, changes: &[Change]) -> Result<()> {
    let home = staging.parent().expect("a hidden folder has a name");
    let name = |change: &Change| {
        change.path.strip_prefix(home).expect("outputs lie beside their hidden folder").into()
    };
    let switch = Switch { staging, names: changes.iter().map(name).collect() };
    let unwritable = |cause| Error::io("write", &changes[0].path, &cause);

    let has_links = switch.prepare(changes).map_err(unwritable)?;
    for (number, change) in changes.iter().enumerate() {
        switch.redirect(number, change, has_links).map_err(|cause| change.failure(&cause))?;
    }
    switch.flip().and_then(|()| switch.settle()).map_err(unwritable)?;
    for (number, change) in changes.iter().enumerate() {
        if entry(&switch.file(NEW, number)).map_err(unwritable)?.is_some() {
            return Err(change.failure(&ErrorKind::AlreadyExists.into()));
        }
    }
    Ok(())
}

/// Ends the switch in `staging`, if there is one. Afterwards no output depends on that folder.
pub(super) fn settle(staging: &Path) -> io::Result<()> {
    let Some(names) = unless_missing(fs::read(staging.join(FOLDER).join(NAMES)))? else {
        return Ok(());
    };
    // A list that was cut short is from before the first name changed.
    let names: Vec<OsString> = serde_json::from_slice(&names).unwrap_or_default();
    let mut steps = names.iter().flat_map(|name| Path::new(name).components());
    if !steps.all(|step| matches!(step, Component::Normal(_))) {
        return Ok(());
    }
    Switch { staging, names }.settle()
}
