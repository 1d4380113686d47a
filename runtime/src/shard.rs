//! The rows of each matrix that one rank computes, surveyed and ready to load.
//!
//! A single process is the one-rank case: its share of everything is all of it.

use std::collections::HashMap;
use std::ops::Range;

use rayon::prelude::*;
use tritpack_ternary::{Architecture, Counts, Model, Progress, Result, Role, Survey, Tensor};

use crate::Ranks;

/// A rank's rows of a matrix, or of each expert of one.
pub(crate) struct Part<'a> {
    pub tensor: &'a Tensor,
    pub rows: Range<usize>,
    pub survey: Option<Survey>,
}

/// `rows` of each expert of `tensor`, or of the tensor itself if it has none.
pub(crate) fn of_each_expert(
    tensor: &Tensor,
    rows: &Range<usize>,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let (Range { start, end }, height) = (rows.clone(), tensor.shape.matrix_rows());
    (0..tensor.shape.rows()).step_by(height).map(move |first| first + start..first + end)
}

impl Part<'_> {
    pub fn weights(&self) -> u64 {
        let shape = &self.tensor.shape;
        shape.weights() / shape.matrix_rows() as u64 * self.rows.len() as u64
    }
}

/// The query heads that a rank attends with, and the KV heads that those use.
///
/// A KV head whose queries fall on two ranks is computed and cached by both.
#[derive(Clone, Debug)]
pub(crate) struct Heads {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Heads {
    pub fn of(architecture: &Architecture, ranks: &Ranks) -> Self {
        let (queries, group) =
            (ranks.share(architecture.heads), architecture.heads / architecture.kv_heads);
        let keys = if queries.is_empty() {
            0..0
        } else {
            queries.start / group..queries.end.div_ceil(group)
        };
        Self { queries, keys }
    }
}

pub(crate) struct Shard<'a> {
    pub model: &'a Model,
    pub architecture: &'a Architecture,
    /// The name of the tensor that gives the logits.
    pub head: &'static str,
    tensors: HashMap<&'a str, &'a Tensor>,
    parts: HashMap<&'a str, Part<'a>>,
}

impl<'a> Shard<'a> {
    /// Surveys this rank's rows, and begins the stage in which they are loaded.
    pub fn survey(model: &'a Model, ranks: &Ranks, progress: &Progress) -> Result<Self> {
        let architecture = model.architecture()?;
        let tensors: HashMap<_, _> = model.tensors.iter().map(|t| (t.name.as_str(), t)).collect();
        let head = if tensors.contains_key("output.weight") {
            "output.weight"
        } else {
            "token_embd.weight"
        };
        let heads = Heads::of(architecture, ranks);
        let of_heads = |heads: &Range<usize>| {
            heads.start * architecture.head_size..heads.end * architecture.head_size
        };
        let is_matrix = |tensor: &&Tensor| {
            tensor.shape.dimensions().len() > 1
                && (tensor.role() != Role::Embedding || tensor.name == head)
        };
        let part = |tensor: &'a Tensor| {
            let rows = match tensor.role() {
                Role::Q => of_heads(&heads.queries),
                Role::K | Role::V => of_heads(&heads.keys),
                // A router is smaller than the exchange that dividing it would cost.
                Role::Other => 0..tensor.shape.rows(),
                _ => ranks.share(tensor.shape.matrix_rows()),
            };
            Part { tensor, rows, survey: None }
        };
        let mut parts: Vec<Part> = model.tensors.iter().filter(is_matrix).map(part).collect();
        let reads = parts.iter().map(|part| part.weights() << u8::from(part.tensor.is_ternary()));
        progress.begin("loading", reads.sum());

        parts.par_iter_mut().with_max_len(1).filter(|part| part.tensor.is_ternary()).try_for_each(
            |part| {
                let rows = of_each_expert(part.tensor, &part.rows);
                Survey::of_rows(part.tensor, rows, progress)
                    .map(|survey| part.survey = Some(survey))
            },
        )?;
        agree_on_grids(&mut parts, ranks)?;
        let parts = parts.into_iter().map(|part| (part.tensor.name.as_str(), part)).collect();
        Ok(Self { model, architecture, head, tensors, parts })
    }

    /// A tensor that the architecture calls for.
    pub fn tensor(&self, name: &str) -> &'a Tensor {
        self.tensors[name]
    }

    /// This rank's part of a matrix that the architecture calls for.
    pub fn part(&self, name: &str) -> &Part<'a> {
        &self.parts[name]
    }

    /// This rank's trits.
    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        self.parts
            .values()
            .flat_map(|part| &part.survey)
            .for_each(|survey| counts += survey.counts);
        counts
    }
}

/// Gives every rank the grid of the whole matrix. The grid decides where floats are added, so one
/// that suited only a rank's own rows would change its results in the last bit.
fn agree_on_grids(parts: &mut [Part], ranks: &Ranks) -> Result<()> {
    let surveys = parts.iter().flat_map(|part| &part.survey);
    let gaps: Vec<Vec<(u32, u32)>> = surveys.map(|survey| survey.seams.gaps().collect()).collect();
    for gaps in ranks.all(gaps)? {
        let surveys = parts.iter_mut().flat_map(|part| &mut part.survey);
        surveys.zip(gaps).for_each(|(survey, gaps)| survey.seams.extend(gaps));
    }
    for Part { tensor, survey, .. } in parts {
        if let Some(survey) = survey {
            survey.grid.columns = survey.seams.widest(tensor.shape.columns());
        }
    }
    Ok(())
}
