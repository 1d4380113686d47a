//! The KV cache on the device, and causal attention over it.

use tritpack_ternary::{Error, Pairing, Result};

use super::abi::{self, Launch};
use super::{Batch, Buffer, Gpu};

/// The head sizes that kernels are compiled for, each with its kernels for one token, for storing
/// many and for attending from many. A smaller head is padded in registers.
const KERNELS: [(usize, [&str; 3]); 3] = [
    (64, ["attend_one_64", "store_heads_64", "attend_many_64"]),
    (128, ["attend_one_128", "store_heads_128", "attend_many_128"]),
    (256, ["attend_one_256", "store_heads_256", "attend_many_256"]),
];

/// The heads of a model.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Layers.
    pub layers: usize,
    /// Query heads in a layer.
    pub queries: usize,
    /// Key and value heads in a layer.
    pub keys: usize,
    /// The size of each.
    pub size: usize,
    /// What rope rotates together.
    pub pairing: Pairing,
    /// That of the heads' norms.
    pub epsilon: f32,
}

/// The keys and values of a text, in every layer.
pub struct Attention {
    gpu: Gpu,
    heads: Heads,
    padded_size: usize,
    kernels: [&'static str; 3],
    capacity: usize,
    magnitude: f32,
    frequencies: Buffer<f32>,
    cache: Buffer<u16>,
    queries: Buffer<u16>,
    partials: Buffer<f32>,
    arrivals: Buffer<u32>,
}

impl Attention {
    /// Has no room until it is [started](Self::start).
    pub fn new(gpu: &Gpu, heads: Heads) -> Result<Self> {
        let Some((padded_size, kernels)) =
            KERNELS.into_iter().find(|&(size, _)| heads.size <= size)
        else {
            let message = format!(
                "heads of {} are larger than the 256 that the CUDA kernels take",
                heads.size
            );
            return Err(
                Error::unsupported("unsupported_shape", message).with_hint("use --device cpu")
            );
        };
        Ok(Self {
            gpu: gpu.clone(),
            heads,
            padded_size,
            kernels,
            capacity: 0,
            magnitude: 1.0,
            frequencies: gpu.buffer(),
            cache: gpu.buffer(),
            queries: gpu.buffer(),
            partials: gpu.buffer(),
            arrivals: gpu.buffer(),
        })
    }

    /// A row of the cache, which is loaded 16 bytes at a time.
    fn stride(&self) -> usize {
        self.heads.size.next_multiple_of(8)
    }

    /// The keys of one layer, or its values.
    fn plane(&self) -> usize {
        self.heads.keys.saturating_mul(self.capacity).saturating_mul(self.stride())
    }

    /// The memory that the cache takes.
    pub fn cache_bytes(&self) -> u64 {
        self.cache.bytes()
    }

    /// Begins a text of up to `capacity` tokens. Rope turns pair `i` at position `p` by
    /// `p * frequencies[i]`, and multiplies it by `magnitude`.
    pub fn start(&mut self, capacity: usize, frequencies: &[f32], magnitude: f32) -> Result<()> {
        (self.capacity, self.magnitude) = (capacity, magnitude);
        let len = self.plane().saturating_mul(2 * self.heads.layers);
        let growth = (len as u64).saturating_mul(2).saturating_sub(self.cache.bytes());
        self.gpu.require(format_args!("the KV cache for {capacity} tokens"), growth)?;
        self.cache.reserve(len)?;
        self.frequencies.write(frequencies)
    }

    /// Norms and rotates the queries and keys in `projected`, extends the cache, and attends.
    pub fn attend(
        &mut self,
        batch: &Batch,
        layer: usize,
        norms: Option<&[Buffer<f32>; 2]>,
        projected: &Buffer<f32>,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let (Heads { queries, keys, size, pairing, epsilon, .. }, tokens) =
            (self.heads, batch.tokens());
        let [query_norm, key_norm] =
            norms.map_or([0; 2], |norms| norms.each_ref().map(|norm| norm.span(0, size)));
        // One block for each processor leaves the other half of it to the next kernel.
        let blocks = self.gpu.card().processors.max(queries);
        let argument = abi::Attention {
            projected: projected.span(0, tokens * (queries + 2 * keys) * size),
            out: out.reserve(tokens * queries * size)?,
            keys: self.cache.span(2 * layer * self.plane(), self.plane()),
            values: self.cache.span((2 * layer + 1) * self.plane(), self.plane()),
            queries: self.queries.reserve(tokens * queries * self.stride())?,
            query_norm,
            key_norm,
            frequencies: self.frequencies.span(0, size / 2),
            position: batch.position(self.capacity),
            partials: self.partials.reserve(blocks * (self.padded_size + 2))?,
            arrivals: self.arrivals.reserve(queries)?,
            tokens: tokens as u32,
            heads: queries as u32,
            kv_heads: keys as u32,
            head_size: size as u32,
            stride: self.stride() as u32,
            capacity: self.capacity as u32,
            adjacent: (pairing == Pairing::Adjacent).into(),
            epsilon,
            magnitude: self.magnitude,
            padding: 0,
        };
        let [one, store, many] = self.kernels;
        if tokens == 1 {
            self.gpu.launch(Launch::new(one, [blocks, 1, 1], 512, &argument));
        } else {
            self.gpu.launch(Launch::new(
                store,
                [tokens, (queries + 2 * keys).div_ceil(4), 1],
                128,
                &argument,
            ));
            self.gpu.launch(Launch::new(many, [queries, tokens.div_ceil(64), 1], 128, &argument));
        }
        Ok(())
    }
}
