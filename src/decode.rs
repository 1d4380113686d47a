//! Loading a model to run it, and its tokens, logits and perplexity.

use std::num::NonZeroUsize;
use std::sync::Arc;

use serde::Serialize;
use tritpack_runtime::{Runner, Sampling, Settings, Split, Task, check_device};
use tritpack_ternary::Model;
use tritpack_text::Tokenizer;

use crate::{Activations, Chat, Context, Device, Error, Layout, Progress, Result, Source, Warning};

/// The context of a server or a chat, unless the user names one. A 2B model's KV cache for it takes
/// 0.3 GB, and one for all that a newer model allows would take many times its weights.
const USUAL_CONTEXT: usize = 4096;

/// The length of a perplexity's windows, unless the user names one.
pub(crate) const PERPLEXITY_CONTEXT: usize = 512;

/// How a model is kept and computed. The defaults suit the model and the machine.
#[derive(Clone, Debug, Default)]
pub struct DecodeOptions {
    device: Device,
    layout: Option<Layout>,
    kernel: Option<String>,
    activations: Option<Activations>,
    /// Only the command line has ranks, and so these two.
    pub(crate) split: Option<Split>,
    pub(crate) task: Task,
}

impl DecodeOptions {
    /// Runs on this device.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Keeps ternary weights in this layout. The logits are the same in both.
    #[must_use]
    pub fn layout(mut self, layout: impl Into<Option<Layout>>) -> Self {
        self.layout = layout.into();
        self
    }

    /// Uses the CPU kernel of this name, from [`kernels::names`](crate::kernels::names).
    #[must_use]
    pub fn kernel(mut self, name: impl Into<String>) -> Self {
        self.kernel = Some(name.into());
        self
    }

    /// Rounds activations this way, rather than as the model was trained to.
    #[must_use]
    pub fn activations(mut self, activations: impl Into<Option<Activations>>) -> Self {
        self.activations = activations.into();
        self
    }

    /// Checks the options, before any time is spent on a model.
    pub(crate) fn settings(&self, context: &Context) -> Result<Settings> {
        let Self { device, layout, activations, split, task, .. } = *self;
        if device != Device::Cpu && self.kernel.is_some() {
            return Err(Error::usage("--kernel names a CPU kernel", "leave it out on a GPU"));
        }
        check_device(device)?;
        let kernel = self.kernel.as_deref().map(tritpack_kernels::Kernel::named).transpose()?;
        context.ranks.agree("options", format!("split {split:?}, activations {activations:?}"))?;
        let threads = context.thread_count();
        let ranks = context.ranks.clone();
        Ok(Settings { device, layout, kernel, activations, threads, ranks, split, task })
    }
}

/// How well a model predicts a text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean surprise per token.
    pub perplexity: f64,
    /// The tokens that were predicted: all but the first of each window.
    pub token_count: usize,
    /// The length of a window.
    pub context: usize,
}

/// A model that is open but not loaded, so that a bad prompt can be refused at once.
pub(crate) struct Opened {
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub settings: Settings,
}

impl Opened {
    pub fn new(source: &Source, options: &DecodeOptions, context: &Context) -> Result<Self> {
        let settings = options.settings(context)?;
        let mut model = context.install(|| source.open(&context.progress))?;
        model.architecture()?;
        model.warnings.extend(settings.warning());
        Ok(Self { tokenizer: Tokenizer::new(&model)?, model, settings })
    }

    /// The value of `--context`, which is `asked` or else the usual.
    pub fn context_length(&self, asked: Option<NonZeroUsize>) -> Result<usize> {
        let limit = self.model.architecture()?.settings.context;
        let length = asked.map_or(limit.min(USUAL_CONTEXT), NonZeroUsize::get);
        tritpack_runtime::check_length(length, limit)
            .map_err(|error| error.with_hint("use a smaller --context"))?;
        Ok(length)
    }

    pub fn load_engine(&self, context: &Context) -> Result<Runner> {
        context.install(|| Runner::load(&self.model, &self.settings, &context.progress))
    }

    pub fn load(self, context: &Context) -> Result<Decoder> {
        let Self { model, tokenizer, settings } = self;
        let inner = context
            .install(|| tritpack_runtime::Decoder::load(&model, &settings, &context.progress))?;
        let context = context.clone();
        let (model_sampling, identity) = (crate::sampling::of_model(&model), Arc::new(()));
        Ok(Decoder {
            inner,
            tokenizer,
            model_sampling,
            context,
            identity,
            warnings: model.warnings,
        })
    }
}

/// A loaded model with its tokenizer.
///
/// ```
/// use tritpack::{Context, DecodeOptions, Decoder, GenerateOptions, Source};
///
/// let source = Source::new("testdata/bitnet");
/// let mut decoder = Decoder::load(&source, &DecodeOptions::default(), &Context::default())?;
/// let prompt = decoder.encode("And the king said")?;
/// let generation = decoder.generate(&prompt, &GenerateOptions::default().max_tokens(8), |_| true)?;
/// assert_eq!(generation.token_ids.len(), 8);
/// # Ok::<(), tritpack::Error>(())
/// ```
pub struct Decoder {
    pub(crate) inner: tritpack_runtime::Decoder,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) model_sampling: Option<Sampling>,
    pub(crate) context: Context,
    /// Its sequences share this, and are known by it.
    pub(crate) identity: Arc<()>,
    warnings: Vec<Warning>,
}

impl Decoder {
    /// Loads any source whose architecture and tokenizer are understood, ternary or not.
    pub fn load(source: &Source, options: &DecodeOptions, context: &Context) -> Result<Self> {
        Opened::new(source, options, context)?.load(context)
    }

    /// Reports later work to `progress`, in place of the handle that the model was loaded with.
    pub fn set_progress(&mut self, progress: Progress) {
        self.inner.set_progress(progress.clone());
        self.context.progress = progress;
    }

    /// What opening the model turned up.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// The number of logits for each position.
    pub fn vocabulary_size(&self) -> usize {
        self.inner.architecture().settings.vocabulary
    }

    /// The tokens of `text`, with the start token if the model expects one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(text)
    }

    /// The tokens that ask the model, through its chat template, to answer `message`.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        self.encode_conversation(&Chat::default().user(message))
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer.decode(tokens))
    }

    /// The logits after each of `tokens`, row by row.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.context.progress.begin("computing logits", tokens.len() as u64);
        self.inner.all_logits(tokens)
    }

    /// The perplexity of `text`, in separate windows of `context` tokens: by default 512, or the
    /// model's context if that is shorter.
    pub fn perplexity(&mut self, text: &str, context: Option<usize>) -> Result<Perplexity> {
        let limit = self.inner.architecture().settings.context;
        let tokens = self.encode(text)?;
        let context = context.unwrap_or(limit.min(PERPLEXITY_CONTEXT));
        tritpack_runtime::check_length(context.max(1), limit)?;
        self.context.ranks.agree("options", format!("--context {context}"))?;
        self.context.ranks.agree_on_tokens(&tokens)?;
        self.context.progress.begin("scoring", tokens.len() as u64);
        let (perplexity, token_count) =
            tritpack_runtime::perplexity(&mut self.inner, &tokens, self.tokenizer.bos(), context)?;
        Ok(Perplexity { perplexity, token_count, context })
    }
}
