//! The tokens of a pass: their embeddings at its start, and the likeliest next one at its end.

use tritpack_ternary::Result;

use super::abi::{self, Address, Launch};
use super::matrix::Kind;
use super::product::output;
use super::{Buffer, Cuda, Handle, Matrix, transform};
use crate::ComputeLayout;
use crate::faults::{cache_overflow, check_finite};
use crate::gpu::{Embedding, Finish};

/// The words begin with what the kernels report: an overflow, and then two for each token's
/// likeliest successor. The tokens follow.
const OVERFLOW: usize = 0;
const BEST_KEYS: usize = 2;

fn look_up(embedding: &Matrix, tokens: Address, count: usize, out: abi::Output) -> Launch {
    match &embedding.kind {
        Kind::Dense(dense) => {
            let argument = abi::EmbedDense { w: dense.abi, out, tokens };
            Launch::new("embed_dense", [count, 1, 1], 256, &argument)
        }
        Kind::Ternary(ternary) => {
            assert_eq!(ternary.layout, ComputeLayout::TwoBit, "BITCOS rows have no address");
            let argument = abi::EmbedTernary { w: ternary.abi, out, tokens };
            Launch::new(
                "embed_ternary",
                [count, embedding.columns.div_ceil(256), 1],
                256,
                &argument,
            )
        }
    }
}

/// The tokens that go through the layers together, and what the kernels report of them.
pub(super) struct Batch {
    handle: Handle,
    words: Buffer<u32>,
    tokens: usize,
}

impl Batch {
    pub fn new(handle: &Handle) -> Self {
        Self { handle: handle.clone(), words: handle.buffer(), tokens: 0 }
    }

    fn tokens_at(&self) -> usize {
        BEST_KEYS + 2 * self.tokens
    }

    /// Clears the report, and writes each token's row of `embedding`.
    pub fn begin(
        &mut self,
        tokens: &[u32],
        embedding: Embedding<Cuda>,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let matrix = embedding.matrix.expect("CUDA embeds");
        let Matrix { columns, outputs: vocabulary, .. } = *matrix;
        assert!(tokens.iter().all(|&token| (token as usize) < vocabulary), "a token has no row");
        self.tokens = tokens.len();
        let mut words = vec![0; self.tokens_at()];
        words.extend(tokens);
        self.words.write(&words)?;
        let rows = output(Finish::Store(embedding.factor), out, self.tokens, columns)?;
        let tokens = self.words.span(self.tokens_at(), self.tokens);
        self.handle.launch(look_up(matrix, tokens, self.tokens, rows));
        if let Some(rotation) = embedding.rotation {
            self.handle.launch(transform::unrotate(rotation, rows.values, self.tokens, columns));
        }
        Ok(())
    }

    /// The address where attention reports an overflow.
    pub fn overflow(&self) -> Address {
        self.words.span(OVERFLOW, 1)
    }

    /// Waits for the pass to end, and gives the words that it has reported.
    pub fn finish(&self) -> Result<Vec<u32>> {
        let mut report = vec![0; self.tokens_at()];
        self.words.read(&mut report)?;
        // Layers are counted from one.
        match (report[OVERFLOW] as usize).checked_sub(1) {
            Some(layer) => Err(cache_overflow(layer)),
            None => Ok(report),
        }
    }

    /// Ends the pass with a search for the first of the largest logits in each row of `count`.
    pub fn likeliest(&self, logits: &Buffer<f32>, rows: usize, count: usize) -> Result<Vec<u32>> {
        assert!(rows <= self.tokens, "each row of logits is a token's");
        let argument = abi::Likeliest {
            logits: logits.span(0, rows * count),
            best: self.words.span(BEST_KEYS, 2 * rows),
            count: count as u64,
        };
        if rows > 0 {
            let grid = [count.div_ceil(8 * 256), rows, 1];
            self.handle.launch(Launch::new("likeliest", grid, 256, &argument));
        }
        // A key is undone as `ranked` in `tokens.cuh` made it.
        let token = |&[index, rank]: &[u32; 2]| {
            let logit = f32::from_bits(if rank >> 31 == 1 { rank ^ 1 << 31 } else { !rank });
            check_finite(&[logit]).map(|()| !index)
        };
        self.finish()?[BEST_KEYS..].as_chunks().0[..rows].iter().map(token).collect()
    }
}
