//! Tells from a file's metadata whether its content has changed.

use std::fs::Metadata;
use std::path::Path;
use std::time::SystemTime;

use crate::{Code, Error};

/// What the system says of a file at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub(crate) size: u64,
    modified: Option<SystemTime>,
    inode: Inode,
}

/// What only Unix tells.
#[derive(Clone, Copy, Debug, Default)]
struct Inode {
    number: u64,
    /// The last change of any kind. Unlike the time of modification, `cp -p` cannot set it back.
    touched: (i64, i64),
    /// Links, mode, owner and group, which move that time without changing the content.
    attributes: (u64, u32, u32, u32),
}

impl Stamp {
    /// The stamp in `metadata`.
    pub fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            Inode {
                number: metadata.ino(),
                touched: (metadata.ctime(), metadata.ctime_nsec()),
                attributes: (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid()),
            }
        };
        #[cfg(not(unix))]
        let inode = Inode::default();
        Self { size: metadata.len(), modified: metadata.modified().ok(), inode }
    }

    /// Whether `later` is of the same file, with nothing written to it since.
    pub fn has_content_of(&self, later: &Self) -> bool {
        let is_untouched = self.inode.touched == later.inode.touched;
        let has_other_attributes = self.inode.attributes != later.inode.attributes;
        self.size == later.size
            && self.modified == later.modified
            && self.inode.number == later.inode.number
            && (is_untouched || has_other_attributes)
    }

    /// The error for a source whose file at `path` has changed.
    pub fn changed(path: &Path) -> Error {
        Self::fault("it changed while the model was read", path)
    }

    pub(crate) fn fault(message: &str, path: &Path) -> Error {
        let hint = "let whatever writes the file finish, then try again";
        Error::fault(Code::SourceChanged, message, hint).in_file(path)
    }
}
