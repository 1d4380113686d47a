//! The one pass that reads a model and fills the files of all its plans.
//!
//! Every offset is known from the plans, so each tensor goes to its place as soon as a thread is
//! free, and no thread waits for another. The headers come last, because they hold the digests.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tritpack_ternary::{Band, Data, Progress, Result, Tensor};
use twox_hash::XxHash3_64;

use super::output::OutputFile;
use crate::Plan;
use crate::layout::Packer;
use crate::plan::map_tensors;

/// Large enough to hide the system call, small enough to be hashed and copied from the L2 cache.
const FLUSH_BYTES: usize = 256 << 10;

/// A plan, and a file for each of its parts.
pub(super) type Job<'a> = (&'a Plan, &'a [OutputFile]);

/// The place of one stored tensor, filled from front to back.
struct Sink<'a> {
    output: &'a OutputFile,
    empty: Range<u64>,
    hasher: XxHash3_64,
}

impl Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.empty.start;
        self.empty.start += bytes.len() as u64;
        if self.empty.start > self.empty.end {
            return Err(Band::changed());
        }
        self.hasher.write(bytes);
        self.output.write_at(start, bytes)
    }

    fn digest(&self) -> Result<u64> {
        if self.empty.is_empty() { Ok(self.hasher.finish()) } else { Err(Band::changed()) }
    }
}

/// One tensor on its way into one plan's files.
struct Outlet<'a> {
    tensor: &'a Tensor,
    packer: Option<Box<dyn Packer>>,
    sinks: Vec<Sink<'a>>,
    /// What the packer has made for each sink since it was last flushed.
    buffers: Vec<Vec<u8>>,
}

impl<'a> Outlet<'a> {
    fn new(&(plan, files): &Job<'a>, index: usize) -> Self {
        let choice = &plan.choices[index];
        let sinks = plan.parts.targets(index, choice).into_iter().map(|target| Sink {
            output: &files[target.part],
            empty: target.bytes,
            hasher: XxHash3_64::new(),
        });
        Self {
            tensor: &plan.model.tensors[index],
            packer: choice.packing.as_ref().map(|packing| packing.layout.packer(&packing.survey)),
            sinks: sinks.collect(),
            buffers: vec![Vec::new(); choice.fit.pieces.len()],
        }
    }

    fn pack(&mut self, band: &Band) -> Result<()> {
        self.packer.as_mut().expect("trits have a packer").pack(band, &mut self.buffers)?;
        self.flush(FLUSH_BYTES)
    }

    fn flush(&mut self, least: usize) -> Result<()> {
        for (sink, buffer) in self.sinks.iter_mut().zip(&mut self.buffers) {
            if buffer.len() >= least {
                sink.write(buffer)?;
                buffer.clear();
            }
        }
        Ok(())
    }

    /// The digest of each piece.
    fn finish(mut self) -> Result<Vec<u64>> {
        if let Some(packer) = &mut self.packer {
            packer.finish(&mut self.buffers);
        }
        self.flush(1)?;
        self.sinks.iter().map(Sink::digest).collect()
    }
}

fn have_one_source(a: &Tensor, b: &Tensor) -> bool {
    match (&a.data, &b.data) {
        (Data::Ternary(a), Data::Ternary(b)) => Arc::ptr_eq(a, b),
        (Data::Dense(a), Data::Dense(b)) => Arc::ptr_eq(&a.rows, &b.rows),
        _ => false,
    }
}

/// Writes tensor `index` of every job, and gives the digests of its pieces in each.
fn fill_tensor(jobs: &[Job], index: usize, progress: &Progress) -> Result<Vec<Vec<u64>>> {
    let mut outlets: Vec<Outlet> = jobs.iter().map(|job| Outlet::new(job, index)).collect();
    let mut waiting: Vec<&mut Outlet> = outlets.iter_mut().collect();
    // All outlets share one reading, except where `--lossy` gave a plan a tensor of its own.
    while let Some(tensor) = waiting.first().map(|outlet| outlet.tensor) {
        let mut readers: Vec<_> =
            waiting.extract_if(.., |outlet| have_one_source(outlet.tensor, tensor)).collect();
        let rows = 0..tensor.shape.rows();
        let step = readers.len() * tensor.shape.columns();
        let advance = |rows: Range<usize>| progress.advance((rows.len() * step) as u64);
        if tensor.is_ternary() {
            tensor.for_bands(rows, |rows, band| {
                readers.iter_mut().try_for_each(|outlet| outlet.pack(band))?;
                advance(rows)
            })?;
        } else {
            tensor.for_bytes(rows, |rows, bytes| {
                readers.iter_mut().try_for_each(|outlet| outlet.sinks[0].write(bytes))?;
                advance(rows)
            })?;
        }
    }
    outlets.into_iter().map(Outlet::finish).collect()
}

pub(super) fn fill(jobs: &[Job], progress: &Progress) -> Result<()> {
    let Some((first, _)) = jobs.first() else { return Ok(()) };
    let tensors = &first.model.tensors;
    let weights: u64 = tensors.iter().map(|tensor| tensor.shape.weights()).sum();
    progress.begin("writing", weights * jobs.len() as u64);

    let failure = OnceLock::new();
    let digests = map_tensors(tensors, |index, tensor| {
        if failure.get().is_some() {
            return Vec::new();
        }
        fill_tensor(jobs, index, progress).unwrap_or_else(|error| {
            failure.get_or_init(|| error.in_tensor(&tensor.name));
            Vec::new()
        })
    });
    if let Some(error) = failure.into_inner() {
        return Err(error);
    }

    for (job, (plan, files)) in jobs.iter().enumerate() {
        let digests: Vec<u64> = digests.iter().flat_map(|tensor| &tensor[job]).copied().collect();
        for (output, header) in files.iter().zip(plan.parts.headers(&digests)) {
            output.write_at(0, &header)?;
        }
    }
    Ok(())
}
