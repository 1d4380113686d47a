//! Rope, the KV cache and attention, for this rank's heads.

use std::ops::Range;

use tritpack_kernels::{Area, Arena, HeadCache, floats};
use tritpack_ternary::{Architecture, Pairing, Result};

use super::products::Workers;
use crate::Ranks;
use crate::rope::Rope;
use crate::shard::Heads;

/// Tokens that attend together, and so share each load of a key or a value.
const TOKEN_STEP: usize = 8;

pub(super) struct Attention {
    architecture: Architecture,
    pairing: Pairing,
    heads: Heads,
    rope: Rope,
    /// For each layer, one for each of this rank's KV heads.
    caches: Vec<Vec<HeadCache>>,
    positions: Range<usize>,
    /// For each token of the batch, the sine and cosine of each pair.
    turns: Vec<(f32, f32)>,
}

impl Attention {
    pub fn new(architecture: &Architecture, pairing: Pairing, ranks: &Ranks) -> Self {
        Self {
            architecture: architecture.clone(),
            pairing,
            heads: Heads::of(architecture, ranks),
            rope: Rope::default(),
            caches: Vec::new(),
            positions: 0..0,
            turns: Vec::new(),
        }
    }

    pub fn start(&mut self, rope: Rope, capacity: usize) -> Result<()> {
        let (arena, Architecture { layers, head_size, .. }) =
            (Arena::default(), self.architecture.clone());
        let cache = |_| HeadCache::new(&arena, head_size, capacity);
        self.caches.clear();
        self.caches = (0..layers)
            .map(|_| self.heads.keys.clone().map(cache).collect())
            .collect::<Result<_>>()?;
        self.rope = rope;
        Ok(())
    }

    pub fn cache_bytes(&self) -> u64 {
        self.caches.iter().flatten().map(HeadCache::bytes).sum()
    }

    /// Sets the positions of the next batch.
    pub fn advance_to(&mut self, positions: Range<usize>) {
        self.turns.clear();
        self.turns.extend(positions.clone().flat_map(|position| self.rope.turns(position)));
        self.positions = positions;
    }

    /// Attends from the queries in `qkv`, and writes this rank's columns of `out`.
    pub fn run(
        &mut self,
        workers: &mut Workers,
        layer: usize,
        norms: Option<&[Vec<f32>; 2]>,
        qkv: &[f32],
        out: &mut [f32],
    ) {
        let Architecture { heads, kv_heads, head_size, norm_epsilon, .. } = self.architecture;
        let Self { heads: Heads { queries, keys }, positions, turns, pairing, caches, .. } = self;
        let (caches, pairing) = (&mut caches[layer], *pairing);
        let (tokens, group) = (positions.len(), heads / kv_heads);
        let head = |token: usize, place: usize| {
            &qkv[(token * (queries.len() + 2 * keys.len()) + place) * head_size..][..head_size]
        };
        let rotated = |token: usize, place: usize, out: &mut [f32]| {
            out.copy_from_slice(head(token, place));
            if let Some(norms) = norms {
                floats::rms_norm(out, &norms[usize::from(place >= queries.len())], norm_epsilon);
            }
            rotate(out, &turns[token * head_size / 2..], pairing);
        };

        workers.pool.for_each(caches, |index, cache| {
            let (place, mut key) = (queries.len() + index, vec![0.0; head_size]);
            for (token, position) in positions.clone().enumerate() {
                rotated(token, place, &mut key);
                cache.store(position, &key, head(token, place + keys.len()));
            }
        });

        // The heads of a group are parted only where threads would otherwise stand idle.
        let tasks = (tokens.div_ceil(TOKEN_STEP) * keys.len()).max(1);
        let head_step = group.div_ceil(workers.pool.threads().div_ceil(tasks));
        let mut tiles = Vec::new();
        for token in (0..tokens).step_by(TOKEN_STEP) {
            for key in keys.clone() {
                let end = queries.end.min((key + 1) * group);
                tiles.extend((queries.start.max(key * group)..end).step_by(head_step).map(
                    |first| Area {
                        rows: token..tokens.min(token + TOKEN_STEP),
                        columns: first * head_size..end.min(first + head_step) * head_size,
                    },
                ));
            }
        }
        let kernel = workers.kernel;
        workers.pool.for_tiles(out, heads * head_size, &tiles, |_, mut tile| {
            let Area { rows, columns } = tile.area();
            let (first, count) = (columns.start / head_size, columns.len() / head_size);
            let token = |query: usize| rows.start + query / count;
            let mut turned = vec![0.0; rows.len() * columns.len()];
            for (query, out) in turned.chunks_mut(head_size).enumerate() {
                rotated(token(query), first - queries.start + query % count, out);
            }
            caches[first / group - keys.start].attend(
                kernel,
                &turned.chunks(head_size).collect::<Vec<_>>(),
                |query| positions.start + token(query) + 1,
                |query, mixed| {
                    tile.row(token(query))[query % count * head_size..][..head_size]
                        .copy_from_slice(mixed);
                },
            );
        });
    }
}

/// Turns each pair of a head.
fn rotate(head: &mut [f32], turns: &[(f32, f32)], pairing: Pairing) {
    let turn = |a: &mut f32, b: &mut f32, (sin, cos): (f32, f32)| {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    };
    match pairing {
        Pairing::Adjacent => {
            head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], &by)| turn(a, b, by));
        }
        Pairing::Halves => {
            let (low, high) = head.split_at_mut(head.len() / 2);
            low.iter_mut().zip(high).zip(turns).for_each(|((a, b), &by)| turn(a, b, by));
        }
    }
}
