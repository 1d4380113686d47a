//! The checks that read every byte or every weight. Threads and ranks divide the tensors.

use std::collections::HashMap;

use half::f16;
use rayon::prelude::*;
use tritpack_packer::Gguf;
use tritpack_ternary::{Band, ErrorKind, Model, Progress, ReadAt, Result, Run, Tensor, bands};

use super::report::{Finding, failed, passed, skipped};
use crate::Ranks;

/// A check that the ranks divide among themselves.
struct Task<'a> {
    stage: &'a str,
    /// Ranks that name the same copy divide the work on it, and each copy is checked whole.
    copy: &'a str,
    ranks: &'a Ranks,
    progress: &'a Progress,
}

/// Puts `check` to each item, and returns the complaint about the first that has one. Damage that
/// is met while reading is such a complaint; a fault of the disk is not.
fn first_complaint<T: Sync>(
    Task { stage, copy, ranks, progress }: Task,
    items: &[T],
    size: impl Fn(&T) -> u64,
    check: impl Fn(&T) -> Result<Option<String>> + Sync,
) -> Result<Option<String>> {
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(size(&items[index])));
    let copies = ranks.all(copy.to_owned())?;
    let sharers = |copies: &[String]| copies.iter().filter(|other| *other == copy).count();
    let (place, count) = (sharers(&copies[..ranks.rank()]), sharers(&copies));
    let own: Vec<usize> = order.into_iter().skip(place).step_by(count).collect();
    progress.begin(stage, own.iter().map(|&index| size(&items[index])).sum());
    let complaints = own.into_iter().par_bridge().map(|index| match check(&items[index]) {
        Err(error) if error.kind() == ErrorKind::Refused => Ok(Some((index, error.to_string()))),
        outcome => outcome.map(|complaint| complaint.map(|complaint| (index, complaint))),
    });
    let first = complaints.collect::<Result<Vec<_>>>()?.into_iter().flatten().min();
    let of_rank = |(rank, first): (usize, Option<(usize, String)>)| {
        let place = if ranks.count() > 1 { format!(" (on rank {rank})") } else { String::new() };
        first.map(|(index, complaint)| (index, complaint + &place))
    };
    Ok(ranks
        .all(first)?
        .into_iter()
        .enumerate()
        .filter_map(of_rank)
        .min()
        .map(|(_, complaint)| complaint))
}

pub(super) fn digests(
    file: &Gguf,
    copy: &str,
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Finding> {
    let stored = file.stored();
    if stored.iter().all(|tensor| tensor.digest.is_none()) {
        return Ok(skipped("the file records no digests: another program wrote it"));
    }
    let complaint = first_complaint(
        Task { stage: "checking digests", copy, ranks, progress },
        stored,
        |t| t.bytes.size(),
        |tensor| {
            let (name, found) = (&tensor.name, tensor.compute_digest(progress)?);
            Ok(match tensor.digest {
                Some(recorded) if recorded == found => None,
                Some(recorded) => Some(format!(
                    "tensor `{name}` has digest {found:016x}, not the recorded {recorded:016x}"
                )),
                None => Some(format!("tensor `{name}` has no recorded digest")),
            })
        },
    )?;
    Ok(complaint
        .map_or_else(|| passed(format!("all {} stored tensors match", stored.len())), failed))
}

/// Reads every tensor, which finds invalid codes and values that are not finite.
pub(super) fn readable(
    model: &Model,
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Option<String>> {
    first_complaint(
        Task { stage: "reading weights", copy: "", ranks, progress },
        &model.tensors,
        |t| t.shape.weights(),
        |tensor| {
            let advance = |rows: std::ops::Range<usize>| {
                progress.advance((rows.len() * tensor.shape.columns()) as u64)
            };
            match tensor.is_ternary() {
                true => tensor.for_bands(0..tensor.shape.rows(), |rows, _| advance(rows))?,
                false => tensor.for_bytes(0..tensor.shape.rows(), |rows, _| advance(rows))?,
            }
            Ok(None)
        },
    )
}

/// Compares every weight of two models, whose rows are in the same order.
pub(super) fn compare(
    file: &Model,
    source: &Model,
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Finding> {
    let mut unmatched: HashMap<&str, &Tensor> =
        source.tensors.iter().map(|t| (t.name.as_str(), t)).collect();
    let mut pairs = Vec::new();
    for tensor in &file.tensors {
        let name = tensor.name.as_str();
        match unmatched.remove(name) {
            Some(original) if original.shape == tensor.shape => pairs.push((tensor, original)),
            Some(Tensor { shape, .. }) => {
                return Ok(failed(format!(
                    "tensor `{name}` is {} in the file and {shape} in the source",
                    tensor.shape
                )));
            }
            None => return Ok(failed(format!("tensor `{name}` is not in the source"))),
        }
    }
    if let Some(name) = unmatched.keys().min() {
        return Ok(failed(format!("tensor `{name}` is not in the file")));
    }
    let (task, size) = (
        Task { stage: "comparing weights", copy: "", ranks, progress },
        |(t, _): &(&Tensor, _)| t.shape.weights(),
    );
    let complaint =
        first_complaint(task, &pairs, size, |&(file, source)| difference(file, source, progress))?;
    let count: u64 = pairs.iter().map(size).sum();
    Ok(complaint.map_or_else(|| passed(format!("all {count} weights equal the source's")), failed))
}

/// The one change that a format may make: a scale rounded to F16, but not to nothing.
fn is_same_scale(file: f32, source: f32) -> bool {
    file == source || (file != 0.0 && file == f16::from_f32(source).to_f32())
}

fn are_same_bands(file: &Band, source: &Band) -> bool {
    let same = |(a, b): (&Run, &Run)| {
        (a.first, a.last) == (b.first, b.last) && is_same_scale(a.scale, b.scale)
    };
    let same_runs = |a: &[Run], b: &[Run]| a.len() == b.len() && a.iter().zip(b).all(same);
    file.trits() == source.trits()
        && (0..file.rows()).all(|row| same_runs(file.runs(row), source.runs(row)))
}

/// Describes the first weight that differs. Values are looked at only where the stored forms differ.
fn difference(file: &Tensor, source: &Tensor, progress: &Progress) -> Result<Option<String>> {
    let columns = file.shape.columns();
    let (mut ours, mut theirs) = (Band::new(columns), Band::new(columns));
    for rows in bands(0..file.shape.rows(), columns) {
        progress.advance((rows.len() * columns) as u64)?;
        let mut identical = false;
        if file.is_ternary() && source.is_ternary() {
            file.read_band(rows.clone(), &mut ours)?;
            source.read_band(rows.clone(), &mut theirs)?;
            identical = are_same_bands(&ours, &theirs);
        } else if file.encoding() == source.encoding() {
            file.for_bytes(rows.clone(), |rows, ours| {
                source.for_bytes(rows, |_, theirs| {
                    identical = ours == theirs;
                    Ok(())
                })
            })?;
        }
        if identical {
            continue;
        }
        let (mut ours, mut theirs) =
            (vec![0.0; rows.len() * columns], vec![0.0; rows.len() * columns]);
        file.read_values(rows.clone(), &mut ours)?;
        source.read_values(rows.clone(), &mut theirs)?;
        let same = |(&a, &b): (&f32, &f32)| a == b || (source.is_ternary() && is_same_scale(a, b));
        if let Some(at) = ours.iter().zip(&theirs).position(|pair| !same(pair)) {
            let (name, row, column) = (&file.name, rows.start + at / columns, at % columns);
            return Ok(Some(format!(
                "tensor `{name}` has {} at row {row}, column {column}, where the source has {}",
                ours[at], theirs[at]
            )));
        }
    }
    Ok(None)
}
