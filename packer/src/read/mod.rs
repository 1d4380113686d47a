//! Opens a GGUF file, plain, split or compressed.
//!
//! Opening checks the container and reads no tensor, so that damaged weights can be told from a
//! damaged file: the first fail their digest, the second does not open.

mod directory;
mod model;
mod owners;
mod parts;

use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use model::mislabelled_file_type;
pub use owners::owner_of_type;
use tritpack_ternary::{
    Encoding, Error, Extent, Float, Metadata, Progress, ReadAt, Result, Warning,
};
use twox_hash::XxHash3_64;

use self::directory::Kind;
use crate::keys::provenance;
use crate::layout::i2_s;
use crate::names;

/// A tensor as a file stores it. A BITCOS tensor of the model is three of these.
#[derive(Clone)]
pub struct Stored {
    /// Its name in the tensor directory.
    pub name: String,
    /// Its bytes, without padding.
    pub bytes: Extent,
    /// The digest that the file records for it.
    pub digest: Option<u64>,
    /// Outermost first.
    pub(crate) dimensions: Vec<u64>,
    pub(crate) type_id: u32,
    kind: Kind,
}

impl Stored {
    /// The XXH3-64 of the bytes. Advances `progress` by their number.
    pub fn compute_digest(&self, progress: &Progress) -> Result<u64> {
        let mut hasher = XxHash3_64::new();
        let outcome = self.bytes.for_pieces(|piece| {
            hasher.write(piece);
            progress.advance(piece.len() as u64)
        });
        outcome.map(|()| hasher.finish()).map_err(|e| e.in_tensor(&self.name))
    }

    pub(crate) fn float(&self) -> Option<Float> {
        Encoding::from_id(self.type_id)?.float()
    }
}

/// The doubt about I2_S tensors that another program wrote, if there are any.
fn assumed_order(stored: &[Stored]) -> Option<Warning> {
    let message = "I2_S is read in the weight order of bitnet.cpp's x86 build; its ARM build writes \
                   another order under the same id, which would be read scrambled, and only \
                   `verify --against` the checkpoint tells them apart";
    let is_foreign = |stored: &Stored| stored.type_id == i2_s::ID && stored.digest.is_none();
    stored.iter().any(is_foreign).then(|| Warning::new("assumed_weight_order", message))
}

/// An open GGUF file, or all the parts of one.
pub struct Gguf {
    /// Its path, or what that would be if it were not split.
    path: PathBuf,
    files: Vec<PathBuf>,
    file_bytes: u64,
    metadata: Arc<Metadata>,
    stored: Vec<Stored>,
    /// The bytes that belong to no header and no tensor.
    padding: Vec<Extent>,
    warnings: Vec<Warning>,
}

impl Gguf {
    /// Opens the file at `path`, and the other parts if it is the first of a split.
    pub fn open(path: &Path, progress: &Progress) -> Result<Self> {
        let mut warnings = Vec::new();
        let parts::Opened { whole, metadata, parts } = parts::open(path, progress, &mut warnings)?;
        let recorded = provenance::read_digests(&metadata).map_err(|e| e.in_file(path))?;
        let (mut stored, padding) = directory::locate(&parts, &recorded)?;
        let record = |stored: &Stored| recorded.get(stored.name.as_str()).copied();
        let is_retyped = |stored: &&Stored| {
            record(stored).and_then(|record| record.type_id).is_some_and(|id| id != stored.type_id)
        };
        if let Some(retyped) = stored.iter().find(is_retyped) {
            let message = "has another type than when tritpack wrote it: another program has \
                           rewritten the file, and its digests no longer apply";
            warnings.push(Warning::about(&retyped.name, "stale_digests", message));
        } else {
            stored.iter_mut().for_each(|stored| stored.digest = record(stored).map(|r| r.digest));
        }
        warnings.extend(assumed_order(&stored));
        Ok(Self {
            path: whole,
            file_bytes: parts.iter().map(|part| part.file_bytes).sum(),
            files: parts.into_iter().map(|part| part.path).collect(),
            metadata: Arc::new(metadata),
            stored,
            padding,
            warnings,
        })
    }

    /// The metadata, which a split has in its first part.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors of all parts, in the order of their directories.
    pub fn stored(&self) -> &[Stored] {
        &self.stored
    }

    /// Refuses a file with anything but zeros between and behind its tensors.
    pub fn check_padding(&self) -> Result<()> {
        let stray = || Error::damaged("invalid_padding", "the padding between tensors is not zero");
        let check = |bytes: &[u8]| bytes.iter().all(|&b| b == 0).then_some(()).ok_or_else(stray);
        self.padding.iter().try_for_each(|padding| padding.for_pieces(check))
    }

    /// Refuses a file with a tensor that has changed since its digest was recorded.
    pub fn check_digests(&self, progress: &Progress) -> Result<()> {
        use rayon::prelude::*;
        let recorded = || self.stored.par_iter().filter(|stored| stored.digest.is_some());
        progress.begin("checking digests", recorded().map(|stored| stored.bytes.size()).sum());
        let fault = recorded().find_map_first(|stored| match stored.compute_digest(progress) {
            Ok(digest) if Some(digest) == stored.digest => None,
            Ok(_) => {
                let error =
                    Error::damaged("digest_mismatch", "its bytes do not match their digest");
                Some(error.in_tensor(&stored.name))
            }
            Err(error) => Some(error),
        });
        fault.map_or(Ok(()), Err)
    }

    fn name(&self) -> String {
        names::model(&self.path)
    }
}
