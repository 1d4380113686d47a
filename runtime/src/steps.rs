//! The forward pass as a list of steps: one list for every family, device and number of ranks.
//!
//! The steps are coarse, so that a device can make each a single parallel region or kernel. In
//! the list that [`Program::lower`] gives, weights are named. A back end loads each step, which
//! puts its own vectors `V` and matrices `M` in place of the names.

use tritpack_ternary::{
    Architecture, Attention, Experts, FeedForward, Mixer, Network, Nonlinearity, Result, Rope,
    Slot, TensorId,
};

/// The activations that a projection reads. Each has a row for each token of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The residual stream.
    Residual,
    /// What a mixer gave.
    Mixed,
    /// The inside of a feed-forward network.
    Hidden,
}

/// Matrices that take the same input, and so are multiplied together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Matrices {
    /// Their products stand side by side.
    Stacked(Vec<TensorId>),
    /// The first one's products gate the second one's.
    Gated([TensorId; 2]),
}

impl Matrices {
    fn one(id: TensorId) -> Self {
        Self::Stacked(vec![id])
    }

    /// The tensors, in order.
    pub fn ids(&self) -> &[TensorId] {
        match self {
            Self::Stacked(ids) => ids,
            Self::Gated(ids) => ids,
        }
    }
}

/// What becomes of a projection's products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// They are the mixer's input.
    Mix,
    /// The gate goes through this, and its product with the other matrix is the hidden buffer.
    Gate(Nonlinearity),
    /// They are added to the residual stream, times this.
    Add(f32),
    /// They are the logits, times this.
    Logits(f32),
}

/// An RMS norm if there is one, a rounding to int8 for the matrices that take it, and a product.
#[derive(Clone, Debug)]
pub struct Projection<V = TensorId, M = Matrices> {
    /// What is multiplied.
    pub input: Buffer,
    /// The length of a row of the input.
    pub columns: usize,
    /// The weights of the norm.
    pub norm: Option<V>,
    /// What it is multiplied by.
    pub matrices: M,
    /// What becomes of the products.
    pub finish: Finish,
}

/// Adds the biases, norms and rotates the heads, extends the cache, and attends.
#[derive(Clone, Debug)]
pub struct Attend<V = TensorId> {
    /// The layer, which has a cache of its own in each sequence.
    pub layer: usize,
    /// The heads and the window.
    pub spec: Attention,
    /// Which of [`Program::rotations`] turns the heads.
    pub rotation: usize,
    /// Of the queries, the keys and the values.
    pub biases: Option<[V; 3]>,
    /// Of a query head and of a key head.
    pub head_norms: Option<[V; 2]>,
}

/// Norms the residual stream, routes each token, and adds its experts' weighted outputs.
#[derive(Clone, Debug)]
pub struct Mixture<V = TensorId, M = Matrices> {
    /// The experts' number, size and nonlinearity.
    pub spec: Experts,
    /// The weights of the norm.
    pub norm: V,
    /// Scores every expert.
    pub router: M,
    /// Each expert's gate and up projections.
    pub gated: M,
    /// Each expert's down projection.
    pub down: M,
    /// What the weighted sum is multiplied by.
    pub factor: f32,
}

/// One step of the forward pass.
#[derive(Clone, Debug)]
pub enum Step<V = TensorId, M = Matrices> {
    /// Begins the residual stream with each token's row of the embedding, times a factor.
    Embed(f32),
    /// See [`Projection`].
    Project(Projection<V, M>),
    /// See [`Attend`].
    Attend(Attend<V>),
    /// No later step feeds a cache, so the tokens whose logits are not wanted may be dropped.
    Narrow,
    /// See [`Mixture`].
    Experts(Mixture<V, M>),
}

/// Puts weights on a device.
pub(crate) trait Loader {
    type Vector;
    type Matrices;

    fn vector(&self, id: TensorId) -> Result<Self::Vector>;
    fn matrices(&self, matrices: &Matrices) -> Result<Self::Matrices>;
}

impl Step {
    /// The same step with its weights on a device.
    pub(crate) fn load<L: Loader>(&self, loader: &L) -> Result<Step<L::Vector, L::Matrices>> {
        let vector = |id| loader.vector(id);
        Ok(match self {
            Self::Embed(factor) => Step::Embed(*factor),
            Self::Narrow => Step::Narrow,
            Self::Project(step) => Step::Project(Projection {
                input: step.input,
                columns: step.columns,
                norm: step.norm.map(vector).transpose()?,
                matrices: loader.matrices(&step.matrices)?,
                finish: step.finish,
            }),
            Self::Attend(step) => Step::Attend(Attend {
                layer: step.layer,
                spec: step.spec,
                rotation: step.rotation,
                biases: match step.biases {
                    Some([q, k, v]) => Some([vector(q)?, vector(k)?, vector(v)?]),
                    None => None,
                },
                head_norms: match step.head_norms {
                    Some([q, k]) => Some([vector(q)?, vector(k)?]),
                    None => None,
                },
            }),
            Self::Experts(step) => Step::Experts(Mixture {
                spec: step.spec,
                norm: vector(step.norm)?,
                router: loader.matrices(&step.router)?,
                gated: loader.matrices(&step.gated)?,
                down: loader.matrices(&step.down)?,
                factor: step.factor,
            }),
        })
    }
}

impl<V, M> Step<V, M> {
    /// The matrices that it multiplies by.
    pub(crate) fn matrices(&self) -> Vec<&M> {
        match self {
            Self::Embed(_) | Self::Attend(_) | Self::Narrow => Vec::new(),
            Self::Project(step) => vec![&step.matrices],
            Self::Experts(step) => vec![&step.router, &step.gated, &step.down],
        }
    }
}

/// A rope over heads of one size. Layers that have the same one share its sines and cosines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotation {
    /// The rope.
    pub rope: Rope,
    /// The size of the heads that it turns.
    pub head_size: usize,
}

/// A model's forward pass.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The steps, from the embedding to the logits.
    pub steps: Vec<Step>,
    /// The different rotations that the steps use.
    pub rotations: Vec<Rotation>,
}

impl Program {
    /// The steps that compute the layers of `architecture`.
    pub fn lower(architecture: &Architecture) -> Self {
        let mut lowering = Lowering { architecture, program: Self::default() };
        lowering.push(Step::Embed(architecture.multipliers.embedding));
        for (index, layer) in architecture.layers.iter().enumerate() {
            match &layer.mixer {
                Mixer::Attention(attention) => lowering.attention(index, attention),
            }
            match &layer.feed_forward {
                FeedForward::Dense(network) => lowering.network(index, network),
                FeedForward::Experts(experts) => lowering.experts(index, experts),
            }
        }
        lowering.project(
            Buffer::Residual,
            Some(TensorId::outer(Slot::OutputNorm)),
            Matrices::one(architecture.head()),
            Finish::Logits(1.0 / architecture.multipliers.logit_divisor),
        );
        lowering.program
    }
}

struct Lowering<'a> {
    architecture: &'a Architecture,
    program: Program,
}

impl Lowering<'_> {
    fn push(&mut self, step: Step) {
        self.program.steps.push(step);
    }

    fn project(
        &mut self,
        input: Buffer,
        norm: Option<TensorId>,
        matrices: Matrices,
        finish: Finish,
    ) {
        let columns = self.architecture.dimensions(matrices.ids()[0])[1];
        self.push(Step::Project(Projection { input, columns, norm, matrices, finish }));
    }

    fn add_to_residual(&mut self, input: Buffer, norm: Option<TensorId>, matrix: TensorId) {
        let finish = Finish::Add(self.architecture.multipliers.residual);
        self.project(input, norm, Matrices::one(matrix), finish);
    }

    fn rotation(&mut self, attention: &Attention) -> usize {
        let wanted = Rotation { rope: attention.rope, head_size: attention.head_size };
        let known = &mut self.program.rotations;
        known.iter().position(|rotation| *rotation == wanted).unwrap_or_else(|| {
            known.push(wanted);
            known.len() - 1
        })
    }

    fn attention(&mut self, layer: usize, spec: &Attention) {
        let id = |slot: Slot| slot.in_layer(layer);
        let qkv = Matrices::Stacked([Slot::Query, Slot::Key, Slot::Value].map(id).into());
        self.project(Buffer::Residual, Some(id(Slot::MixerNorm)), qkv, Finish::Mix);
        let rotation = self.rotation(spec);
        self.push(Step::Attend(Attend {
            layer,
            spec: *spec,
            rotation,
            biases: spec.biases.then(|| [Slot::QueryBias, Slot::KeyBias, Slot::ValueBias].map(id)),
            head_norms: spec.head_norms.then(|| [Slot::QueryNorm, Slot::KeyNorm].map(id)),
        }));
        if layer + 1 == self.architecture.layers.len() {
            self.push(Step::Narrow);
        }
        let sub_norm = spec.sub_norm.then(|| id(Slot::AttendedNorm));
        self.add_to_residual(Buffer::Mixed, sub_norm, id(Slot::AttentionOutput));
    }

    fn network(&mut self, layer: usize, spec: &Network) {
        let id = |slot: Slot| slot.in_layer(layer);
        let gated = Matrices::Gated([Slot::Gate, Slot::Up].map(id));
        let norm = Some(id(Slot::FeedForwardNorm));
        self.project(Buffer::Residual, norm, gated, Finish::Gate(spec.nonlinearity));
        let sub_norm = spec.sub_norm.then(|| id(Slot::HiddenNorm));
        self.add_to_residual(Buffer::Hidden, sub_norm, id(Slot::Down));
    }

    fn experts(&mut self, layer: usize, spec: &Experts) {
        let id = |slot: Slot| slot.in_layer(layer);
        self.push(Step::Experts(Mixture {
            spec: *spec,
            norm: id(Slot::FeedForwardNorm),
            router: Matrices::one(id(Slot::Router)),
            gated: Matrices::Gated([Slot::ExpertGate, Slot::ExpertUp].map(id)),
            down: Matrices::one(id(Slot::ExpertDown)),
            factor: self.architecture.multipliers.residual,
        }));
    }
}
