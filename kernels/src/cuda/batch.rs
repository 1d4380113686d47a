//! The tokens of a pass: their embeddings at its start, and the likeliest next one at its end.

use tritpack_ternary::Result;

use super::abi::{self, Address, Launch};
use super::matrix::Kind;
use super::{Buffer, Finish, Gpu, Matrix};
use crate::Layout;

/// Where the position and the tokens are. Before them is the key of the best token so far.
const POSITION: usize = 2;
const TOKENS: usize = 3;

/// All that differs between two passes of equal length. It is in the device's memory rather than
/// in the kernels' arguments, so that their launches are the same and can be replayed.
pub struct Batch {
    gpu: Gpu,
    words: Buffer<u32>,
    position: usize,
    tokens: usize,
    largest_token: u32,
}

impl Batch {
    /// A batch of no tokens.
    pub fn new(gpu: &Gpu) -> Self {
        Self { gpu: gpu.clone(), words: gpu.buffer(), position: 0, tokens: 0, largest_token: 0 }
    }

    /// Begins a pass over `tokens`, which follow `position` others.
    pub fn begin(&mut self, tokens: &[u32], position: usize) -> Result<()> {
        (self.position, self.tokens) = (position, tokens.len());
        self.largest_token = tokens.iter().copied().max().unwrap_or(0);
        self.words.write(&[&[0, 0, position as u32], tokens].concat())
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The address of the position, if the batch ends within `capacity`.
    pub(super) fn position(&self, capacity: usize) -> Address {
        assert!(self.position + self.tokens <= capacity, "the cache is full");
        self.words.span(POSITION, 1)
    }

    /// Writes each token's row of `embedding`, times `factor`. A ternary one must be two-bit.
    pub fn embed(&self, embedding: &Matrix, factor: f32, out: &mut Buffer<f32>) -> Result<()> {
        assert!(
            (self.largest_token as usize) < embedding.outputs,
            "a token is not in the vocabulary"
        );
        let out = Finish::Store(factor).output(out, self.tokens, embedding.columns)?;
        let (tokens, grid) = (self.words.span(TOKENS, self.tokens), [self.tokens, 1, 1]);
        self.gpu.launch(match &embedding.kind {
            Kind::Dense(dense) => Launch::new(
                "embed_dense",
                grid,
                256,
                &abi::EmbedDense { w: dense.abi, out, tokens },
            ),
            Kind::Ternary(ternary) => {
                assert_eq!(ternary.layout, Layout::TwoBit, "BITCOS rows have no address");
                Launch::new(
                    "embed_ternary",
                    grid,
                    256,
                    &abi::EmbedTernary { w: ternary.abi, out, tokens },
                )
            }
        });
        Ok(())
    }

    /// Ends the pass, and returns the first of the largest of `count` logits, with its value.
    pub fn likeliest(&mut self, logits: &Buffer<f32>, count: usize) -> Result<(u32, f32)> {
        let argument = abi::Likeliest {
            logits: logits.span(0, count),
            best: self.words.span(0, 2),
            count: count as u64,
        };
        self.gpu.launch(Launch::new("likeliest", [count.div_ceil(8 * 256), 1, 1], 256, &argument));
        let mut key = [0; 2];
        self.words.read(&mut key)?;
        // The inverse of `ranked` in `tokens.cuh`.
        let [index, rank] = key;
        Ok((!index, f32::from_bits(if rank >> 31 == 1 { rank ^ 1 << 31 } else { !rank })))
    }
}
