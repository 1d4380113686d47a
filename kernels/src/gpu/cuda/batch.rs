//! The tokens of a pass: their embeddings at its start, and the sampling at its end.

use std::ops::Range;

use tritpack_ternary::Result;

use super::abi::{self, Address, Launch};
use super::matrix::Kind;
use super::product::output;
use super::{Buffer, Cuda, Handle, Matrix, transform};
use crate::ComputeLayout;
use crate::faults::{cache_overflow, non_finite};
use crate::gpu::queries::Table;
use crate::gpu::{Embedding, Finish};
use crate::sample::{Answer, Query};

/// The word in which attention reports an overflow comes first, and is read back with what follows:
/// the queries, or two words for each token's likeliest successor, after which come the tokens.
const OVERFLOW: usize = 0;
const AFTER_OVERFLOW: usize = 2;

/// Layers are counted from one there.
fn check_overflow(word: u32) -> Result<()> {
    (word as usize).checked_sub(1).map_or(Ok(()), |layer| Err(cache_overflow(layer)))
}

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
    tokens: Buffer<u32>,
    /// The places for likeliest successors that are still zeros.
    unused_keys: Range<usize>,
    queries: Buffer<u32>,
}

impl Batch {
    pub fn new(handle: &Handle) -> Self {
        Self {
            handle: handle.clone(),
            tokens: handle.buffer(),
            unused_keys: 0..0,
            queries: handle.buffer(),
        }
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
        let count = tokens.len();
        let tokens = self.clear_report(count, tokens)?;
        let rows = output(Finish::Store(embedding.factor), out, count, columns)?;
        self.handle.launch(look_up(matrix, tokens, count, rows));
        if let Some(rotation) = embedding.rotation {
            self.handle.launch(transform::unrotate(rotation, rows.values, count, columns));
        }
        Ok(())
    }

    /// For a pass of so many `rows`. It also uploads any `tokens`, and gives their address.
    pub fn clear_report(&mut self, rows: usize, tokens: &[u32]) -> Result<Address> {
        self.unused_keys = AFTER_OVERFLOW..AFTER_OVERFLOW + 2 * rows;
        self.tokens.write(&[&vec![0; self.unused_keys.end], tokens].concat())?;
        Ok(self.tokens.span(self.unused_keys.end, tokens.len()))
    }

    /// The address where attention reports an overflow.
    pub fn overflow(&self) -> Address {
        self.tokens.span(OVERFLOW, 1)
    }

    /// Waits for the pass to end, and fails if it has reported an overflow.
    pub fn finish(&self) -> Result<()> {
        let mut word = [0];
        self.tokens.read(&mut word)?;
        check_overflow(word[0])
    }

    /// The same, and answers a query about each row of `logits`, all with one copy to the host.
    pub fn sample(
        &mut self,
        logits: &Buffer<f32>,
        vocabulary: usize,
        queries: &[Query],
    ) -> Result<Vec<Answer>> {
        if queries.iter().all(Query::needs_only_likeliest) {
            return self.likeliest(logits, vocabulary, queries.len());
        }
        let mut table = Table::new(queries, vocabulary);
        let mut words = [&[0; AFTER_OVERFLOW], &table.words[..]].concat();
        self.queries.write(&words)?;
        let argument = abi::Sample {
            logits: logits.span(0, queries.len() * vocabulary),
            table: self.queries.span(AFTER_OVERFLOW, table.words.len()),
            overflow: self.overflow(),
            overflow_copy: self.queries.span(OVERFLOW, 1),
            vocabulary: vocabulary as u64,
        };
        let launch = Launch::new("sample", [queries.len(), 1, 1], abi::SAMPLERS, &argument);
        self.handle.launch(Launch { needs_cache: true, ..launch });
        words.truncate(AFTER_OVERFLOW + table.answer_words);
        self.queries.read(&mut words)?;
        check_overflow(words[OVERFLOW])?;
        table.words = words.split_off(AFTER_OVERFLOW);
        table.answers()
    }

    fn likeliest(
        &mut self,
        logits: &Buffer<f32>,
        vocabulary: usize,
        rows: usize,
    ) -> Result<Vec<Answer>> {
        assert!(2 * rows <= self.unused_keys.len(), "each row of logits is a token's");
        let first = self.unused_keys.start;
        self.unused_keys.start += 2 * rows;
        let argument = abi::Likeliest {
            logits: logits.span(0, rows * vocabulary),
            best: self.tokens.span(first, 2 * rows),
            vocabulary: vocabulary as u64,
        };
        // Eight blocks fill a processor.
        let blocks =
            (8 * self.handle.card().processors / rows).clamp(1, vocabulary.div_ceil(8 * 256));
        let grid = [blocks, rows, 1];
        self.handle.launch(Launch::new("likeliest", grid, 256, &argument));
        let mut words = vec![0; self.unused_keys.start];
        self.tokens.read(&mut words)?;
        check_overflow(words[OVERFLOW])?;
        let answer = |&[complement, key]: &[u32; 2]| match key {
            u32::MAX => Err(non_finite()),
            _ => Ok(Answer { token: !complement, score: None }),
        };
        words[first..].as_chunks().0.iter().map(answer).collect()
    }
}
