//! The checks of a file against what it records of itself.

use std::path::PathBuf;

use tritpack_packer::{Edits, Gguf, Stored};
use tritpack_runtime::Ranks;
use tritpack_ternary::{Code, Model, Progress, ReadAt, Result};

use super::sharing::Task;
use crate::Check;

const ARCHITECTURE: &str = "general.architecture";

/// Every tensor that was written is there, with the bytes that it had.
pub(crate) fn digests(file: &Gguf, ranks: &Ranks, progress: &Progress) -> Result<Check> {
    let stored = file.stored();
    let copy = &identity(file);
    let task = Task { stage: "checking digests", copy, ranks, progress };
    if stored.iter().all(|tensor| tensor.digest.is_none()) && file.dropped().is_empty() {
        return without_digests(stored, &task);
    }
    let check = |tensor: &Stored| {
        let name = &tensor.name;
        let Some(recorded) = tensor.digest else {
            return Ok(Some(format!("tensor `{name}` has no recorded digest")));
        };
        Ok(match tensor.compute_digest(progress) {
            Ok(found) if found == recorded => None,
            Ok(found) => Some(format!(
                "tensor `{name}` has digest {found:016x}, not the recorded {recorded:016x}"
            )),
            Err(error) => Some(super::weights::damage(error)?),
        })
    };
    let changed = task.findings(stored, |tensor| tensor.bytes.size(), check)?;
    let dropped =
        file.dropped().iter().map(|name| format!("tensor `{name}` is recorded, but missing"));
    let differences = changed.into_iter().map(|(finding, finder)| finding + &finder).chain(dropped);
    Ok(Check::of(
        "digests",
        differences.collect(),
        format!("all {} stored tensors match", stored.len()),
    ))
}

/// What tells one node's copy of a file from another's.
fn identity(file: &Gguf) -> String {
    let of_part = |path: &PathBuf| {
        let times = path.metadata().map(|about| (about.created().ok(), about.modified().ok()));
        format!("{:?} {:?}", path.canonicalize().ok(), times.ok())
    };
    file.files().iter().map(of_part).collect()
}

/// A quantizer changes a tensor's type and its bytes. Damage to the directory changes only the type.
fn without_digests(stored: &[Stored], task: &Task) -> Result<Check> {
    let retyped = stored.iter().filter(|tensor| tensor.digest_before_retyping.is_some());
    let retyped: Vec<&Stored> = retyped.collect();
    let check = |tensor: &&Stored| {
        let digest = tensor.compute_digest(task.progress)?;
        let message = format!("tensor `{}` has its recorded bytes under another type", tensor.name);
        Ok((Some(digest) == tensor.digest_before_retyping).then_some(message))
    };
    let relabelled = task.findings(&retyped, |tensor| tensor.bytes.size(), check)?;
    if relabelled.is_empty() {
        let reason = "the file records no digests: another program wrote it";
        return Ok(Check::skipped("digests", reason));
    }
    let differences = relabelled.into_iter().map(|(finding, finder)| finding + &finder);
    Ok(Check::of("digests", differences.collect(), ""))
}

/// The metadata and the tensors' shapes are as they were written.
///
/// People edit metadata with other tools, and an edit looks just like damage. So a key that the
/// model depends on may change only if it leaves a usable model, and there is a source to show
/// that it is still the same one.
pub(crate) fn metadata(file: &Gguf, model: Option<&Model>, has_source: bool) -> Check {
    let Some(edits) = file.edits() else {
        let reason =
            "the file records no digest of it: another program or an earlier release wrote it";
        return Check::skipped("metadata", reason);
    };
    let mut differences = Vec::new();
    if edits.shapes_changed {
        differences.push("the list of tensors is not the one that was written".to_owned());
    }
    let mut notes = Vec::new();
    for key in &edits.keys {
        match breakage(key, &edits.keys, model) {
            Some(cause) => differences.push(format!("`{key:.100}` was changed, and {cause}")),
            None if !has_source && !only_describes(key) => differences.push(format!(
                "`{key:.100}` was changed after the file was written; if that was meant, \
                 `tritpack pack` writes a copy that records it"
            )),
            None => notes.push(format!("`{key:.100}` was changed after the file was written")),
        }
    }
    let detail = match notes.len() {
        0 => "every key is as it was written".to_owned(),
        count => format!("{count} of the keys were changed, and the model is still usable"),
    };
    Check::of("metadata", differences, detail).with_notes(notes)
}

/// Whether `key` says something about the model that changes nothing that it does.
fn only_describes(key: &str) -> bool {
    let is_general = key.starts_with("general.") && key != ARCHITECTURE;
    is_general || key.starts_with("quantize.") || key == "tritpack.source"
}

/// What is wrong with the part of the model that `key` describes, if anything is.
fn breakage(key: &str, changed: &[String], model: Option<&Model>) -> Option<String> {
    let Some(model) = model else { return Some("the model does not open".to_owned()) };
    if Edits::is_to_record(key) {
        return Some("it is part of the record".to_owned());
    }
    let error = if key.starts_with("tokenizer.") || key.starts_with("tritpack.tokenizer.") {
        model.vocabulary().err()?
    } else if key == ARCHITECTURE || !key.starts_with("general.") {
        model.architecture().err()?
    } else {
        return None;
    };
    // `pack` also writes files that were never understood, and no edit is to blame for that.
    let is_as_written = |name: &str| !changed.iter().any(|key| key == name);
    let may_be_usable = match error.id() {
        Code::UnknownArchitecture => is_as_written(ARCHITECTURE),
        // Other engines know many more pre-tokenizers.
        Code::UnknownTokenizer => is_as_written("tokenizer.ggml.model"),
        _ => false,
    };
    (!may_be_usable).then(|| format!("now {error}"))
}
