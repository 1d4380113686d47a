//! A loaded model: token ids in, logits or more token ids out.

use std::hash::{DefaultHasher, Hash, Hasher};

use tritpack_kernels::{Kernel, Layout};
use tritpack_ternary::{Activations, Architecture, Error, Model, Progress, Result};

use crate::backend::{Engine, Footprint, Logits, check_finite};
use crate::cpu::Cpu;
use crate::cuda::Cuda;
use crate::shard::Shard;
use crate::{Ranks, Sampler};

/// Where the forward pass runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU's vector units.
    #[default]
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
}

/// How to load and run a model. What is `None` is chosen for the model and the machine.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where to run.
    pub device: Device,
    /// How to keep ternary weights.
    pub layout: Option<Layout>,
    /// The CPU kernel.
    pub kernel: Option<Kernel>,
    /// How to round activations.
    pub activations: Option<Activations>,
    /// CPU threads.
    pub threads: usize,
    /// The processes that share the work.
    pub ranks: Ranks,
}

/// A model on its device, with a KV cache.
pub struct Decoder {
    engine: Box<dyn Engine>,
    architecture: Architecture,
    progress: Progress,
    position: usize,
    capacity: usize,
}

impl Decoder {
    /// Loads this rank's share of `model`. `progress` is kept, and can cancel later work too.
    pub fn load(model: &Model, settings: &Settings, progress: &Progress) -> Result<Self> {
        let (model, ranks) = (model.in_gguf_order(), &settings.ranks);
        let activations = settings.activations.unwrap_or(model.activations);
        let architecture = model.architecture()?.clone();
        if ranks.count() > 1 {
            if settings.device == Device::Cuda {
                let message =
                    format!("--device cuda cannot yet be spread over {} ranks", ranks.count());
                return Err(Error::usage(message, "run it as one process, or use --device cpu"));
            }
            ranks.agree("model digest", fingerprint(&model)?)?;
            ranks.agree("activation scale", activations.name())?;
        }
        let engine: Box<dyn Engine> = match settings.device {
            Device::Cpu => {
                let shard = Shard::survey(&model, ranks, progress)?;
                Box::new(Cpu::load(&shard, settings, activations, progress)?)
            }
            Device::Cuda => Box::new(Cuda::load(&model, settings, activations, progress)?),
        };
        Ok(Self { engine, architecture, progress: progress.clone(), position: 0, capacity: 0 })
    }

    /// Reports later work to `progress`.
    pub fn set_progress(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// The model's hyperparameters.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// What the model costs as loaded.
    pub fn footprint(&self) -> Footprint {
        self.engine.footprint()
    }

    /// Begins a new text of up to `capacity` tokens.
    pub fn start(&mut self, capacity: usize) -> Result<()> {
        check_length(capacity, self.architecture.context)?;
        (self.position, self.capacity) = (0, capacity);
        self.engine.start(capacity)
    }

    /// Checks `tokens`, and returns the position of the first.
    fn admit(&mut self, tokens: &[u32]) -> Result<usize> {
        let vocabulary = self.architecture.vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            let message = format!("token {token} is not among the model's {vocabulary}");
            return Err(Error::usage(message, "use the ids of this model's own tokenizer"));
        }
        self.progress.advance(tokens.len() as u64)?;
        self.position += tokens.len();
        assert!(self.position <= self.capacity, "the text was started too short");
        Ok(self.position - tokens.len())
    }

    /// Takes more of the text, and passes on the logits after each token.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        mut take: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        // A batch of logits is large: 64 rows of Llama 3's vocabulary are 33 MB.
        for batch in tokens.chunks(self.engine.batch_size().min(64)) {
            let position = self.admit(batch)?;
            let logits = self.engine.forward(batch, position, Logits::All)?;
            check_finite(logits)?;
            logits.chunks(self.architecture.vocabulary).try_for_each(&mut take)?;
        }
        Ok(())
    }

    /// The logits after each token of a text of its own, row by row.
    pub fn all_logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.start(tokens.len())?;
        let mut all = Vec::with_capacity(tokens.len() * self.architecture.vocabulary);
        self.logits(tokens, |row| {
            all.extend(row);
            Ok(())
        })?;
        Ok(all)
    }

    /// Takes at least one more token of the text, and picks the one after.
    pub fn next(&mut self, tokens: &[u32], sampler: &mut Sampler) -> Result<u32> {
        let mut batches = tokens.chunks(self.engine.batch_size());
        let last = batches.next_back().expect("there is a token to continue");
        for batch in batches {
            let position = self.admit(batch)?;
            self.engine.forward(batch, position, Logits::None)?;
        }
        let position = self.admit(last)?;
        if sampler.is_greedy() {
            return self.engine.greedy(last, position);
        }
        let logits = self.engine.forward(last, position, Logits::Last)?;
        check_finite(logits)?;
        Ok(sampler.pick(logits))
    }

    /// Continues `prompt` by up to `count` tokens, as far as the context allows, or until `take`
    /// returns false.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        count: usize,
        sampler: &mut Sampler,
        mut take: impl FnMut(u32) -> Result<bool>,
    ) -> Result<()> {
        check_length(prompt.len(), self.architecture.context)?;
        // The last token is picked but never fed back, so it needs no place.
        let count = count.min(self.architecture.context + 1 - prompt.len());
        self.start(prompt.len() + count.saturating_sub(1))?;
        let mut last = None;
        for _ in 0..count {
            let token =
                self.next(if last.is_some() { last.as_slice() } else { prompt }, sampler)?;
            if !take(token)? {
                break;
            }
            last = Some(token);
        }
        Ok(())
    }
}

/// Refuses a text that the model has no room for, or that gives it nothing to go on.
pub fn check_length(tokens: usize, context: usize) -> Result<()> {
    if tokens == 0 {
        return Err(Error::refused("empty_text", "the text has no tokens", "give some text"));
    }
    if tokens > context {
        let message = format!("{tokens} tokens do not fit the model's context of {context}");
        return Err(Error::refused("context_exceeded", message, "use a shorter text"));
    }
    Ok(())
}

/// Tells models apart without reading them: by their settings and vocabulary, the digests that
/// their file records, and a row of every tensor.
pub(crate) fn fingerprint(model: &Model) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    let digests = model.metadata.as_ref().and_then(|keys| keys.value("tritpack.digest.xxh3"));
    format!("{:?} {digests:?} {}", model.architecture, model.file_bytes).hash(&mut hasher);
    model.vocabulary().ok().map(|vocabulary| &vocabulary.tokens).hash(&mut hasher);
    for tensor in &model.tensors {
        let mut row = vec![0.0_f32; tensor.shape.columns()];
        tensor.read_values(0..1, &mut row)?;
        (&tensor.name, bytemuck::cast_slice::<_, u8>(&row)).hash(&mut hasher);
    }
    Ok(format!("{:016x}", hasher.finish()))
}
