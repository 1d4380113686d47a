//! The KV cache, and the kernels of attention.

use tritpack_ternary::{Attention as Spec, Pairing, Result};

use super::driver::{Limits, WORD};
use super::faults::Faults;
use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::{Buffer, Handle, Wgpu};
use crate::floats::rope_sin_cos;
use crate::gpu::{Chunk, Heads, LayerState, MixerIo, RopeTable, StateShape, unsupported_shape};

const STORE: Kernel = kernel!("faults", "cache", "heads", "store");
const ATTEND: Kernel = kernel!("faults", "cache", "heads", "attention_output", "attend");
const ATTEND_PROMPT: Kernel =
    kernel!("faults", "cache", "heads", "attention_output", "attend_prompt");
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
/// The queries of a workgroup of `attend_prompt.wgsl`.
const PROMPT_QUERIES: usize = 32;
/// It has no spans, so with fewer queries in all it would leave most of a card idle.
const FEWEST_PROMPT_QUERIES: usize = 512;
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

/// Whether `attend_prompt.wgsl` can take so many `tokens`, and is the faster for them.
fn suits_prompt_kernel(limits: &Limits, spec: &Spec, tokens: usize) -> bool {
    /// A team has a thread for each unit.
    const LARGEST_HEAD: usize = 32 * UNIT;
    /// For each query, the weights of 64 positions and a value from each thread of its team.
    const OTHER_WORDS: usize = 64 + 32;
    let words = PROMPT_QUERIES * (spec.head_size.next_multiple_of(UNIT) + OTHER_WORDS);
    tokens * spec.heads >= FEWEST_PROMPT_QUERIES
        && spec.head_size <= LARGEST_HEAD
        && words * WORD <= limits.workgroup_bytes
}

/// What a dispatch does for its tokens.
#[derive(Clone, Copy)]
enum Task<'a> {
    /// It only extends the cache.
    Store,
    /// It attends by these spans, and writes to their buffer.
    Attend(Spans, &'a Buffer),
    /// It attends to at most so many positions for many queries together.
    AttendPrompt(usize, &'a Buffer),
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
                self.launch(&bindings, chunk, Task::Store);
            }
            for tokens in chunk.split(self.handle.items_per_dispatch(token_work(spec, seen))) {
                if !bindings.is_alone
                    && suits_prompt_kernel(self.handle.limits(), spec, tokens.rows.len())
                {
                    self.launch(&bindings, &tokens, Task::AttendPrompt(seen, out));
                    continue;
                }
                let queries = tokens.rows.len() * spec.heads;
                let spans = Spans::new(seen, queries);
                if spans.count == 1 {
                    self.launch(&bindings, &tokens, Task::Attend(spans, out));
                    continue;
                }
                self.partials.reserve(WANTED_WORKGROUPS * (spec.head_size + 2))?;
                self.launch(&bindings, &tokens, Task::Attend(spans, &self.partials));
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

    fn launch(&self, bindings: &Bindings, tokens: &Chunk<Wgpu>, task: Task) {
        let &Bindings { heads, faults, cache, projected, .. } = bindings;
        let spec = heads.spec;
        // Any buffer may stand in for one that is not read.
        let biases = heads.biases.map_or([projected; 3], <[_; 3]>::each_ref);
        let norms = heads.norms.map_or([projected; 2], <[_; 2]>::each_ref);
        let count = tokens.rows.len();
        let whole = |length| Spans { count: 1, length };
        let (kernel, [x, y], spans, out) = match task {
            Task::Store => (&STORE, [spec.kv_heads, count], whole(0), None),
            Task::Attend(spans, out) => (&ATTEND, [spec.heads, count], spans, Some(out)),
            Task::AttendPrompt(seen, out) => {
                let workgroups = (count * spec.heads / spec.kv_heads).div_ceil(PROMPT_QUERIES);
                (&ATTEND_PROMPT, [spec.kv_heads, workgroups], whole(seen), Some(out))
            }
        };
        let mut writes = vec![&cache.buffers[0], &cache.buffers[1], &faults.buffer];
        writes.extend(out);
        self.handle.launch(Launch {
            kernel,
            constants: &bindings.constants(),
            arguments: arguments![
                tokens.rows.start,
                tokens.position,
                count,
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
            grid: [x, y, spans.count],
            work: count * token_work(spec, spans.count * spans.length),
        });
    }
}
