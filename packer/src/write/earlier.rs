//! Whether an earlier run's output is the same model as a new one.
//!
//! A rerun is success, although another release may write another header. So an output of
//! tritpack's gives way unasked if nothing is lost by that and nothing computes otherwise.

use std::path::Path;

use tritpack_ternary::{ErrorKind, Extent, InputFile, Metadata, Model, Progress, ReadAt, Result};

use crate::header::Header;
use crate::keys::{digests, value_bytes};
use crate::publish::same_bytes;
use crate::{Gguf, Plan, Stored, compressed};

const VERSION: &str = "tritpack.version";

/// A file that is refused is not the one that we are looking for. Any other error stands.
pub(super) fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Refused => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(super) fn header(path: &Path, progress: &Progress) -> Result<Header> {
    let file = Extent::whole(InputFile::open(path)?);
    Header::read(&compressed::open(file, path, progress, &mut Vec::new())?)
}

pub(super) fn is_ours(metadata: &Metadata) -> bool {
    metadata.value(VERSION).is_some()
}

/// The GGUF at `first`, if tritpack wrote it.
fn open_ours(first: &Path, progress: &Progress) -> Result<Option<Gguf>> {
    Ok(unless_refused(Gguf::open(first, progress))?.filter(|file| is_ours(file.metadata())))
}

/// Whether the output at `first` can turn out to be `plan`'s, to judge by its tensors' sizes.
pub(super) fn resembles(first: &Path, plan: &Plan, progress: &Progress) -> Result<bool> {
    let planned = plan.choices.iter().flat_map(|choice| &choice.fit.pieces);
    Ok(open_ours(first, progress)?.is_some_and(|old| {
        old.stored().iter().map(|stored| stored.bytes.size()).eq(planned.map(|piece| piece.bytes))
    }))
}

/// Whether the GGUF `old` has the tensors of `new`, under a header that says the same or less.
pub(super) fn same_model(old: &Path, new: &Path, progress: &Progress) -> Result<bool> {
    let Some(old) = open_ours(old, progress)? else { return Ok(false) };
    let new = Gguf::open(new, progress)?;
    let compare = || {
        old.check_padding()?;
        Ok(keeps_every_key(old.metadata(), new.metadata())
            && adds_no_setting(&old, &new)?
            && same_tensors(old.stored(), new.stored(), progress)?)
    };
    Ok(unless_refused(compare())? == Some(true))
}

/// Whether `key` follows from the tensors and the other keys, or says only how they are laid out.
fn is_derived(key: &str) -> bool {
    [VERSION, "tritpack.changes"].contains(&key)
        || [digests::PREFIX, "split."].iter().any(|prefix| key.starts_with(prefix))
}

fn keeps_every_key(old: &Metadata, new: &Metadata) -> bool {
    old.iter().all(|(key, value)| {
        is_derived(key) || new.value(key).map(value_bytes) == Some(value_bytes(value))
    })
}

/// A missing key has a meaning too, such as no chat template. So both files are read as models.
fn adds_no_setting(old: &Gguf, new: &Gguf) -> Result<bool> {
    let only_describes = |key: &str| key.starts_with("general.") || key.starts_with("tritpack.");
    let mut added = new.metadata().iter().filter(|(key, _)| old.metadata().value(key).is_none());
    let (old, new) = (old.model(None)?, new.model(None)?);
    let is_understood = |model: &Model| model.architecture.is_ok() && model.vocabulary.is_ok();
    Ok(old.architecture().ok() == new.architecture().ok()
        && old.vocabulary().ok() == new.vocabulary().ok()
        && old.activations == new.activations
        && (is_understood(&new) || added.all(|(key, _)| only_describes(key) || is_derived(key))))
}

fn same_tensors(old: &[Stored], new: &[Stored], progress: &Progress) -> Result<bool> {
    progress.begin("comparing with the existing file", new.iter().map(|t| t.bytes.size()).sum());
    for (old, new) in old.iter().zip(new) {
        if old.name != new.name
            || old.dimensions != new.dimensions
            || old.type_id != new.type_id
            || !same_bytes(&old.bytes, &new.bytes, progress)?
        {
            return Ok(false);
        }
    }
    Ok(old.len() == new.len())
}
