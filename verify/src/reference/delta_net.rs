//! A gated delta-net over a whole text, and what an engine's may differ by.
//!
//! Each column of a head's matrix is updated apart from the others, by `g (I - b k k')` and a new
//! term. That map never lengthens a vector, so an error in a column only fades, by the decay `g`.
//! Each token adds an error of its own, and those add up like a random walk. The query has a length
//! of at most `1 / sqrt(key_size)`, which turns a column's error into that of its answer.

use rayon::prelude::*;
use tritpack_ternary::{DeltaNet, HeadOrder, simd};

use super::rows::{Estimate, ROUNDING, Rows, exponential_error, length, sigmoid, sum_over};

/// A layer's delta-net, with its small weights.
pub(super) struct Recurrence<'a> {
    pub spec: &'a DeltaNet,
    /// Channel by channel.
    pub convolution: Vec<f32>,
    pub norm: Vec<f32>,
    pub decay_biases: Vec<f32>,
    pub decay_factors: Vec<f32>,
    pub epsilon: f32,
    pub is_bounded: bool,
}

/// Some values, and how far an engine's may be from each.
#[derive(Default)]
struct Doubted {
    values: Vec<f32>,
    doubts: Vec<f32>,
}

/// All that one token does to one head. A doubt of a vector is the length of its error.
struct Update {
    query: Vec<f32>,
    query_doubt: f32,
    key: Vec<f32>,
    key_doubt: f32,
    value: Doubted,
    decay: f32,
    decay_doubt: f32,
    rate: f32,
    rate_doubt: f32,
}

/// One column of a head's matrix, and the length of an engine's error in it.
#[derive(Clone)]
struct Column {
    values: Vec<f32>,
    doubt: f32,
}

impl Recurrence<'_> {
    /// `projected` has each token's channels, gates, rates and decays, from the start of a text.
    /// The result has a row for each of the `computed` tokens.
    pub fn run(&self, projected: &Rows, computed: &[usize]) -> Estimate {
        let DeltaNet { key_heads, value_heads, order, output_order, .. } = *self.spec;
        let sharing = value_heads / key_heads;
        // A head is one of those that share a key head, and each order numbers these otherwise.
        let of_output = |place: usize| {
            let (key_head, sibling) = match output_order {
                HeadOrder::Grouped => (place / sharing, place % sharing),
                HeadOrder::Tiled => (place % key_heads, place / key_heads),
            };
            let head = match order {
                HeadOrder::Grouped => key_head * sharing + sibling,
                HeadOrder::Tiled => sibling * key_heads + key_head,
            };
            self.head(projected, computed, head, key_head)
        };
        let heads: Vec<Estimate> = (0..value_heads).into_par_iter().map(of_output).collect();
        Estimate::side_by_side(&heads)
    }

    fn head(&self, projected: &Rows, computed: &[usize], head: usize, key_head: usize) -> Estimate {
        let DeltaNet { key_size, value_size, .. } = *self.spec;
        let mut columns = vec![Column { values: vec![0.0; key_size], doubt: 0.0 }; value_size];
        let mut out = Doubted::default();
        for token in 0..projected.count() {
            let update = self.update(projected, token, head, key_head);
            let mut answer = Doubted::default();
            simd::dispatch(
                #[inline(always)]
                || {
                    for (place, column) in columns.iter_mut().enumerate() {
                        self.apply(column, place, &update, &mut answer);
                    }
                },
            );
            if computed.binary_search(&token).is_ok() {
                let gates = &projected.row(token)[self.spec.channels() + head * value_size..];
                self.finish(&answer, gates, &mut out);
            }
        }
        Estimate { rows: Rows { values: out.values, width: value_size }, bounds: out.doubts }
    }

    /// The SiLU of the convolution of `count` channels from `first` on.
    fn convolve(&self, projected: &Rows, token: usize, first: usize, count: usize) -> Doubted {
        let taps = self.spec.taps;
        let of_channel = |channel: usize| {
            let weights = self.convolution[channel * taps..][..taps].iter().rev();
            let inputs = (0..=token).rev().map(|earlier| projected.row(earlier)[channel]);
            let terms = weights.zip(inputs).map(|(&weight, x)| f64::from(weight) * f64::from(x));
            let sum = terms.clone().sum::<f64>() as f32;
            let sum_doubt = (taps + 2) as f32 * ROUNDING * terms.map(f64::abs).sum::<f64>() as f32;
            let value = sum * sigmoid(sum);
            // SiLU's slope is at most 1.1.
            (value, 1.1 * sum_doubt + exponential_error(sum.min(0.0)) * value.abs())
        };
        let (values, doubts) = (first..first + count).map(of_channel).unzip();
        Doubted { values, doubts }
    }

    /// What a sum over a query or a key may be off by, as a share of the product of the lengths.
    fn sum_error(&self) -> f32 {
        2.0 * ((self.spec.key_size as f32).sqrt() + 4.0) * ROUNDING
    }

    fn update(&self, projected: &Rows, token: usize, head: usize, key_head: usize) -> Update {
        let spec = self.spec;
        let unit = |first: usize| {
            let Doubted { values, doubts } = self.convolve(projected, token, first, spec.key_size);
            let size = (length(&values).powi(2) + DeltaNet::LENGTH_EPSILON).sqrt();
            let unit: Vec<f32> = values.iter().map(|value| value / size).collect();
            (unit, length(&doubts) / size + self.sum_error())
        };
        let (query, query_doubt) = unit(key_head * spec.key_size);
        let (key, key_doubt) = unit(spec.keys() + key_head * spec.key_size);
        let first_value = 2 * spec.keys() + head * spec.value_size;
        let value = self.convolve(projected, token, first_value, spec.value_size);

        let rates = &projected.row(token)[spec.channels() + spec.values()..];
        let rate = sigmoid(rates[head]);
        let rate_doubt = rate * exponential_error(rates[head].min(0.0));
        let biased = rates[spec.value_heads + head] + self.decay_biases[head];
        let softplus = f64::from(biased.max(0.0)) + f64::from(-biased.abs()).exp().ln_1p();
        let exponent = (f64::from(self.decay_factors[head]) * softplus) as f32;
        let decay = exponent.exp();
        let exponent_doubt = exponent.abs() * exponential_error(biased.min(0.0));
        let decay_doubt = decay * (exponent_doubt + exponential_error(exponent));
        Update { query, query_doubt, key, key_doubt, value, decay, decay_doubt, rate, rate_doubt }
    }

    /// Updates the column at `place`, and adds its answer to the query.
    #[inline(always)]
    fn apply(&self, column: &mut Column, place: usize, update: &Update, answer: &mut Doubted) {
        let old_length = if self.is_bounded { length(&column.values) } else { 0.0 };
        column.values.iter_mut().for_each(|entry| *entry *= update.decay);
        let value = update.value.values[place];
        let change = update.rate * (value - sum_over(&column.values, &update.key, |a, b| a * b));
        column.values.iter_mut().zip(&update.key).for_each(|(entry, key)| *entry += key * change);
        let scale = 1.0 / (self.spec.key_size as f32).sqrt();
        answer.values.push(scale * sum_over(&column.values, &update.query, |a, b| a * b));
        if self.is_bounded {
            let kept = update.decay * old_length;
            let new_length = length(&column.values);
            let recall_doubt = (update.key_doubt + self.sum_error()) * kept;
            let change_doubt = update.rate * (update.value.doubts[place] + recall_doubt)
                + update.rate_doubt * (value.abs() + kept);
            let own_doubt = update.decay_doubt * old_length
                + change_doubt
                + update.key_doubt * change.abs()
                + 4.0 * ROUNDING * (kept + change.abs());
            column.doubt = (update.decay * column.doubt).hypot(own_doubt);
            let query_doubt = (update.query_doubt + self.sum_error()) * new_length;
            answer.doubts.push(scale * (column.doubt + query_doubt));
        }
    }

    /// Norms and gates a head's answer, and adds it to `out`.
    fn finish(&self, answer: &Doubted, gates: &[f32], out: &mut Doubted) {
        let count = answer.values.len() as f32;
        let rms = (length(&answer.values).powi(2) / count + self.epsilon).sqrt();
        let rms_doubt = length(&answer.doubts) / count.sqrt() + self.sum_error() * rms;
        for (place, value) in answer.values.iter().enumerate() {
            let gate = gates[place];
            let factor = self.norm[place] * gate * sigmoid(gate) / rms;
            out.values.push(value * factor);
            if self.is_bounded {
                let share = rms_doubt / rms + exponential_error(gate.min(0.0));
                out.doubts.push(factor.abs() * (answer.doubts[place] + share * value.abs()));
            }
        }
    }
}
