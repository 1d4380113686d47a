//! A synthetic model as a file, for other engines and for the commands that read one.

use std::path::Path;
use std::sync::Arc;

use tritpack_packer::{Destination, Format, Plan, PlanOptions};
use tritpack_ternary::{Code, Model, Progress, Result, Segmenter, Vocabulary};

use super::pieces::pieces;
use super::{Published, model};

pub(super) fn vocabulary(count: usize) -> Vocabulary {
    let (tokens, kinds): (Vec<String>, _) = pieces(count).unzip();
    Vocabulary {
        tokens: tokens.iter().collect(),
        kinds,
        segmenter: Segmenter::Pieces {
            scores: (0..count).map(|id| -(id as f32)).collect(),
            space_prefix: true,
            prefix_after_added: true,
            prefix_before_space: true,
        },
        bos: Some(1),
        hides_bos_from_templates: false,
        stops: vec![2],
        unknown: Some(0),
        padding: None,
        add_bos: true,
        add_eos: false,
        strips: Default::default(),
        templates: Vec::new(),
        original: None,
    }
}

/// Writes random weights in the shapes of a published model, in Q2_0, and returns the file's size.
pub fn write_gguf(published: Published, path: &Path, progress: &Progress) -> Result<u64> {
    let mut model = model(published)?;
    model.vocabulary = Ok(Arc::new(vocabulary(model.architecture()?.settings.vocabulary)));
    write(&model, Format::Q2_0, path, progress)
}

/// Writes any model as a new file, and returns its size.
pub(crate) fn write(
    model: &Model,
    format: Format,
    path: &Path,
    progress: &Progress,
) -> Result<u64> {
    let surveys = tritpack_packer::survey(model, progress).into_iter().map(Option::transpose);
    let surveys = surveys.collect::<Result<Vec<_>>>()?;
    let plan = Plan::new(model, &surveys, format, &PlanOptions::default(), progress)?;
    let destination =
        Destination { path: path.to_owned(), zstd: false, force: false, replaceable: Vec::new() };
    let staged = tritpack_packer::write(&[(&plan, destination)], progress);
    let published = staged.and_then(|staged| tritpack_packer::publish(staged, progress));
    published.map_err(|error| match error.id() {
        Code::OutputExists | Code::InvalidPath => error.with_hint("name a new file"),
        _ => error,
    })?;
    Ok(plan.file_bytes())
}
