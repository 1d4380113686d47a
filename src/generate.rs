//! Continuing and scoring texts, one or many at a time.

use serde::Serialize;
use tritpack_runtime::{Event, Prompt, Request, Scheduler, Size};
use tritpack_runtime::{Runner, Sampling, check_length};
use tritpack_text::Tokenizer;

use crate::{Context, Decoder, Result};

/// The texts that are computed at once. Each has a KV cache, and a CPU gains little from more.
const TEXTS_AT_ONCE: usize = 8;

/// How much to generate, and how to choose. The default is up to 128 tokens, greedily.
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    max_tokens: usize,
    sampling: Sampling,
    seed: Option<u64>,
    logprobs: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 128, sampling: Sampling::default(), seed: None, logprobs: false }
    }
}

impl GenerateOptions {
    /// Stops after this many tokens, if no stop token or the end of the context comes first.
    #[must_use]
    pub fn max_tokens(mut self, count: usize) -> Self {
        self.max_tokens = count;
        self
    }

    /// Samples at this temperature. Zero is greedy.
    #[must_use]
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.sampling.temperature = temperature;
        self
    }

    /// Samples only from this many of the likeliest tokens. Zero means all.
    #[must_use]
    pub fn top_k(mut self, count: usize) -> Self {
        self.sampling.top_k = count;
        self
    }

    /// Samples only from the likeliest tokens that add up to this probability.
    #[must_use]
    pub fn top_p(mut self, probability: f32) -> Self {
        self.sampling.top_p = probability;
        self
    }

    /// Samples only from tokens with at least this share of the likeliest one's probability.
    #[must_use]
    pub fn min_p(mut self, share: f32) -> Self {
        self.sampling.min_p = share;
        self
    }

    /// Makes sampling repeatable. Without a seed, each generation draws its own.
    #[must_use]
    pub fn seed(mut self, seed: impl Into<Option<u64>>) -> Self {
        self.seed = seed.into();
        self
    }

    /// Fills [`Generation::logprobs`].
    #[must_use]
    pub fn logprobs(mut self, wanted: bool) -> Self {
        self.logprobs = wanted;
        self
    }

    /// Checks the options, before any time is spent on a model.
    pub(crate) fn check(&self) -> Result<()> {
        self.sampling.check()
    }

    /// The user's seed, or a new one.
    pub(crate) fn draw_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| fastrand::u64(..))
    }

    /// Asks the scheduler to continue each of `prompts`.
    pub(crate) fn request(&self, prompts: &[impl AsRef<[u32]>], seed: u64) -> Request {
        let prompts = prompts.iter().map(|tokens| tokens.as_ref().to_vec());
        let prompts = prompts.map(|tokens| Prompt { tokens, max_tokens: self.max_tokens });
        let request = Request::new(prompts.collect(), self.sampling.clone(), seed);
        Request { token_scores: self.logprobs.then_some(0), ..request }
    }
}

/// A prompt's continuation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// The prompt.
    pub prompt_token_ids: Vec<u32>,
    /// The new tokens, with the stop token if one ended them.
    pub token_ids: Vec<u32>,
    /// The new text.
    pub text: String,
    /// The log-probability of each new token before any sampling, if the options ask for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<f32>,
}

/// A generation in the making, which shows its text as that becomes certain.
pub(crate) struct Draft<'a> {
    tokenizer: &'a Tokenizer,
    stream: Box<dyn FnMut(u32) -> Result<String> + 'a>,
    /// Its text is what has been shown.
    generation: Generation,
}

impl<'a> Draft<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let generation = Generation {
            prompt_token_ids: prompt.to_vec(),
            token_ids: Vec::new(),
            text: String::new(),
            logprobs: Vec::new(),
        };
        Self { tokenizer, stream: Box::new(tokenizer.stream()), generation }
    }

    /// Takes the scheduler's next event, and returns whether `on_text` wants to go on.
    pub fn take(&mut self, event: Event, on_text: impl FnOnce(&str) -> bool) -> Result<bool> {
        match event {
            Event::Token { token, score } => {
                self.generation.token_ids.push(token);
                self.generation.logprobs.extend(score.map(|score| score.logprob));
                if self.tokenizer.is_stop(token) {
                    return Ok(true);
                }
                let piece = (self.stream)(token)?;
                self.generation.text += &piece;
                Ok(on_text(&piece))
            }
            Event::Failed(error) => Err(error),
            Event::Prompt { .. } | Event::End(_) => Ok(true),
        }
    }

    /// Shows what is left of the text.
    pub fn finish(self, on_text: impl FnOnce(&str) -> bool) -> Result<Generation> {
        let Self { tokenizer, generation, .. } = self;
        let spoken = generation.token_ids.split(|&token| tokenizer.is_stop(token)).next();
        let text = tokenizer.decode(spoken.unwrap_or_default())?;
        // Generation may have ended inside a character, which the stream was still holding back.
        if let Some(rest) = text.strip_prefix(&generation.text).filter(|rest| !rest.is_empty()) {
            on_text(rest);
        }
        Ok(Generation { text, ..generation })
    }
}

impl Decoder {
    /// Continues `prompt`. `on_text` is given the text as it comes, and returns whether to go on.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
        on_text: impl FnMut(&str) -> bool,
    ) -> Result<Generation> {
        Ok(self.continue_all(&[prompt], options, on_text)?.remove(0))
    }

    /// Continues each of `prompts`, several in each pass over the weights. A start that they share
    /// is computed once. On a CPU, each gets just what [`Self::generate`] gives it.
    pub fn generate_many(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Vec<Generation>> {
        self.continue_all(prompts, options, |_| true)
    }

    /// The log-probability of each of `tokens` after those before it. The first has none, so there
    /// is one fewer.
    pub fn logprobs(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.logprobs_many(&[tokens])?.remove(0))
    }

    /// [`Self::logprobs`] for each of `texts`. Many endings to one context cost that context about
    /// once.
    pub fn logprobs_many(&mut self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        let request = GenerateOptions::default().max_tokens(0).request(texts, 0);
        let mut logprobs = vec![Vec::new(); texts.len()];
        let Self { inner, tokenizer, context, .. } = self;
        let work = Work { runner: inner.runner(), tokenizer, context, stage: "scoring" };
        work.complete(Request { prompt_scores: Some(0), ..request }, |index, event| {
            match event {
                Event::Prompt { scores, .. } => {
                    logprobs[index] = scores.iter().map(|score| score.logprob).collect();
                }
                Event::Failed(error) => return Err(error),
                Event::Token { .. } | Event::End(_) => {}
            }
            Ok(true)
        })?;
        Ok(logprobs)
    }

    fn continue_all(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Vec<Generation>> {
        let Self { inner, tokenizer, context, .. } = self;
        context.ranks.agree("options", format!("{options:?}"))?;
        let seed = context.ranks.all(options.draw_seed())?[0];
        let mut drafts: Vec<Draft> =
            prompts.iter().map(|prompt| Draft::new(tokenizer, prompt.as_ref())).collect();
        let work = Work { runner: inner.runner(), tokenizer, context, stage: "generating" };
        let request = options.request(prompts, seed);
        work.complete(request, |index, event| drafts[index].take(event, &mut on_text))?;
        drafts.into_iter().map(|draft| draft.finish(&mut on_text)).collect()
    }
}

/// What a request is computed with.
struct Work<'a> {
    runner: &'a mut Runner,
    tokenizer: &'a Tokenizer,
    context: &'a Context,
    stage: &'static str,
}

impl Work<'_> {
    /// Runs `request` on a scheduler of just its size, for as long as `take` wants more events.
    fn complete(
        self,
        request: Request,
        mut take: impl FnMut(usize, Event) -> Result<bool>,
    ) -> Result<()> {
        let Self { runner, tokenizer, context, stage } = self;
        let limit = runner.architecture().settings.context;
        request.sampling.check()?;
        request.prompts.iter().try_for_each(|prompt| check_length(prompt.tokens.len(), limit))?;
        let asks_for_tokens = request.prompts.iter().any(|prompt| prompt.max_tokens > 0);
        // The last token is picked but never fed back, so it needs no place.
        let lengths = request.prompts.iter().map(|prompt| {
            prompt.tokens.len().saturating_add(prompt.max_tokens.saturating_sub(1)).min(limit)
        });
        let has_work = asks_for_tokens || request.prompt_scores.is_some();
        let Some(longest) = lengths.clone().max().filter(|_| has_work) else { return Ok(()) };
        context.progress.begin(stage, lengths.sum::<usize>() as u64);

        let size = match request.prompts.len() {
            1 => Size { slots: 1, context: longest, snapshots: 0 },
            count => Size::new(count.min(TEXTS_AT_ONCE), longest),
        };
        let mut scheduler = Scheduler::new(runner, size, tokenizer.stops(), &context.ranks)?;
        scheduler.submit(runner, 0, request)?;
        while !scheduler.is_idle() {
            for (choice, event) in scheduler.step(runner, &context.progress)? {
                if !take(choice.index, event)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
