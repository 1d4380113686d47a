//! The files that are being written.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use positioned_io::WriteAt;
use tritpack_ternary::{Descriptor, Error, Extent, InputFile, Result};

use crate::Plan;

/// The room for one part of an output, with the name that errors call it by.
pub(super) struct OutputFile {
    file: Arc<Descriptor>,
    /// Where the part starts in the file.
    start: u64,
    path: PathBuf,
}

impl OutputFile {
    /// Creates `hidden` with `bytes` zeros. What is never written stays zero, which is the padding.
    pub(super) fn create(hidden: &Path, path: &Path, bytes: u64) -> Result<Self> {
        let create = || {
            File::create_new(hidden)?.set_len(bytes)?;
            Descriptor::open(hidden, File::options().write(true))
        };
        let file = create().map_err(|cause| Error::io("write", path, &cause))?;
        Ok(Self { file: Arc::new(file), start: 0, path: path.to_owned() })
    }

    pub(super) fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // positioned-io wants a handle to itself, which costs nothing beside the write.
        self.with(|file| file.try_clone()?.write_all_at(self.start + offset, bytes))
    }

    pub(super) fn with(&self, work: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.file.with(work).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// A plan's parts before they are compressed, back to back in one file. That has no name, so the
/// system removes it however we end.
pub(super) struct Scratch {
    pub(super) parts: Vec<OutputFile>,
    reader: File,
    path: PathBuf,
}

impl Scratch {
    /// Makes room in `folder`. Errors call the file `path`.
    pub(super) fn new(plan: &Plan, folder: &Path, path: &Path) -> Result<Self> {
        let create = || {
            let file = tempfile::tempfile_in(folder)?;
            file.set_len(plan.file_bytes())?;
            Ok((file.try_clone()?, file))
        };
        let (reader, writer) = create().map_err(|cause| Error::io("write", path, &cause))?;
        let file = Arc::new(Descriptor::keep(writer));
        let mut parts = Vec::new();
        let mut start = 0;
        for part in plan.parts.iter() {
            parts.push(OutputFile { file: file.clone(), start, path: path.to_owned() });
            start += part.bytes;
        }
        Ok(Self { parts, reader, path: path.to_owned() })
    }

    /// What has been written to each part of `plan`.
    pub(super) fn into_contents(self, plan: &Plan) -> Result<Vec<Extent>> {
        let whole = Extent::whole(InputFile::new(self.reader, &self.path)?);
        let parts = self.parts.iter().zip(plan.parts.iter());
        parts.map(|(output, part)| whole.slice(output.start, part.bytes)).collect()
    }
}
