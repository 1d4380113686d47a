//! Each way of generating, through the scheduler as every command does.
//!
//! One greedy stream is held against the memory's bandwidth, and everything else against the
//! simpler work that it adds to.

use std::time::Instant;

use serde::Serialize;
use tritpack_kernels::gpu::cuda::{Handle, baselines};
use tritpack_runtime::{
    Device, Event, Prompt, Request, Runner, Sampling, Scheduler, Settings, Size, Task,
};
use tritpack_ternary::{Model, Progress, Result};

use super::median;
use crate::decode::cpu_bandwidth;

/// The tokens before those that a stream generates.
const SHORT_PROMPT: usize = 4;
/// The likeliest tokens that come with each log-probability.
const TOP_LOGPROBS: usize = 5;

/// How much to generate. What is `None` is chosen for the device.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Tokens to prefill, and to score.
    pub prompt_tokens: Option<usize>,
    /// Tokens that each stream generates.
    pub tokens: Option<usize>,
    /// The numbers of texts to generate at once, besides one.
    pub streams: Option<Vec<usize>>,
    /// The runs of each way, of which the median counts.
    pub repeats: usize,
}

/// One way of generating.
#[derive(Debug, Serialize)]
pub struct Speed {
    /// Its name.
    pub work: &'static str,
    /// The texts that were computed at once.
    pub streams: usize,
    /// The speed, summed over them.
    pub tokens_per_second: f64,
    /// What that is held against.
    pub against: &'static str,
    /// The speed of that.
    pub against_tokens_per_second: f64,
}

/// The ways of generating on one device.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The GPU's name, if it is one.
    pub device: Option<String>,
    /// The kernel's name.
    pub kernel: &'static str,
    /// The layout's name.
    pub layout: &'static str,
    /// Tokens prefilled and scored.
    pub prompt_tokens: usize,
    /// Tokens generated in each stream.
    pub tokens: usize,
    /// How fast the device reads its memory.
    pub read_bytes_per_second: f64,
    /// Each way.
    pub speeds: Vec<Speed>,
}

/// The ways of choosing tokens, greedy first, each with the scores that it asks for.
fn ways(vocabulary: usize) -> [(&'static str, Sampling, Option<usize>); 6] {
    let sampled = Sampling { temperature: 1.0, ..Sampling::default() };
    let nucleus = Sampling { top_p: 0.9, ..sampled.clone() };
    // Random weights make all tokens about as likely. A trained model prefers a few.
    let biases = (0..16).map(|rank| ((rank * vocabulary / 16) as u32, 24.0 - rank as f32 / 2.0));
    [
        ("greedy", Sampling::default(), None),
        ("sampled", sampled.clone(), None),
        ("top_k 40", Sampling { top_k: 40, ..sampled }, None),
        ("top_p 0.9, flat", nucleus.clone(), None),
        ("top_p 0.9, peaked", Sampling { biases: biases.collect(), ..nucleus }, None),
        ("logprobs", Sampling::default(), Some(TOP_LOGPROBS)),
    ]
}

/// Loads `model`, and times each way on it.
pub fn measure(
    model: &Model,
    settings: &Settings,
    workload: &Workload,
    progress: &Progress,
) -> Result<Report> {
    let (prompt_tokens, tokens, streams) = match settings.device {
        Device::Cpu => (256, 16, &[8][..]),
        _ => (2048, 64, &[2, 8, 32, 64][..]),
    };
    let context = model.architecture()?.settings.context;
    let prompt_tokens = workload.prompt_tokens.unwrap_or(prompt_tokens.min(context - 1));
    let tokens = workload.tokens.unwrap_or(tokens);
    let mut streams = [&[1], workload.streams.as_deref().unwrap_or(streams)].concat();
    streams.sort_unstable();
    streams.dedup();

    let task = Task::generating(streams[streams.len() - 1], SHORT_PROMPT, tokens);
    let runner = Runner::load(model, &Settings { task, ..settings.clone() }, progress)?;
    let mut bench = Bench { runner, settings, repeats: workload.repeats, progress };
    let mut speeds: Vec<Speed> = Vec::new();
    for streams in streams {
        let own = bench.generate(streams, tokens)?;
        let greedy = own[0].1;
        for (index, (work, tokens_per_second)) in own.into_iter().enumerate() {
            let (against, against_tokens_per_second) = match (index, speeds.first()) {
                (0, None) => ("the memory's bandwidth", 0.0),
                (0, Some(alone)) => ("one stream", alone.tokens_per_second),
                _ => ("greedy", greedy),
            };
            speeds.push(Speed {
                work,
                streams,
                tokens_per_second,
                against,
                against_tokens_per_second,
            });
        }
    }
    let [prefill, scoring] = bench.take_prompts(prompt_tokens)?;
    let prompts = [
        ("prefill", prefill, "one stream", speeds[0].tokens_per_second),
        ("scoring", scoring, "prefill", prefill),
    ];
    for (work, tokens_per_second, against, against_tokens_per_second) in prompts {
        speeds.push(Speed {
            work,
            streams: 1,
            tokens_per_second,
            against,
            against_tokens_per_second,
        });
    }

    let footprint = bench.runner.footprint().clone();
    drop(bench);
    let (device, read_bytes_per_second) = match settings.device {
        Device::Cuda => {
            let handle = Handle::open()?;
            (Some(handle.card().name.clone()), baselines::read_bandwidth(&handle)?)
        }
        Device::Wgpu => (footprint.adapter, crate::wgpu::read_bandwidth()?),
        _ => (None, cpu_bandwidth(settings, footprint.weight_bytes)?),
    };
    speeds[0].against_tokens_per_second = read_bytes_per_second / footprint.bytes_per_token as f64;
    let (kernel, layout) = (footprint.kernel, footprint.layout.name());
    Ok(Report { device, kernel, layout, prompt_tokens, tokens, read_bytes_per_second, speeds })
}

struct Bench<'a> {
    runner: Runner,
    settings: &'a Settings,
    repeats: usize,
    progress: &'a Progress,
}

impl Bench<'_> {
    /// Each way's tokens a second. The ways take turns, so that other load falls on all alike.
    fn generate(&mut self, streams: usize, tokens: usize) -> Result<Vec<(&'static str, f64)>> {
        // The first streams go on while the last take their prompts.
        let most = tokens.saturating_add(1 + streams / SHORT_PROMPT);
        let mut scheduler = self.scheduler(streams, most.saturating_add(SHORT_PROMPT))?;
        let ways = ways(self.vocabulary());
        let total =
            ways.len() * streams * ((self.repeats + 1) * SHORT_PROMPT + self.repeats * most);
        self.progress.begin(format!("generating, {streams} at once"), total as u64);
        let mut rounds = Vec::new();
        // The first round only pays for each first use.
        for passes in [2].into_iter().chain(vec![tokens; self.repeats]) {
            let mut round = Vec::new();
            for (_, sampling, token_scores) in ways.clone() {
                let request = self.request(streams, SHORT_PROMPT, most, sampling);
                scheduler.submit(&self.runner, 0, Request { token_scores, ..request })?;
                self.step_until(&mut scheduler, streams, |event| {
                    matches!(event, Event::Prompt { .. })
                })?;
                let start = Instant::now();
                let is_token = |event: &Event| matches!(event, Event::Token { .. });
                let count = self.step_until(&mut scheduler, streams * passes, is_token)?;
                round.push(count as f64 / start.elapsed().as_secs_f64());
                scheduler.cancel(|_| true);
            }
            rounds.push(round);
        }
        let speed = |way: usize| median(rounds[1..].iter().map(|round| round[way]));
        Ok(ways.iter().enumerate().map(|(way, (name, ..))| (*name, speed(way))).collect())
    }

    /// The tokens a second of prefilling a prompt, and of scoring it as lm-eval asks.
    fn take_prompts(&mut self, length: usize) -> Result<[f64; 2]> {
        let mut scheduler = self.scheduler(1, length.saturating_add(1))?;
        let first = if self.settings.device == Device::Cpu { length.min(16) } else { length };
        self.progress.begin("prefilling and scoring", 2 * (first + self.repeats * length) as u64);
        let mut rounds = Vec::new();
        for length in [first].into_iter().chain(vec![length; self.repeats]) {
            let mut round = Vec::new();
            for prompt_scores in [None, Some(1)] {
                let request = self.request(1, length, 1, Sampling::default());
                let start = Instant::now();
                scheduler.submit(&self.runner, 0, Request { prompt_scores, ..request })?;
                self.step_until(&mut scheduler, 1, |event| matches!(event, Event::End(_)))?;
                round.push(length as f64 / start.elapsed().as_secs_f64());
            }
            rounds.push(round);
        }
        Ok([0, 1].map(|work| median(rounds[1..].iter().map(|round| round[work]))))
    }

    fn vocabulary(&self) -> usize {
        self.runner.architecture().settings.vocabulary
    }

    fn scheduler(&self, slots: usize, context: usize) -> Result<Scheduler> {
        let size = Size { snapshots: 0, ..Size::new(slots, context) };
        Scheduler::new(&self.runner, size, &[])
    }

    /// A random prompt for each stream.
    fn request(
        &self,
        streams: usize,
        length: usize,
        max_tokens: usize,
        sampling: Sampling,
    ) -> Request {
        let mut random = fastrand::Rng::with_seed(0);
        let mut token = || random.u32(..self.vocabulary() as u32);
        let prompts = (0..streams)
            .map(|_| Prompt { tokens: (0..length).map(|_| token()).collect(), max_tokens });
        Request { reuses_prefixes: false, ..Request::new(prompts.collect(), sampling, 0) }
    }

    /// Makes passes until `wanted` events have been `counted`, and returns how many were.
    fn step_until(
        &mut self,
        scheduler: &mut Scheduler,
        wanted: usize,
        counted: impl Fn(&Event) -> bool,
    ) -> Result<usize> {
        let mut count = 0;
        while count < wanted && !scheduler.is_idle() {
            for (_, event) in scheduler.step(&mut self.runner, self.progress)? {
                if let Event::Failed(error) = event {
                    return Err(error);
                }
                count += usize::from(counted(&event));
            }
        }
        Ok(count)
    }
}
