//! A whole model, prefilling a prompt and then generating.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tritpack_kernels::cuda::{Gpu, peers};
use tritpack_kernels::{Pool, probe};
use tritpack_runtime::{Decoder, Device, Ranks, Sampler, Settings, Traffic};
use tritpack_ternary::{Model, Progress, Result};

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
}

impl Workload {
    fn length(self) -> usize {
        self.prompt_tokens.saturating_add(self.tokens)
    }
}

/// What one rank spent. A token here is a generated one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rank {
    /// Time outside exchanges.
    pub compute_seconds_per_token: f64,
    /// Time in exchanges, which includes waiting for the slowest rank.
    pub wait_seconds_per_token: f64,
    /// Collective operations.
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
    /// The speed of the prefill.
    pub prefill_tokens_per_second: f64,
    /// The speed of generating.
    pub decode_tokens_per_second: f64,
    /// Bytes of weights that all ranks together read for a generated token.
    pub bytes_per_token: u64,
    /// How fast the device reads its memory. It is not measured when there are several ranks.
    pub read_bytes_per_second: Option<f64>,
    /// The share of that bandwidth that generating used.
    pub bandwidth_share: Option<f64>,
    /// What a GPU's free memory fell by: weights, KV cache, workspace and code.
    pub device_memory_bytes: Option<u64>,
    /// A hash of the generated tokens, to tell whether two runs computed the same.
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
    tritpack_runtime::check_length(workload.length(), architecture.context)?;
    let prompt: Vec<u32> = (1..=workload.prompt_tokens)
        .map(|place| (place * TOKEN_STEP % architecture.vocabulary) as u32)
        .collect();
    let is_on_gpu = settings.device == Device::Cuda && ranks.count() == 1;
    let gpu = is_on_gpu.then(Gpu::open).transpose()?;
    let free_bytes = || gpu.as_ref().map(Gpu::free_bytes).transpose();
    let free_before = free_bytes()?;
    let mut decoder = Decoder::load(model, settings, progress)?;

    progress.begin("decoding", workload.length() as u64);
    let warm_up = if is_on_gpu { prompt.len() } else { prompt.len().min(CPU_WARM_UP_TOKENS) };
    // Two tokens take one prefill and one decoding step, so neither figure pays for a first use.
    decoder.generate(&prompt[..warm_up], 2, &mut Sampler::greedy(), |_| Ok(true))?;
    let run = Run::time(&mut decoder, ranks, &prompt, workload)?;

    let footprint = decoder.footprint();
    let all_ranks = ranks.all(run.spent(&decoder, workload))?;
    let bytes_per_token = all_ranks.iter().map(|rank| rank.bytes_per_token).sum();
    let device_memory_bytes =
        free_before.zip(free_bytes()?).map(|(before, after)| before.saturating_sub(after));
    drop(decoder);
    let bandwidth = match &gpu {
        Some(gpu) => Some(peers::read_bandwidth(gpu)?),
        None if ranks.count() == 1 => Some(cpu_bandwidth(settings, footprint.weight_bytes)?),
        None => None,
    };
    Ok(Report {
        model: model.name.clone(),
        hardware: match &gpu {
            Some(gpu) => gpu.card().name.clone(),
            None => machine::hardware(settings.threads),
        },
        kernel: footprint.kernel,
        layout: footprint.layout.name(),
        prompt_tokens: workload.prompt_tokens,
        tokens: workload.tokens,
        prefill_tokens_per_second: workload.prompt_tokens as f64 / run.prefill_seconds,
        decode_tokens_per_second: 1.0 / run.seconds_per_token,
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
fn cpu_bandwidth(settings: &Settings, freed_bytes: u64) -> Result<f64> {
    let bytes = freed_bytes.clamp(MIN_BANDWIDTH_BYTES, MAX_BANDWIDTH_BYTES);
    probe::read_bandwidth(&mut Pool::new(settings.threads)?, bytes as usize)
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
        decoder: &mut Decoder,
        ranks: &Ranks,
        prompt: &[u32],
        workload: Workload,
    ) -> Result<Self> {
        let mut sampler = Sampler::greedy();
        decoder.start(workload.length())?;
        let start = Instant::now();
        let mut token = decoder.next(prompt, &mut sampler)?;
        let prefill_seconds = start.elapsed().as_secs_f64();

        let traffic_after_prefill = ranks.traffic();
        let start = Instant::now();
        let mut checksum = token;
        for _ in 0..workload.tokens {
            token = decoder.next(&[token], &mut sampler)?;
            checksum = checksum.wrapping_mul(31).wrapping_add(token);
        }
        Ok(Self {
            prefill_seconds,
            seconds_per_token: start.elapsed().as_secs_f64() / workload.tokens as f64,
            checksum,
            traffic_after_prefill,
            traffic_at_end: ranks.traffic(),
        })
    }

    /// What this rank spent on generating.
    fn spent(&self, decoder: &Decoder, workload: Workload) -> Rank {
        let footprint = decoder.footprint();
        let tokens = workload.tokens as f64;
        let before = self.traffic_after_prefill;
        let after = self.traffic_at_end;
        let wait = (after.wait - before.wait).as_secs_f64() / tokens;
        Rank {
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
