//! The slow, plain decoder that files are checked against.
//!
//! It computes what the source's authors did, in f32, and shares no kernel with the fast path. It
//! takes query and key rows in the source's own order, and holds one band of weights at a time.

use std::collections::HashMap;
use std::ops::Range;

use ndarray::ArrayView2;
use rayon::prelude::*;
use tritpack_ternary::{
    Activations, Architecture, Change, FeedForward, Model, Nonlinearity, Pairing, Progress, Result,
    Tensor, bands,
};

use crate::Ranks;
use crate::rope::Frequencies;
use crate::steps::Rotation;

/// A vector for each token.
type Rows = Vec<Vec<f32>>;

/// The logits after each of `tokens`. `progress` is advanced by the weights that are read.
pub(crate) fn logits(
    model: &Model,
    tokens: &[u32],
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Rows> {
    let tensors = model.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    Reference { model, architecture: model.architecture()?, tensors, ranks, progress }
        .logits(tokens)
}

struct Reference<'a> {
    model: &'a Model,
    architecture: &'a Architecture,
    tensors: HashMap<&'a str, &'a Tensor>,
    ranks: &'a Ranks,
    progress: &'a Progress,
}

impl Reference<'_> {
    fn logits(&self, tokens: &[u32]) -> Result<Rows> {
        let Architecture { width, multipliers, .. } = *self.architecture;
        let embedding = self.tensors["token_embd.weight"];
        let mut x = vec![vec![0.0; width]; tokens.len()];
        for (row, &token) in x.iter_mut().zip(tokens) {
            embedding.read_values(token as usize..token as usize + 1, row)?;
            row.iter_mut().for_each(|value| *value *= multipliers.embedding);
        }
        for (layer, spec) in self.architecture.layers.iter().enumerate() {
            let block = |stem: &str| {
                self.tensors.get(format!("blk.{layer}.{stem}.weight").as_str()).copied()
            };
            let attended =
                self.attention(layer, &block, self.norm(x.clone(), block("attn_norm"))?)?;
            add(&mut x, &attended, multipliers.residual);
            let normed = self.norm(x.clone(), block("ffn_norm"))?;
            let fed = match spec.feed_forward {
                FeedForward::Experts(e) => {
                    self.mixture(&block, e.routing.used, e.nonlinearity, &normed)?
                }
                FeedForward::Dense(n) => {
                    self.feed_forward(&block, "", 0, n.nonlinearity, &normed)?
                }
            };
            add(&mut x, &fed, multipliers.residual);
        }
        let x = self.norm(x, Some(self.tensors["output_norm.weight"]))?;
        let head = self.tensors.get("output.weight").copied().unwrap_or(embedding);
        let mut logits = self.linear(Some(head), 0, &x)?;
        logits.iter_mut().flatten().for_each(|logit| *logit /= multipliers.logit_divisor);
        Ok(logits)
    }

    /// An RMS norm over each stretch as long as the weights, or nothing if there are none.
    fn norm(&self, mut x: Rows, weights: Option<&Tensor>) -> Result<Rows> {
        let Some(weights) = weights.map(Tensor::values).transpose()? else { return Ok(x) };
        for part in x.iter_mut().flat_map(|row| row.chunks_mut(weights.len())) {
            let rms = (dot(part, part) / part.len() as f32 + self.architecture.norm_epsilon).sqrt();
            part.iter_mut()
                .zip(&weights)
                .for_each(|(value, weight)| *value = *value / rms * weight);
        }
        Ok(x)
    }

    fn attention<'t>(
        &self,
        layer: usize,
        block: &impl Fn(&str) -> Option<&'t Tensor>,
        x: Rows,
    ) -> Result<Rows> {
        let spec = self.architecture.layers[layer].attention().expect("every layer attends");
        let tritpack_ternary::Attention { heads, kv_heads, head_size, .. } = *spec;
        let rope = Frequencies::new(self.model, &Rotation { rope: spec.rope, head_size }, x.len())?;
        let biased = |stem: &str| {
            let mut rows = self.linear(block(stem), 0, &x)?;
            if let Some(bias) = self.tensors.get(format!("blk.{layer}.{stem}.bias").as_str()) {
                add(&mut rows, &vec![bias.values()?; x.len()], 1.0);
            }
            Result::<Rows>::Ok(rows)
        };
        let mut queries = self.norm(biased("attn_q")?, block("attn_q_norm"))?;
        let mut keys = self.norm(biased("attn_k")?, block("attn_k_norm"))?;
        let mut values = biased("attn_v")?;
        for (position, row) in queries.iter_mut().enumerate().chain(keys.iter_mut().enumerate()) {
            for (pair, (sin, cos)) in rope.turns(position).enumerate() {
                let (a, b) = match spec.rope.pairing {
                    Pairing::Halves => (pair, pair + head_size / 2),
                    Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                };
                for head in row.chunks_mut(head_size) {
                    (head[a], head[b]) =
                        (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        }
        if was_made_ternary(self.model) {
            let cached = keys.iter_mut().chain(&mut values).flatten();
            cached.for_each(|value| *value = half::f16::from_f32(*value).to_f32());
        }
        let attend = |(position, row): (usize, &Vec<f32>)| {
            let mut out = vec![0.0; row.len()];
            for (head, (query, out)) in
                row.chunks(head_size).zip(out.chunks_mut(head_size)).enumerate()
            {
                let start = head / (heads / kv_heads) * head_size;
                let score = |key: &Vec<f32>| dot(query, &key[start..]) / (head_size as f32).sqrt();
                let oldest = spec.window.map_or(0, |window| (position + 1).saturating_sub(window));
                for (weight, value) in
                    softmax(keys[oldest..=position].iter().map(score)).iter().zip(&values[oldest..])
                {
                    out.iter_mut()
                        .zip(&value[start..])
                        .for_each(|(out, value)| *out += weight * value);
                }
            }
            out
        };
        let attended = self
            .norm(queries.par_iter().enumerate().map(attend).collect(), block("attn_sub_norm"))?;
        self.linear(block("attn_output"), 0, &attended)
    }

    fn feed_forward<'t>(
        &self,
        block: &impl Fn(&str) -> Option<&'t Tensor>,
        suffix: &str,
        expert: usize,
        nonlinearity: Nonlinearity,
        x: &Rows,
    ) -> Result<Rows> {
        let linear =
            |stem: &str, x: &Rows| self.linear(block(&format!("{stem}{suffix}")), expert, x);
        let (mut hidden, up) = (linear("ffn_gate", x)?, linear("ffn_up", x)?);
        for (gate, up) in hidden.iter_mut().flatten().zip(up.iter().flatten()) {
            *gate = up
                * match nonlinearity {
                    Nonlinearity::SquaredRelu => gate.max(0.0).powi(2),
                    Nonlinearity::Silu => *gate / (1.0 + (-*gate).exp()),
                };
        }
        linear("ffn_down", &self.norm(hidden, block("ffn_sub_norm"))?)
    }

    fn mixture<'t>(
        &self,
        block: &impl Fn(&str) -> Option<&'t Tensor>,
        used: usize,
        nonlinearity: Nonlinearity,
        x: &Rows,
    ) -> Result<Rows> {
        let scores = self.linear(block("ffn_gate_inp"), 0, x)?;
        let mut visitors = vec![Vec::new(); scores[0].len()];
        for (token, scores) in scores.iter().enumerate() {
            let mut best: Vec<usize> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let weights = softmax(best[..used].iter().map(|&expert| scores[expert]));
            best.iter()
                .zip(weights)
                .for_each(|(&expert, weight)| visitors[expert].push((token, weight)));
        }
        let mut out = vec![vec![0.0; self.architecture.width]; x.len()];
        for (expert, visitors) in visitors.iter().enumerate().filter(|(_, v)| !v.is_empty()) {
            let inputs = visitors.iter().map(|&(token, _)| x[token].clone()).collect();
            let outputs = self.feed_forward(block, "_exps", expert, nonlinearity, &inputs)?;
            for (&(token, weight), output) in visitors.iter().zip(outputs) {
                add(&mut out[token..=token], &[output], weight);
            }
        }
        Ok(out)
    }

    /// Multiplies by a matrix, or by one expert of it.
    fn linear(&self, tensor: Option<&Tensor>, expert: usize, x: &Rows) -> Result<Rows> {
        let tensor = tensor.expect("the tensors were checked against the architecture");
        let (height, columns) = (tensor.shape.matrix_rows(), tensor.shape.columns());
        let group = match self.model.activations {
            _ if !(tensor.is_ternary() && tensor.role().is_projection()) => None,
            Activations::Token => Some(columns),
            _ => was_made_ternary(self.model).then_some(128),
        };
        let mut inputs = x.concat();
        if let Some(group) = group {
            let groups = inputs.par_chunks_mut(columns).flat_map_iter(|row| row.chunks_mut(group));
            groups.for_each(round_to_int8);
        }
        let band = |weights: &mut Vec<f32>, rows: Range<usize>| {
            weights.resize(rows.len() * columns, 0.0);
            tensor
                .read_values(expert * height + rows.start..expert * height + rows.end, weights)?;
            self.progress.advance(weights.len() as u64)?;
            Ok((rows, matrix(&inputs, columns).dot(&matrix(weights, columns).t())))
        };
        let own: Vec<_> = bands(self.ranks.share(height), columns).collect();
        let own = own.into_par_iter().map_init(Vec::new, band).collect::<Result<Vec<_>>>()?;
        let mut out = vec![0.0; x.len() * height];
        for (rows, products) in own {
            for (out, products) in out.chunks_mut(height).zip(products.rows()) {
                products.assign_to(&mut out[rows.clone()]);
            }
        }
        self.ranks.gather(&mut out, height, 1);
        Ok(out.chunks(height).map(<[f32]>::to_vec).collect())
    }
}

/// Whether the model is ternary only because of `--absmean`.
///
/// That can leave it so unstable that rounding its activations, keys and values as any decoder does
/// costs more than a file may lose. No author ever ran it, so we count that rounding as part of the
/// change that was asked for, and do it here too.
fn was_made_ternary(model: &Model) -> bool {
    let changes = model.provenance.requests_since(&Default::default());
    changes.iter().any(|change| matches!(change, Change::Absmean(_)))
}

fn round_to_int8(values: &mut [f32]) {
    let factor = 127.0 / values.iter().fold(1e-5_f32, |max, value| max.max(value.abs()));
    values.iter_mut().for_each(|value| *value = (*value * factor).round_ties_even() / factor);
}

fn matrix(values: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("the rows are whole")
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(scores: impl Iterator<Item = f32>) -> Vec<f32> {
    let scores: Vec<f32> = scores.collect();
    let max = scores.iter().copied().fold(f32::MIN, f32::max);
    let weights: Vec<f32> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f32 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

fn add(sums: &mut [Vec<f32>], rows: &[Vec<f32>], factor: f32) {
    sums.iter_mut()
        .flatten()
        .zip(rows.iter().flatten())
        .for_each(|(sum, value)| *sum += value * factor);
}
