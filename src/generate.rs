//! Continuing and scoring texts, one or many at a time.

use serde::Serialize;
use tritpack_runtime::{Choice, Event, Prompt, Request, Scheduler, Size};
use tritpack_runtime::{Runner, Sampling, check_length};
use tritpack_text::{Prepared, Reader, Tokenizer};

use crate::draft::Draft;
use crate::{Context, Decoder, Delta, Result, ToolCall};

/// The texts that are computed at once. Each has a KV cache, and a CPU gains little from more.
const TEXTS_AT_ONCE: usize = 8;

/// How much to generate, and how to choose. The default is up to 128 tokens, greedily.
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    max_tokens: usize,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    model_sampling: bool,
    seed: Option<u64>,
    logprobs: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 128,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: None,
            model_sampling: false,
            seed: None,
            logprobs: false,
        }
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
        self.temperature = Some(temperature);
        self
    }

    /// Samples only from this many of the likeliest tokens. Zero means all.
    #[must_use]
    pub fn top_k(mut self, count: usize) -> Self {
        self.top_k = Some(count);
        self
    }

    /// Samples only from the likeliest tokens that add up to this probability.
    #[must_use]
    pub fn top_p(mut self, probability: f32) -> Self {
        self.top_p = Some(probability);
        self
    }

    /// Samples only from tokens with at least this share of the likeliest one's probability.
    #[must_use]
    pub fn min_p(mut self, share: f32) -> Self {
        self.min_p = Some(share);
        self
    }

    /// Makes the tokens of the prompt and the answer less likely, as transformers does. One is none.
    #[must_use]
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.repetition_penalty = Some(penalty);
        self
    }

    /// Takes each of those five settings from the model's own defaults, unless it is set here.
    #[must_use]
    pub fn model_sampling(mut self, wanted: bool) -> Self {
        self.model_sampling = wanted;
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
        self.sampling(None).check()
    }

    fn sampling(&self, of_model: Option<&Sampling>) -> Sampling {
        let usual = of_model.filter(|_| self.model_sampling).cloned().unwrap_or_default();
        Sampling {
            temperature: self.temperature.unwrap_or(usual.temperature),
            top_k: self.top_k.unwrap_or(usual.top_k),
            top_p: self.top_p.unwrap_or(usual.top_p),
            min_p: self.min_p.unwrap_or(usual.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(usual.repetition_penalty),
            ..usual
        }
    }

    /// The user's seed, or a new one.
    pub(crate) fn draw_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| fastrand::u64(..))
    }

    /// Asks the scheduler for `task`.
    pub(crate) fn request(&self, task: &Task, of_model: Option<&Sampling>, seed: u64) -> Request {
        let prompt = Prompt { tokens: task.prompt.clone(), max_tokens: self.max_tokens };
        Request {
            token_scores: self.logprobs.then_some(0),
            grammar: task.grammar.clone(),
            ..Request::new(vec![prompt], self.sampling(of_model), seed)
        }
    }
}

/// A prompt to continue.
pub(crate) struct Task {
    pub prompt: Vec<u32>,
    grammar: Option<String>,
    /// A chat's answer has one.
    pub reader: Option<Reader>,
}

impl Task {
    pub fn plain(prompt: &[u32]) -> Self {
        Self { prompt: prompt.to_vec(), grammar: None, reader: None }
    }
}

impl From<Prepared> for Task {
    fn from(Prepared { tokens, grammar, reader }: Prepared) -> Self {
        Self { prompt: tokens, grammar, reader: Some(reader) }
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
    /// The new text. That of a chat is without its thought and its calls.
    pub text: String,
    /// What a chat's answer thought first, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// The tools that a chat's answer calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The log-probability of each new token before any sampling, if the options ask for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<f32>,
}

impl Decoder {
    /// Continues `prompt`. `on_text` is given the text as it comes, and returns whether to go on.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Generation> {
        let show = |delta: Delta| {
            let (Delta::Reasoning(text) | Delta::Content(text)) = delta;
            on_text(text)
        };
        Ok(self.continue_all(vec![Task::plain(prompt)], options, show)?.remove(0))
    }

    /// Continues each of `prompts`, several in each pass over the weights. A start that they share
    /// is computed once. On a CPU, each gets just what [`Self::generate`] gives it.
    pub fn generate_many(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Vec<Generation>> {
        let tasks = prompts.iter().map(|prompt| Task::plain(prompt.as_ref()));
        self.continue_all(tasks.collect(), options, |_| true)
    }

    /// The log-probability of each of `tokens` after those before it. The first has none, so there
    /// is one fewer.
    pub fn logprobs(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.logprobs_many(&[tokens])?.remove(0))
    }

    /// [`Self::logprobs`] for each of `texts`. Many endings to one context cost that context about
    /// once.
    pub fn logprobs_many(&mut self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        let prompt = |text: &[u32]| Prompt { tokens: text.to_vec(), max_tokens: 0 };
        let prompts = texts.iter().map(|text| prompt(text.as_ref())).collect();
        let request = Request::new(prompts, Sampling::default(), 0);
        let mut logprobs = vec![Vec::new(); texts.len()];
        let Self { inner, tokenizer, context, .. } = self;
        let work = Work { runner: inner.runner(), tokenizer, context, stage: "scoring" };
        work.complete(vec![Request { prompt_scores: Some(0), ..request }], |choice, event| {
            match event {
                Event::Prompt { scores, .. } => {
                    logprobs[choice.index] = scores.iter().map(|score| score.logprob).collect();
                }
                Event::Failed(error) => return Err(error),
                Event::Token { .. } | Event::End(_) => {}
            }
            Ok(true)
        })?;
        Ok(logprobs)
    }

    pub(crate) fn continue_all(
        &mut self,
        tasks: Vec<Task>,
        options: &GenerateOptions,
        mut on_delta: impl FnMut(Delta) -> bool,
    ) -> Result<Vec<Generation>> {
        let Self { inner, tokenizer, model_sampling, context, .. } = self;
        options.check()?;
        context.ranks.agree("options", format!("{options:?}"))?;
        let seed = context.ranks.all(options.draw_seed())?[0];
        let request = |task| options.request(task, model_sampling.as_ref(), seed);
        let requests = tasks.iter().map(request).collect();
        let mut drafts: Vec<Draft> =
            tasks.into_iter().map(|task| Draft::new(tokenizer, task)).collect();
        let work = Work { runner: inner.runner(), tokenizer, context, stage: "generating" };
        work.complete(requests, |choice, event| {
            drafts[choice.request as usize].take(event, &mut on_delta)
        })?;
        Ok(drafts.into_iter().map(|draft| draft.finish(&mut on_delta)).collect())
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
    /// Runs `requests` on a scheduler of just their size, for as long as `take` wants more events.
    fn complete(
        self,
        requests: Vec<Request>,
        mut take: impl FnMut(Choice, Event) -> Result<bool>,
    ) -> Result<()> {
        let Self { runner, tokenizer, context, stage } = self;
        let limit = runner.architecture().settings.context;
        let prompts = || requests.iter().flat_map(|request| &request.prompts);
        prompts().try_for_each(|prompt| check_length(prompt.tokens.len(), limit))?;
        let has_work = prompts().any(|prompt| prompt.max_tokens > 0)
            || requests.iter().any(|request| request.prompt_scores.is_some());
        // The last token is picked but never fed back, so it needs no place.
        let lengths = prompts().map(|prompt| {
            prompt.tokens.len().saturating_add(prompt.max_tokens.saturating_sub(1)).min(limit)
        });
        let Some(longest) = lengths.clone().max().filter(|_| has_work) else { return Ok(()) };
        context.progress.begin(stage, lengths.sum::<usize>() as u64);

        let size = match prompts().count() {
            1 => Size { slots: 1, context: longest, snapshots: 0 },
            count => Size::new(count.min(TEXTS_AT_ONCE), longest),
        };
        let scheduler = Scheduler::new(runner, size, tokenizer.stops())?;
        let mut scheduler = scheduler.with_grammars(tokenizer.grammars().clone());
        (0..)
            .zip(requests)
            .try_for_each(|(number, request)| scheduler.submit(runner, number, request))?;
        while !scheduler.is_idle() {
            for (choice, event) in scheduler.step(runner, &context.progress)? {
                if !take(choice, event)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
