//! The KV cache on the device, and causal attention over it.

use tritpack_ternary::{Attention as Spec, Pairing, Result};

use super::abi::{
    self, ATTENTION_SCRATCH_BYTES, ATTENTION_TILE, Address, Launch, MOST_SEQUENCES, QUERIES, ROUND,
    SPAN_RESULT_BYTES, WORKERS,
};
use super::mailbox::{Accesses, floats};
use super::pass::FEW_TOKENS;
use super::step::{Kind, Step};
use super::{Buffer, Cuda, Handle, attend_each, chunks};
use crate::gpu::{Chunk, Heads, LayerState, MixerIo, StateShape, unsupported_shape};

/// The head sizes that a large batch's kernels are compiled for, each with its kernels for storing a
/// prompt's heads, for attending in a prompt and for single tokens. A smaller head is padded.
const KERNELS: [(usize, [&str; 3]); 3] = [
    (64, ["store_heads_64", "attend_many_64", "attend_each_64"]),
    (128, ["store_heads_128", "attend_many_128", "attend_each_128"]),
    (abi::LARGEST_HEAD, ["store_heads_256", "attend_many_256", "attend_each_256"]),
];

fn kernels(spec: &Spec) -> Result<[&'static str; 3]> {
    let size = spec.head_size;
    // The kernels take a head's values in pairs, whether or not rope rotates them.
    let fitting = KERNELS.into_iter().find(|&(padded, _)| size <= padded && size.is_multiple_of(2));
    fitting.map(|(_, kernels)| kernels).ok_or_else(|| {
        let message = format!("the CUDA kernels take heads of an even size up to 256, not {size}");
        unsupported_shape(message)
    })
}

/// Refuses heads that there is no kernel for.
pub(super) fn check(spec: &Spec) -> Result<()> {
    kernels(spec).map(drop)
}

/// The length of a row of the cache, which the tensor cores take 16 values at a time.
fn stride(spec: &Spec) -> usize {
    spec.head_size.next_multiple_of(16)
}

/// What a stage of a pass's ring holds of the cache.
const STAGE_BYTES: usize = 16 << 10;

/// One block takes all the keys that a token sees if they are no more bytes than this. They and
/// their values then about fit the ring, and merging spans would cost more than it saves.
const WHOLE_BYTES: usize = 6 * STAGE_BYTES;

/// The keys have a plane for each head, and so have the values.
pub(super) fn cache_shape(spec: &Spec, tokens: usize) -> StateShape {
    StateShape { planes: spec.kv_heads, plane_words: [tokens.saturating_mul(stride(spec) / 2); 2] }
}

fn cache_argument(
    heads: &Heads<Cuda>,
    chunk: &Chunk<Cuda>,
    cache: &LayerState<Cuda>,
) -> abi::Cache {
    let spec = heads.spec;
    let rope = &chunk.ropes[heads.rope];
    let plane_words = cache.shape.plane_words[0];
    let capacity = plane_words * 2 / stride(spec);
    assert!(chunk.position + chunk.rows.len() <= capacity, "the cache is full");
    let [keys, values] =
        cache.buffers.each_ref().map(|own| own.span(0, spec.kv_heads * plane_words));
    abi::Cache {
        keys,
        values,
        frequencies: rope.frequencies.device.span(0, spec.rope.width / 2),
        position: chunk.position as u32,
        first_row: chunk.rows.start as u32,
        capacity: capacity as u32,
        window: spec.window.map_or(capacity, |size| size.min(capacity)) as u32,
        magnitude: rope.magnitude,
        ..Default::default()
    }
}

/// Memory that attention uses again from layer to layer.
pub(super) struct AttentionScratch {
    handle: Handle,
    queries: Buffer<u16>,
    span_results: Buffer<u8>,
    arrivals: Buffer<u32>,
}

impl AttentionScratch {
    pub fn new(handle: &Handle) -> Self {
        Self {
            handle: handle.clone(),
            queries: handle.buffer(),
            span_results: handle.buffer(),
            arrivals: handle.buffer(),
        }
    }

    /// A head that is too large for F16 is reported at `overflow`.
    pub fn attend(
        &mut self,
        heads: &Heads<Cuda>,
        io: MixerIo<Cuda>,
        overflow: Address,
    ) -> Result<()> {
        let rows = io.rows();
        let MixerIo { sequences, projected, out } = io;
        let spec = heads.spec;
        let counts = [spec.heads, spec.kv_heads, spec.kv_heads];
        let shared = abi::Attention {
            projected: projected.span(0, rows * spec.projected()),
            out: out.reserve(rows * spec.heads * spec.head_size)?,
            biases: heads.biases.map_or([0; 3], |biases| {
                std::array::from_fn(|kind| biases[kind].span(0, counts[kind] * spec.head_size))
            }),
            norms: heads
                .norms
                .map_or([0; 2], |norms| norms.each_ref().map(|norm| norm.span(0, spec.head_size))),
            overflow,
            layer: heads.layer as u32,
            heads: spec.heads as u32,
            kv_heads: spec.kv_heads as u32,
            head_size: spec.head_size as u32,
            stride: stride(spec) as u32,
            rope_width: spec.rope.width as u32,
            adjacent: (spec.rope.pairing == Pairing::Adjacent).into(),
            gated: spec.gated.into(),
            epsilon: heads.epsilon,
            padding: 0,
        };
        let (mut singles, mut prompts) = (Vec::new(), Vec::new());
        for (chunk, cache) in sequences {
            let cache = cache_argument(heads, chunk, cache);
            match chunk.rows.len() {
                1 => singles.push(cache),
                tokens => prompts.push((cache, tokens)),
            }
        }
        self.attend_many(spec, shared, &prompts)?;
        for caches in singles.chunks(MOST_SEQUENCES) {
            let (argument, grid) = self.attend_one(spec, shared, caches)?;
            // Few long sequences are cut into spans, which only a pass can join.
            if rows > FEW_TOKENS && argument.caches.iter().all(|cache| cache.spans <= 1) {
                let [.., kernel] = kernels(spec)?;
                let sizes = [rows, spec.projected()];
                attend_each::launch(&self.handle, kernel, argument, caches.len(), sizes);
                continue;
            }
            let input = floats(shared.projected, rows * spec.projected());
            let output = floats(shared.out, rows * spec.heads * spec.head_size);
            let step = Step::new(Kind::AttendOne, grid, &argument)
                .with_scratch(ATTENTION_SCRATCH_BYTES)
                .with_cache(STAGE_BYTES)
                .with_unused((MOST_SEQUENCES - caches.len()) * size_of::<abi::Cache>())
                .with_accesses(Accesses {
                    posts: caches.len() == rows,
                    ..Accesses::new(input, output)
                });
            self.handle.launch(step);
        }
        Ok(())
    }

    /// The argument for sequences that take one token each, and the grid of its work items.
    fn attend_one(
        &mut self,
        spec: &Spec,
        shared: abi::Attention,
        caches: &[abi::Cache],
    ) -> Result<(abi::AttendOne, [usize; 2])> {
        let queries_per_kv_head = spec.heads / spec.kv_heads;
        let sets_per_kv_head = queries_per_kv_head.div_ceil(QUERIES);
        let sets = spec.kv_heads * sets_per_kv_head;
        let all_sets = sets * caches.len();
        let most_spans = (self.handle.card().processors / all_sets).max(1);
        let row_bytes = stride(spec) * size_of::<u16>();
        let stage_rows = ROUND.min(1 << (STAGE_BYTES / row_bytes).ilog2());
        let result_bytes = all_sets * most_spans * WORKERS * SPAN_RESULT_BYTES;
        let mut argument = abi::AttendOne {
            shared,
            results: self.span_results.reserve(result_bytes)?,
            arrivals: self.arrivals.reserve(all_sets)?,
            sets: sets.into(),
            sets_per_kv_head: sets_per_kv_head.into(),
            queries_per_kv_head: queries_per_kv_head as u32,
            stage_rows: stage_rows as u32,
            most_spans: most_spans as u32,
            ..Default::default()
        };
        let mut widest = 1;
        for (&cache, place) in caches.iter().zip(&mut argument.caches) {
            let seen = cache.window.min(cache.position + 1) as usize;
            let length = if seen * row_bytes <= WHOLE_BYTES {
                seen
            } else {
                seen.div_ceil(most_spans).next_multiple_of(16).max(2 * stage_rows)
            };
            let spans = seen.div_ceil(length);
            *place = abi::Cache { span_length: length as u32, spans: spans as u32, ..cache };
            widest = widest.max(spans);
        }
        Ok((argument, [sets * widest, caches.len()]))
    }

    /// For sequences that take several tokens each.
    fn attend_many(
        &mut self,
        spec: &Spec,
        shared: abi::Attention,
        prompts: &[(abi::Cache, usize)],
    ) -> Result<()> {
        let [store, attend, _] = kernels(spec)?;
        let rows = prompts.last().map_or(0, |(cache, tokens)| cache.first_row as usize + tokens);
        let queries = self.queries.reserve(rows * spec.heads * stride(spec))?;
        let chunk = |cache, tokens, first_tile| abi::AttentionChunk { cache, tokens, first_tile };
        for (chunks, count) in chunks::launches(prompts, ATTENTION_TILE, chunk) {
            let argument = abi::AttendMany { shared, queries, chunks };
            let all_heads = spec.heads + 2 * spec.kv_heads;
            let grid = [all_heads.div_ceil(4), count.longest.min(ATTENTION_TILE), count.tiles];
            self.handle.launch(Launch::new(store, grid, 128, &argument));
            self.handle.launch(Launch::new(attend, [spec.heads, count.tiles, 1], 128, &argument));
        }
        Ok(())
    }
}
