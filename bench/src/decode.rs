//! A whole model, prefilling a prompt and then generating, in one stream or several at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tritpack_kernels::gpu::cuda::{Handle, baselines};
use tritpack_kernels::{Pool, probe};
use tritpack_runtime::sample::Query;
use tritpack_runtime::{
    Batch, Device, Footprint, Pending, Ranks, Runner, Sequence, Settings, Traffic, Wanted,
};
use tritpack_ternary::{Error, Model, Progress, Result};

use crate::machine;

/// The distance between the ids of the prompt's tokens. A prime spreads them over the vocabulary.
const TOKEN_STEP: usize = 7919;

/// The most prompt tokens that a CPU warms up on. Two Zen 5 cores prefill 265 tokens a second, so
/// all of a long prompt would add many seconds. A GPU warms up on the whole prompt.
const CPU_WARM_UP_TOKENS: usize = 32;

/// The least memory that the read bandwidth is measured on, so that it does not fit the caches.
const MIN_BANDWIDTH_BYTES: u64 = 256 << 20;
/// The most, since more would only take longer.
const MAX_BANDWIDTH_BYTES: u64 = 1 << 30;

/// How much to decode.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Tokens to prefill.
    pub prompt_tokens: usize,
    /// Tokens to generate after them.
    pub tokens: usize,
    /// Texts of that length, each with a prompt of its own, that generate in one batch.
    pub streams: usize,
}

impl Workload {
    fn length(self) -> usize {
        self.prompt_tokens.saturating_add(self.tokens)
    }

    /// What comes first, so that neither figure pays for a first use.
    fn warm_up(self, device: Device) -> Self {
        let prompt_tokens = self.prompt_tokens.min(CPU_WARM_UP_TOKENS);
        match device {
            Device::Cuda => Self { tokens: 1, ..self },
            // Longer texts compile more kernels, and a graphics driver is slow to raise its clocks.
            Device::Wgpu => self,
            _ => Self { prompt_tokens, tokens: 1, ..self },
        }
    }

    fn prompt(self, stream: usize, vocabulary: usize) -> Vec<u32> {
        let token = |place| ((place * TOKEN_STEP + stream) % vocabulary) as u32;
        (1..=self.prompt_tokens).map(token).collect()
    }
}

/// What one rank spent. A token here is one pass, which generates a token for every stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rank {
    /// The CPU threads that it computes with.
    pub threads: usize,
    /// Time outside exchanges.
    pub compute_seconds_per_token: f64,
    /// Time in exchanges, which includes waiting for the slowest rank.
    pub wait_seconds_per_token: f64,
    /// Collective operations, or by layers the messages received.
    pub exchanges_per_token: f64,
    /// Bytes received from other ranks.
    pub exchanged_bytes_per_token: f64,
    /// Bytes of weights read.
    pub bytes_per_token: u64,
    /// The size of this rank's weights.
    pub weight_bytes: u64,
    /// The size of its KV cache.
    pub cache_bytes: u64,
    /// The most memory that its process had resident, where the system tells.
    pub peak_memory_bytes: Option<u64>,
}

/// A model's speed.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The model's name.
    pub model: String,
    /// The card, or the processor and the number of threads.
    pub hardware: String,
    /// The kernel's name.
    pub kernel: &'static str,
    /// The layout's name.
    pub layout: &'static str,
    /// Tokens prefilled.
    pub prompt_tokens: usize,
    /// Tokens generated after them.
    pub tokens: usize,
    /// Texts that were generated at once.
    pub streams: usize,
    /// The speed of the prefill.
    pub prefill_tokens_per_second: f64,
    /// The speed of generating, summed over the streams.
    pub decode_tokens_per_second: f64,
    /// Bytes of weights that all ranks together read for a token of one stream alone.
    pub bytes_per_token: u64,
    /// How fast the device reads its memory. It is not measured when there are several ranks.
    pub read_bytes_per_second: Option<f64>,
    /// The share of that bandwidth that generating used.
    pub bandwidth_share: Option<f64>,
    /// What a CUDA card's free memory fell by: weights, KV cache, workspace and code.
    pub device_memory_bytes: Option<u64>,
    /// A hash of the first stream's tokens, to tell whether two runs computed the same.
    pub checksum: String,
    /// One for each rank.
    pub ranks: Vec<Rank>,
}

/// Loads `model`, and times `workload` on it. Every rank must call this with the same workload.
pub fn measure(
    model: &Model,
    settings: &Settings,
    workload: Workload,
    progress: &Progress,
) -> Result<Report> {
    let ranks = &settings.ranks;
    let architecture = model.architecture()?;
    tritpack_runtime::check_length(workload.length(), architecture.settings.context)?;
    let is_on_cuda = settings.device == Device::Cuda && ranks.count() == 1;
    let handle = is_on_cuda.then(Handle::open).transpose()?;
    let free_bytes = || handle.as_ref().map(Handle::free_bytes).transpose();
    let free_before = free_bytes()?;
    let mut runner = Runner::load(model, settings, progress)?;
    if workload.streams > runner.batch_size() {
        let message = format!("{} streams do not fit one batch", workload.streams);
        return Err(Error::usage(message, format!("use at most {}", runner.batch_size())));
    }
    let sequences = (0..workload.streams).map(|_| runner.sequence(workload.length()));
    let mut sequences = sequences.collect::<Result<Vec<_>>>()?;

    let warm_up = workload.warm_up(settings.device);
    progress.begin("decoding", (workload.streams * (warm_up.length() + workload.length())) as u64);
    Run::time(&mut runner, &mut sequences, warm_up, ranks, progress)?;
    let run = Run::time(&mut runner, &mut sequences, workload, ranks, progress)?;

    let cache_bytes = sequences.iter().map(Sequence::bytes).sum();
    let footprint = Footprint { cache_bytes, ..runner.footprint().clone() };
    let all_ranks = ranks.all(run.spent(&footprint, settings.threads, workload))?;
    let bytes_per_token = all_ranks.iter().map(|rank| rank.bytes_per_token).sum();
    let device_memory_bytes =
        free_before.zip(free_bytes()?).map(|(before, after)| before.saturating_sub(after));
    drop(sequences);
    drop(runner);
    let bandwidth = match &handle {
        Some(handle) => Some(baselines::read_bandwidth(handle)?),
        None if ranks.count() > 1 => None,
        None if settings.device == Device::Wgpu => Some(crate::wgpu::read_bandwidth()?),
        None => Some(cpu_bandwidth(settings, footprint.weight_bytes)?),
    };
    Ok(Report {
        model: model.name.clone(),
        hardware: match &handle {
            Some(handle) => handle.card().name.clone(),
            None => footprint.adapter.unwrap_or_else(|| machine::hardware(settings.threads)),
        },
        kernel: footprint.kernel,
        layout: footprint.layout.name(),
        prompt_tokens: workload.prompt_tokens,
        tokens: workload.tokens,
        streams: workload.streams,
        prefill_tokens_per_second: (workload.streams * workload.prompt_tokens) as f64
            / run.prefill_seconds,
        decode_tokens_per_second: workload.streams as f64 / run.seconds_per_token,
        bytes_per_token,
        read_bytes_per_second: bandwidth,
        bandwidth_share: bandwidth
            .map(|bandwidth| bytes_per_token as f64 / run.seconds_per_token / bandwidth),
        device_memory_bytes,
        checksum: format!("{:08x}", run.checksum),
        ranks: all_ranks,
    })
}

/// Measures the read bandwidth on about as much memory as the weights have just freed, so that
/// doing so does not raise the process's peak.
pub(crate) fn cpu_bandwidth(settings: &Settings, freed_bytes: u64) -> Result<f64> {
    let bytes = freed_bytes.clamp(MIN_BANDWIDTH_BYTES, MAX_BANDWIDTH_BYTES);
    probe::read_bandwidth(&mut Pool::new(settings.threads)?, bytes as usize)
}

/// Passes that follow one another through the ranks. Each picks the next token of some streams.
struct Passes<'a> {
    runner: &'a mut Runner,
    in_flight: VecDeque<(Pending, Range<usize>)>,
    /// For each stream, the tokens that have been picked.
    picked: Vec<Vec<u32>>,
}

impl Passes<'_> {
    fn submit(&mut self, batch: Batch, streams: Range<usize>) -> Result<()> {
        let pending = self.runner.submit(batch, &vec![Query::LIKELIEST; streams.len()])?;
        self.in_flight.push_back((pending, streams));
        Ok(())
    }

    /// Waits until no more than `count` are in flight.
    fn leave(&mut self, count: usize) -> Result<()> {
        for (pending, streams) in self.in_flight.drain(..self.in_flight.len().saturating_sub(count))
        {
            let answers = self.runner.collect(pending)?;
            streams
                .zip(answers)
                .for_each(|(stream, answer)| self.picked[stream].push(answer.token));
        }
        Ok(())
    }

    fn prefill(
        &mut self,
        sequences: &mut [Sequence],
        workload: Workload,
        progress: &Progress,
    ) -> Result<()> {
        let tokens = workload.streams * workload.prompt_tokens;
        let length = self.runner.piece_length(tokens);
        for (stream, sequence) in sequences.iter_mut().enumerate() {
            let prompt = workload.prompt(stream, self.runner.architecture().settings.vocabulary);
            self.runner.restart(sequence, workload.length())?;
            for piece in prompt.chunks(length) {
                progress.advance(piece.len() as u64)?;
                let is_last = sequence.position() + piece.len() == prompt.len();
                let wanted = if is_last { Wanted::Last } else { Wanted::None };
                self.leave(self.runner.prompt_depth() - 1)?;
                self.submit(
                    Batch::of(sequence, piece, wanted),
                    stream..stream + usize::from(is_last),
                )?;
            }
        }
        self.leave(0)
    }

    /// The streams are divided into a group for each pass that can be in flight.
    fn generate(
        &mut self,
        sequences: &mut [Sequence],
        workload: Workload,
        progress: &Progress,
    ) -> Result<()> {
        let Workload { streams, tokens, .. } = workload;
        let groups = streams.min(self.runner.depth());
        for group in (0..groups).cycle().take(groups * tokens) {
            let own = streams * group / groups..streams * (group + 1) / groups;
            progress.advance(own.len() as u64)?;
            self.leave(groups - 1)?;
            let mut batch = Batch::default();
            for (sequence, picked) in
                sequences[own.clone()].iter_mut().zip(&self.picked[own.clone()])
            {
                batch.push(sequence, &picked[picked.len() - 1..], Wanted::Last);
            }
            self.submit(batch, own)?;
        }
        self.leave(0)
    }
}

/// The timed part of the benchmark, as one rank saw it.
struct Run {
    prefill_seconds: f64,
    seconds_per_token: f64,
    checksum: u32,
    traffic_after_prefill: Traffic,
    traffic_at_end: Traffic,
}

impl Run {
    fn time(
        runner: &mut Runner,
        sequences: &mut [Sequence],
        workload: Workload,
        ranks: &Ranks,
        progress: &Progress,
    ) -> Result<Self> {
        let picked = vec![Vec::new(); workload.streams];
        let mut passes = Passes { runner, in_flight: VecDeque::new(), picked };
        let start = Instant::now();
        passes.prefill(sequences, workload, progress)?;
        let prefill_seconds = start.elapsed().as_secs_f64();

        let traffic_after_prefill = ranks.traffic();
        let start = Instant::now();
        passes.generate(sequences, workload, progress)?;
        let hash = |hash: u32, &token: &u32| hash.wrapping_mul(31).wrapping_add(token);
        let checksum = passes.picked[0].iter().fold(0, hash);
        Ok(Self {
            prefill_seconds,
            seconds_per_token: start.elapsed().as_secs_f64() / workload.tokens as f64,
            checksum,
            traffic_after_prefill,
            traffic_at_end: ranks.traffic(),
        })
    }

    /// What this rank spent on generating.
    fn spent(&self, footprint: &Footprint, threads: usize, workload: Workload) -> Rank {
        let tokens = workload.tokens as f64;
        let before = self.traffic_after_prefill;
        let after = self.traffic_at_end;
        let wait = (after.wait - before.wait).as_secs_f64() / tokens;
        Rank {
            threads,
            compute_seconds_per_token: self.seconds_per_token - wait,
            wait_seconds_per_token: wait,
            exchanges_per_token: (after.exchanges - before.exchanges) as f64 / tokens,
            exchanged_bytes_per_token: (after.bytes - before.bytes) as f64 / tokens,
            bytes_per_token: footprint.bytes_per_token,
            weight_bytes: footprint.weight_bytes,
            cache_bytes: footprint.cache_bytes,
            peak_memory_bytes: machine::peak_memory_bytes(),
        }
    }
}
