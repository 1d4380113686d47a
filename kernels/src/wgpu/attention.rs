//! The KV cache, and the kernels of attention.

use tritpack_ternary::{Attention as Spec, Code, Error, Pairing, Result};

use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::{Buffer, Gpu, Stretch};

const STORE: Kernel = kernel!("faults", "cache", "heads", "store");
const ATTEND: Kernel = kernel!("faults", "cache", "heads", "answer", "attend");
const JOIN_SPANS: Kernel = kernel!("cache", "answer", "join_spans");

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

/// The keys and values of one layer of one sequence.
pub struct KvCache {
    keys: Buffer,
    values: Buffer,
    position_words: usize,
}

impl KvCache {
    /// A cache with room for `capacity` tokens.
    pub fn new(gpu: &Gpu, spec: &Spec, capacity: usize) -> Result<Self> {
        let position_words = spec.kv_heads * spec.head_size.next_multiple_of(UNIT) / 2;
        let words = position_words.saturating_mul(capacity.next_multiple_of(KEY_BLOCK));
        Ok(Self { keys: gpu.buffer(words)?, values: gpu.buffer(words)?, position_words })
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> u64 {
        self.keys.bytes() + self.values.bytes()
    }

    /// Takes the first `tokens` positions of another cache of the same layer.
    pub fn copy_from(&mut self, other: &Self, tokens: usize) {
        let words = self.position_words * tokens.next_multiple_of(KEY_BLOCK);
        self.keys.copy_from(&other.keys, 0..words, 0);
        self.values.copy_from(&other.values, 0..words, 0);
    }
}

/// One layer's heads.
pub struct Heads<'a> {
    /// The layer, for the report of an overflow.
    pub layer: usize,
    /// Their sizes.
    pub spec: &'a Spec,
    /// Of the queries, the keys and the values.
    pub biases: Option<&'a [Buffer; 3]>,
    /// Of a query head and of a key head.
    pub norms: Option<&'a [Buffer; 2]>,
    /// What the norms add to the mean square.
    pub epsilon: f32,
    /// For each row of the batch, the sine and the cosine of each pair that turns.
    pub turns: &'a Buffer,
    /// See [`super::Workspace::faults`].
    pub faults: &'a Buffer,
}

/// One sequence's turn at one layer.
struct Turn<'a> {
    heads: &'a Heads<'a>,
    cache: &'a KvCache,
    projected: &'a Buffer,
    /// Whether it has a single token.
    is_alone: bool,
}

impl Turn<'_> {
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
pub struct Attention {
    gpu: Gpu,
    partials: Buffer,
}

impl Attention {
    /// Refuses heads that the kernels cannot take.
    pub fn check(spec: &Spec) -> Result<()> {
        let size = spec.head_size;
        if size <= LARGEST_HEAD {
            return Ok(());
        }
        let message = format!("--device wgpu takes heads of up to {LARGEST_HEAD}, not {size}");
        Err(Error::unsupported(Code::UnsupportedShape, message).with_hint("use --device cpu"))
    }

    /// This takes next to no memory until it is used.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), partials: gpu.buffer(0)? })
    }

    /// Extends the cache of each sequence by its rows of `projected`, and attends from those.
    pub fn attend(
        &mut self,
        heads: &Heads,
        sequences: &[(Stretch, &KvCache)],
        projected: &Buffer,
        mixed: &mut Buffer,
    ) -> Result<()> {
        let spec = heads.spec;
        let rows = sequences.last().map_or(0, |(stretch, _)| stretch.rows.end);
        mixed.reserve(rows * spec.heads * spec.head_size)?;
        for (stretch, cache) in sequences {
            let turn = Turn { heads, cache, projected, is_alone: stretch.rows.len() == 1 };
            let end = stretch.position + stretch.rows.len();
            let seen = end.min(spec.window.unwrap_or(usize::MAX));
            if !turn.is_alone {
                self.launch(&turn, stretch, None);
            }
            for tokens in stretch.split(self.gpu.items_per_dispatch(token_work(spec, seen))) {
                let queries = tokens.rows.len() * spec.heads;
                let spans = Spans::new(seen, queries);
                if spans.count == 1 {
                    self.launch(&turn, &tokens, Some((spans, mixed)));
                    continue;
                }
                self.partials.reserve(WANTED_WORKGROUPS * (spec.head_size + 2))?;
                self.launch(&turn, &tokens, Some((spans, &self.partials)));
                self.gpu.launch(Launch {
                    kernel: &JOIN_SPANS,
                    constants: &turn.constants(),
                    arguments: arguments![tokens.rows.start, spans.count],
                    reads: &[&self.partials, projected],
                    writes: &[mixed],
                    grid: [spec.heads, tokens.rows.len(), 1],
                    work: 0,
                });
            }
        }
        Ok(())
    }

    /// Attends by some spans and writes to their buffer, or without them only extends the cache.
    fn launch(&self, turn: &Turn, tokens: &Stretch, attending: Option<(Spans, &Buffer)>) {
        let &Turn { heads, cache, projected, .. } = turn;
        let spec = heads.spec;
        // Any buffer may stand in for one that is not read.
        let biases = heads.biases.map_or([projected; 3], <[_; 3]>::each_ref);
        let norms = heads.norms.map_or([projected; 2], <[_; 2]>::each_ref);
        let mut writes = vec![&cache.keys, &cache.values, heads.faults];
        let (kernel, head_count, spans) = match attending {
            Some((spans, out)) => {
                writes.push(out);
                (&ATTEND, spec.heads, spans)
            }
            None => (&STORE, spec.kv_heads, Spans { count: 1, length: 0 }),
        };
        self.gpu.launch(Launch {
            kernel,
            constants: &turn.constants(),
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
            reads: &[&[projected, heads.turns][..], &biases, &norms].concat(),
            writes: &writes,
            grid: [head_count, tokens.rows.len(), spans.count],
            work: tokens.rows.len() * token_work(spec, spans.count * spans.length),
        });
    }
}
