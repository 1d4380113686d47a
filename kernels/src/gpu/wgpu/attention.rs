//! The KV cache, and the kernels of attention.

use tritpack_ternary::{Attention as Spec, Pairing, Result};

use super::faults::Faults;
use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::{Buffer, Handle, Wgpu};
use crate::floats::rope_sin_cos;
use crate::gpu::{Chunk, Heads, LayerState, MixerIo, RopeTable, StateShape, unsupported_shape};

const STORE: Kernel = kernel!("faults", "cache", "heads", "store");
const ATTEND: Kernel = kernel!("faults", "cache", "heads", "attention_output", "attend");
const JOIN_SPANS: Kernel = kernel!("cache", "attention_output", "join_spans");

/// Spans are multiples of this many positions.
const SPAN_STEP: usize = 128;
/// No more than there are threads to join them.
const MOST_SPANS: usize = 128;
/// A head is kept in workgroup memory, of which this takes about 24 KiB.
const LARGEST_HEAD: usize = 512;
/// Up to so many positions, one span is quicker than several and the dispatch that joins them.
const ONE_SPAN: usize = 256;
/// The F16 values in a unit of the cache.
const UNIT: usize = 8;
/// The positions whose keys are interleaved.
const KEY_BLOCK: usize = 32;
/// Positions are cut into more spans until there are about this many workgroups.
const WANTED_WORKGROUPS: usize = 2048;
/// A multiply-add of attention counts as this many of a product, whose operands are used again.
const WORK_FACTOR: usize = 8;

/// The keys are one plane, and the values another.
pub(super) fn cache_shape(spec: &Spec, tokens: usize) -> StateShape {
    let position_words = spec.kv_heads * spec.head_size.next_multiple_of(UNIT) / 2;
    let words = position_words.saturating_mul(tokens.next_multiple_of(KEY_BLOCK));
    StateShape { planes: 1, plane_words: [words; 2] }
}

/// Refuses heads that the kernels cannot take.
pub(super) fn check(spec: &Spec) -> Result<()> {
    let size = spec.head_size;
    if size <= LARGEST_HEAD {
        return Ok(());
    }
    Err(unsupported_shape(format!("--device wgpu takes heads of up to {LARGEST_HEAD}, not {size}")))
}

/// What the dispatches of one sequence in one layer bind.
struct Bindings<'a> {
    heads: &'a Heads<'a, Wgpu>,
    faults: &'a Faults,
    cache: &'a LayerState<Wgpu>,
    projected: &'a Buffer,
    /// Whether it has a single token.
    is_alone: bool,
}

impl Bindings<'_> {
    fn constants(&self) -> [Constant; 7] {
        let Heads { spec, biases, norms, .. } = self.heads;
        [
            ("HEADS", spec.heads),
            ("KV_HEADS", spec.kv_heads),
            ("SIZE", spec.head_size),
            ("GATED", spec.gated.into()),
            ("BIASED", biases.is_some().into()),
            ("NORMED", norms.is_some().into()),
            ("ALONE", self.is_alone.into()),
        ]
    }
}

/// How the positions that a query sees are shared among workgroups.
#[derive(Clone, Copy)]
struct Spans {
    count: usize,
    length: usize,
}

impl Spans {
    fn new(seen: usize, queries: usize) -> Self {
        let wanted = if seen <= ONE_SPAN { 1 } else { WANTED_WORKGROUPS / queries };
        let length = seen.div_ceil(wanted.clamp(1, MOST_SPANS)).next_multiple_of(SPAN_STEP);
        Self { count: seen.div_ceil(length), length }
    }
}

fn token_work(spec: &Spec, positions: usize) -> usize {
    WORK_FACTOR * 2 * positions * spec.heads * spec.head_size
}

/// The memory that attention uses again from layer to layer.
pub(super) struct AttentionScratch {
    handle: Handle,
    partials: Buffer,
    /// For each rope and each row of the batch, the sine and the cosine of each pair.
    sin_cos: Vec<Buffer>,
}

impl AttentionScratch {
    pub fn new(handle: &Handle) -> Result<Self> {
        Ok(Self { handle: handle.clone(), partials: handle.buffer(0)?, sin_cos: Vec::new() })
    }

    /// Uploads the sines and cosines of a batch.
    pub fn begin(&mut self, chunks: &[Chunk<Wgpu>]) -> Result<()> {
        for rope in 0..chunks.first().map_or(0, |chunk| chunk.ropes.len()) {
            let pairs = chunks.iter().flat_map(|chunk| {
                let RopeTable { frequencies, magnitude } = &chunk.ropes[rope];
                let positions = chunk.position..chunk.position + chunk.rows.len();
                positions.flat_map(|position| rope_sin_cos(&frequencies.host, *magnitude, position))
            });
            let pairs: Vec<[f32; 2]> = pairs.map(Into::into).collect();
            match self.sin_cos.get_mut(rope) {
                Some(buffer) => buffer.write(&pairs)?,
                None => self.sin_cos.push(self.handle.upload(&pairs)?),
            }
        }
        Ok(())
    }

    pub fn attend(
        &mut self,
        heads: &Heads<Wgpu>,
        io: MixerIo<Wgpu>,
        faults: &Faults,
    ) -> Result<()> {
        let spec = heads.spec;
        let rows = io.rows();
        let MixerIo { sequences, projected, out } = io;
        out.reserve(rows * spec.heads * spec.head_size)?;
        for (chunk, cache) in sequences {
            let bindings =
                Bindings { heads, faults, cache, projected, is_alone: chunk.rows.len() == 1 };
            let end = chunk.position + chunk.rows.len();
            let seen = end.min(spec.window.unwrap_or(usize::MAX));
            if !bindings.is_alone {
                self.launch(&bindings, chunk, None);
            }
            for tokens in chunk.split(self.handle.items_per_dispatch(token_work(spec, seen))) {
                let queries = tokens.rows.len() * spec.heads;
                let spans = Spans::new(seen, queries);
                if spans.count == 1 {
                    self.launch(&bindings, &tokens, Some((spans, out)));
                    continue;
                }
                self.partials.reserve(WANTED_WORKGROUPS * (spec.head_size + 2))?;
                self.launch(&bindings, &tokens, Some((spans, &self.partials)));
                self.handle.launch(Launch {
                    kernel: &JOIN_SPANS,
                    constants: &bindings.constants(),
                    arguments: arguments![tokens.rows.start, spans.count],
                    reads: &[&self.partials, projected],
                    writes: &[out],
                    grid: [spec.heads, tokens.rows.len(), 1],
                    work: 0,
                });
            }
        }
        Ok(())
    }

    /// Attends by some spans and writes to their buffer, or without them only extends the cache.
    fn launch(
        &self,
        bindings: &Bindings,
        tokens: &Chunk<Wgpu>,
        attending: Option<(Spans, &Buffer)>,
    ) {
        let &Bindings { heads, faults, cache, projected, .. } = bindings;
        let spec = heads.spec;
        // Any buffer may stand in for one that is not read.
        let biases = heads.biases.map_or([projected; 3], <[_; 3]>::each_ref);
        let norms = heads.norms.map_or([projected; 2], <[_; 2]>::each_ref);
        let mut writes = vec![&cache.buffers[0], &cache.buffers[1], &faults.buffer];
        let (kernel, head_count, spans) = match attending {
            Some((spans, out)) => {
                writes.push(out);
                (&ATTEND, spec.heads, spans)
            }
            None => (&STORE, spec.kv_heads, Spans { count: 1, length: 0 }),
        };
        self.handle.launch(Launch {
            kernel,
            constants: &bindings.constants(),
            arguments: arguments![
                tokens.rows.start,
                tokens.position,
                spec.rope.width / 2,
                spec.rope.pairing == Pairing::Adjacent,
                heads.epsilon,
                heads.layer,
                spec.window.unwrap_or(usize::MAX),
                spans.count,
                spans.length,
            ],
            reads: &[&[projected, &self.sin_cos[heads.rope]][..], &biases, &norms].concat(),
            writes: &writes,
            grid: [head_count, tokens.rows.len(), spans.count],
            work: tokens.rows.len() * token_work(spec, spans.count * spans.length),
        });
    }
}
