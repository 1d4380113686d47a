//! The forward pass on an NVIDIA card. Token ids go in, and one token or the wanted logits come
//! back; everything between stays on the device.

mod weights;

use tritpack_kernels::Layout;
use tritpack_kernels::cuda::{
    self, Attention, Batch, Experts, Finish, Gpu, Heads, Input, Routing, Workspace,
};
use tritpack_kernels::floats::Gate;
use tritpack_ternary::{Activations, Architecture, Model, Progress, Result, Survey, Tensor};

use self::weights::{Noted, OnDevice, Uploader, Vector, layout_of};
use crate::Settings;
use crate::backend::{
    Backend, Buffer, Engine, Footprint, Logits, Mixture, Projection, check_finite,
};
use crate::graph::Graph;
use crate::rope::Rope;
use crate::shard::Shard;

/// Enough tokens for a 2B model's narrowest product to fill a large card. It bounds the workspace.
const BATCH_SIZE: usize = 2048;

const EMBEDDING: &str = "token_embd.weight";

pub(crate) struct Cuda {
    model: Model,
    graph: Graph<OnDevice>,
    /// Unless the head is the embedding.
    embedding: Option<Noted>,
    pass: Pass,
    logits: Vec<f32>,
    footprint: Footprint,
}

/// The activations of the tokens in flight, row by row, and what computes them.
struct Pass {
    architecture: Architecture,
    gate: Gate,
    batch: Batch,
    wanted: Logits,
    space: Workspace,
    attention: Attention,
    routing: Routing,
    residual: cuda::Buffer<f32>,
    qkv: cuda::Buffer<f32>,
    attended: cuda::Buffer<f32>,
    hidden: cuda::Buffer<f32>,
    logits: cuda::Buffer<f32>,
}

/// The least memory that the weights can take: their codes, without scales or padding.
fn least_bytes(shard: &Shard, layout: Layout) -> u64 {
    let bytes = |tensor: &Tensor| match (tensor.encoding(), layout_of(tensor.role(), layout)) {
        (Some(encoding), _) => encoding.bytes(tensor.shape.weights() as usize) as u64,
        (None, Layout::Bitcos) => {
            let signs = shard.part(&tensor.name).survey.as_ref().map_or(0, |s| s.counts.non_zero());
            (tensor.shape.weights() + signs) / 8
        }
        (None, _) => tensor.shape.weights() / 4,
    };
    shard.model.tensors.iter().map(bytes).sum()
}

impl Cuda {
    pub fn load(
        model: &Model,
        settings: &Settings,
        activations: Activations,
        progress: &Progress,
    ) -> Result<Self> {
        // The card and the heads are checked before any weight is read.
        let gpu = Gpu::open()?;
        let pass = Pass::new(&gpu, model, activations)?;
        let shard = Shard::survey(model, &settings.ranks, progress)?;
        // A card's arithmetic is scarcer than its bandwidth, so BITCOS is only for saving memory.
        let layout = settings.layout.unwrap_or(Layout::TwoBit);
        gpu.require("the model", least_bytes(&shard, layout))?;

        let device = OnDevice { gpu: gpu.clone(), vector_bytes: 0.into() };
        let graph = Graph::load(&shard, &device)?;
        let (bytes, experts) = (device.vector_bytes.into_inner(), pass.architecture.experts);
        let mut uploader =
            Uploader { gpu: &gpu, layout, experts, progress, bytes, bytes_per_token: bytes };
        graph.forward(&mut uploader)?;
        let (bytes_per_token, mut embedding) = (uploader.bytes_per_token, None);
        if shard.head != EMBEDDING {
            let tensor = shard.tensor(EMBEDDING);
            let survey = tensor.is_ternary().then(|| Survey::of(tensor, progress)).transpose()?;
            uploader.pack_alone(embedding.insert(Noted::new(tensor, survey.as_ref())))?;
        }
        let footprint = Footprint {
            kernel: "cuda",
            layout,
            weight_bytes: uploader.bytes,
            bytes_per_token,
            cache_bytes: 0,
        };
        Ok(Self { model: model.clone(), graph, embedding, pass, logits: Vec::new(), footprint })
    }

    /// Queues a pass.
    fn compute(&mut self, tokens: &[u32], position: usize, wanted: Logits) -> Result<()> {
        let (pass, embedding) =
            (&mut self.pass, self.embedding.as_ref().unwrap_or(self.graph.head()));
        pass.wanted = wanted;
        pass.batch.begin(tokens, position)?;
        pass.batch.embed(
            embedding.packed(),
            pass.architecture.multipliers.embedding,
            &mut pass.residual,
        )?;
        self.graph.forward(pass)
    }
}

impl Engine for Cuda {
    fn start(&mut self, capacity: usize) -> Result<()> {
        let rope = Rope::new(&self.model, capacity)?;
        self.pass.attention.start(capacity, &rope.frequencies, rope.magnitude)
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn forward(&mut self, tokens: &[u32], position: usize, wanted: Logits) -> Result<&[f32]> {
        self.compute(tokens, position, wanted)?;
        self.logits.resize(self.pass.wanted_tokens() * self.pass.architecture.vocabulary, 0.0);
        self.pass.logits.read(&mut self.logits)?;
        Ok(&self.logits)
    }

    fn greedy(&mut self, tokens: &[u32], position: usize) -> Result<u32> {
        self.compute(tokens, position, Logits::Last)?;
        let Pass { batch, logits, architecture, .. } = &mut self.pass;
        let (token, logit) = batch.likeliest(logits, architecture.vocabulary)?;
        check_finite(&[logit]).map(|()| token)
    }

    fn footprint(&self) -> Footprint {
        Footprint { cache_bytes: self.pass.attention.cache_bytes(), ..self.footprint.clone() }
    }
}

impl Pass {
    fn new(gpu: &Gpu, model: &Model, activations: Activations) -> Result<Self> {
        let architecture = model.architecture()?.clone();
        let heads = Heads {
            layers: architecture.layers,
            queries: architecture.heads,
            keys: architecture.kv_heads,
            size: architecture.head_size,
            pairing: model.pairing,
            epsilon: architecture.norm_epsilon,
        };
        Ok(Self {
            gate: Gate::of(architecture.family),
            batch: Batch::new(gpu),
            wanted: Logits::None,
            space: Workspace::new(gpu, activations, architecture.norm_epsilon),
            attention: Attention::new(gpu, heads)?,
            routing: Routing::new(gpu),
            residual: gpu.buffer(),
            qkv: gpu.buffer(),
            attended: gpu.buffer(),
            hidden: gpu.buffer(),
            logits: gpu.buffer(),
            architecture,
        })
    }

    /// How many of the last tokens want their logits.
    fn wanted_tokens(&self) -> usize {
        match self.wanted {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All => self.batch.tokens(),
        }
    }
}

impl Backend<OnDevice> for Pass {
    fn project(
        &mut self,
        input: Buffer,
        norm: Option<&Vector>,
        projection: Projection<'_, Noted>,
    ) -> Result<()> {
        use {Buffer::*, Projection as To};
        let (all, multipliers) = (self.batch.tokens(), self.architecture.multipliers);
        let tokens = if let To::Head(_) = projection { all - self.wanted_tokens() } else { 0 }..all;
        let Self { residual, attended, hidden, qkv, logits, .. } = self;
        let add = Finish::Add(multipliers.residual);
        let (matrix, values, finish, out) = match (input, projection) {
            _ if tokens.is_empty() => return Ok(()),
            (Residual, To::Qkv([first, ..])) => (first, residual, Finish::Store(1.0), qkv),
            (Residual, To::Gated([first, _])) => (first, residual, Finish::Gate(self.gate), hidden),
            (Residual, To::Head(head)) => {
                (head, residual, Finish::Store(1.0 / multipliers.logit_divisor), logits)
            }
            (Attended, To::Residual(matrix)) => (matrix, attended, add, residual),
            (Hidden, To::Residual(matrix)) => (matrix, hidden, add, residual),
            _ => unreachable!("the graph has no such projection of {input:?}"),
        };
        self.space.project(matrix.packed(), Input { values, tokens, norm }, finish, out)
    }

    fn attend(&mut self, layer: usize, head_norms: Option<&[Vector; 2]>) -> Result<()> {
        self.attention.attend(&self.batch, layer, head_norms, &self.qkv, &mut self.attended)
    }

    fn experts(&mut self, norm: &Vector, mixture: &Mixture<OnDevice>) -> Result<()> {
        let Mixture { router, experts: [gate, _, down] } = mixture;
        let experts = Experts {
            norm,
            router: router.packed(),
            gated: gate.packed(),
            down: down.packed(),
            used: self.architecture.experts.map_or(1, |experts| experts.used),
            gate: self.gate,
            factor: self.architecture.multipliers.residual,
        };
        self.routing.mix(&mut self.space, &experts, self.batch.tokens(), &mut self.residual)
    }
}
