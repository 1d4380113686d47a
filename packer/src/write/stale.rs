//! Earlier outputs of the same name as a new one, in another number of parts or compression.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tritpack_ternary::{Code, Progress, Result, Warning};

use super::earlier::{header, is_ours, unless_refused};
use crate::keys::split::Place;
use crate::names;
use crate::publish::{is_among, names_in, parent};

/// What lies beside an output, under a name that could be taken for it.
#[derive(Default)]
pub(super) struct Stale {
    /// The files of each model that tritpack wrote there, the first part first.
    pub models: Vec<Vec<PathBuf>>,
    /// Names the files that are not tritpack's to remove.
    pub warnings: Vec<Warning>,
}

impl Stale {
    /// Looks beside the output `whole`, which has `count` parts and is made from `inputs`.
    pub(super) fn find(
        whole: &Path,
        count: usize,
        inputs: &[PathBuf],
        progress: &Progress,
    ) -> Result<Self> {
        let mut found = BTreeMap::<_, BTreeMap<usize, PathBuf>>::new();
        let spellings = [whole.to_owned(), other_compression(whole)];
        for name in names_in(parent(whole))? {
            for (spelling, whole) in spellings.iter().enumerate() {
                let place = name.to_str().and_then(|name| names::place(whole, name));
                if let Some((index, parts)) =
                    place.filter(|place| (spelling, place.1) != (0, count))
                {
                    let path = whole.with_file_name(&name);
                    found.entry((spelling, parts)).or_default().insert(index, path);
                }
            }
        }
        let mut stale = Self::default();
        for ((_, count), parts) in found {
            let mut own = Vec::new();
            let mut is_input = false;
            for (&index, path) in &parts {
                is_input |= is_among(path, inputs)?;
                // The first part is the index: only it tells who wrote the model, and in what parts.
                if (index == 0 || !own.is_empty()) && is_part(path, index, count, progress)? {
                    own.push(path.clone());
                }
            }
            if let Some(other) = parts.values().find(|path| !is_input && !own.contains(path)) {
                let message = format!(
                    "`{}` is no part of the new `{}`, nor of a model that tritpack wrote, so it \
                     was left beside it",
                    other.display(),
                    names::file_name(whole)
                );
                stale.warnings.push(Warning::new(Code::StaleOutput, message));
            }
            if !is_input && !own.is_empty() {
                stale.models.push(own);
            }
        }
        Ok(stale)
    }
}

fn other_compression(whole: &Path) -> PathBuf {
    match whole.extension() {
        Some(ending) if ending.eq_ignore_ascii_case("zst") => whole.with_extension(""),
        _ => whole.with_added_extension("zst"),
    }
}

/// Whether the file is the part that its name says, and as a first part one that tritpack wrote.
fn is_part(path: &Path, index: usize, count: usize, progress: &Progress) -> Result<bool> {
    let read = || {
        let metadata = header(path, progress)?.metadata;
        let place = Place::read(&metadata)?.map_or((0, 1), |place| (place.index, place.count));
        Ok(place == (index, count) && (index > 0 || is_ours(&metadata)))
    };
    Ok(unless_refused(read())? == Some(true))
}
