//! The forward pass: one for every architecture, device and number of ranks.

use rayon::prelude::*;
use tritpack_ternary::Result;

use crate::backend::{Backend, Buffer, Mixture, Projection, Weights};
use crate::shard::Shard;

enum FeedForward<W: Weights> {
    Dense { gate_up: [W::Matrix; 2], sub_norm: Option<W::Vector>, down: W::Matrix },
    Experts(Mixture<W>),
}

struct Layer<W: Weights> {
    attention_norm: W::Vector,
    qkv: [W::Matrix; 3],
    head_norms: Option<[W::Vector; 2]>,
    sub_norm: Option<W::Vector>,
    output: W::Matrix,
    feed_forward_norm: W::Vector,
    feed_forward: FeedForward<W>,
}

/// A rank's share of a model's weights, on a device. The embedding is the engine's business.
pub(crate) struct Graph<W: Weights> {
    layers: Vec<Layer<W>>,
    norm: W::Vector,
    head: W::Matrix,
}

impl<W: Weights> Graph<W> {
    /// Takes the embedded batch in `backend` through every layer and the head.
    pub fn forward(&self, backend: &mut impl Backend<W>) -> Result<()> {
        use Buffer::{Attended, Hidden, Residual};
        for (index, layer) in self.layers.iter().enumerate() {
            backend.project(Residual, Some(&layer.attention_norm), Projection::Qkv(&layer.qkv))?;
            backend.attend(index, layer.head_norms.as_ref())?;
            if index + 1 == self.layers.len() {
                backend.narrow();
            }
            backend.project(
                Attended,
                layer.sub_norm.as_ref(),
                Projection::Residual(&layer.output),
            )?;
            let norm = &layer.feed_forward_norm;
            match &layer.feed_forward {
                FeedForward::Dense { gate_up, sub_norm, down } => {
                    backend.project(Residual, Some(norm), Projection::Gated(gate_up))?;
                    backend.project(Hidden, sub_norm.as_ref(), Projection::Residual(down))?;
                }
                FeedForward::Experts(mixture) => backend.experts(norm, mixture)?,
            }
        }
        backend.project(Residual, Some(&self.norm), Projection::Head(&self.head))
    }

    /// The matrix that gives the logits.
    pub fn head(&self) -> &W::Matrix {
        &self.head
    }

    pub fn load(shard: &Shard, device: &W) -> Result<Self> {
        let vector = |name: &str| device.vector(shard.tensor(name).values()?);
        let matrix = |name: &str| {
            let part = shard.part(name);
            device.matrix(part.tensor, part.rows.clone(), part.survey.as_ref())
        };
        let stack = |name: &str| {
            let part = shard.part(name);
            device.stack(part.tensor, part.rows.clone(), part.survey.as_ref())
        };
        let architecture = shard.architecture;
        let layer = |index: usize| {
            let name = |stem: &str| format!("blk.{index}.{stem}.weight");
            let (vector, matrix) = (|stem| vector(&name(stem)), |stem| matrix(&name(stem)));
            let stack = |stem| stack(&name(stem));
            let sub_norm =
                |stem| architecture.family.has_sub_norms().then(|| vector(stem)).transpose();
            Ok(Layer {
                attention_norm: vector("attn_norm")?,
                qkv: [matrix("attn_q")?, matrix("attn_k")?, matrix("attn_v")?],
                head_norms: match architecture.family.has_head_norms() {
                    true => Some([vector("attn_q_norm")?, vector("attn_k_norm")?]),
                    false => None,
                },
                sub_norm: sub_norm("attn_sub_norm")?,
                output: matrix("attn_output")?,
                feed_forward_norm: vector("ffn_norm")?,
                feed_forward: match architecture.experts {
                    None => FeedForward::Dense {
                        gate_up: [matrix("ffn_gate")?, matrix("ffn_up")?],
                        sub_norm: sub_norm("ffn_sub_norm")?,
                        down: matrix("ffn_down")?,
                    },
                    Some(_) => FeedForward::Experts(Mixture {
                        router: matrix("ffn_gate_inp")?,
                        experts: [
                            stack("ffn_gate_exps")?,
                            stack("ffn_up_exps")?,
                            stack("ffn_down_exps")?,
                        ],
                    }),
                },
            })
        };
        let (head, layers) = rayon::join(
            || matrix(shard.head),
            || (0..architecture.layers).into_par_iter().map(layer).collect::<Result<Vec<_>>>(),
        );
        Ok(Self { layers: layers?, norm: vector("output_norm.weight")?, head: head? })
    }
}
