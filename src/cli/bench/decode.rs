//! `tritpack bench decode`: a whole model, prefilling and then generating.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tritpack_kernels::cuda::{Gpu, peers};
use tritpack_kernels::{Pool, probe};
use tritpack_runtime::{Decoder, Ranks, Sampler};

use super::{hardware, system_fact, table};
use crate::cli::console::Outcome;
use crate::cli::decoding::Decoding;
use crate::{Context, Device, Result, Source};

/// Prefill and decode speed of a model, beside the memory's read bandwidth
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The model [default: random weights in BitNet 2B4T's shapes, 42% zeros, a Q8_0 head]
    source: Option<PathBuf>,
    /// Tokens to prefill
    #[arg(long, value_name = "N", default_value = "64")]
    prompt_tokens: NonZeroUsize,
    /// Tokens to generate after them
    #[arg(short = 'n', long, value_name = "TOKENS", default_value = "64")]
    tokens: NonZeroUsize,
    #[command(flatten)]
    decoding: Decoding,
}

/// What one rank spent, per generated token.
#[derive(Serialize, Deserialize)]
struct Rank {
    compute_seconds_per_token: f64,
    wait_seconds_per_token: f64,
    exchanges_per_token: f64,
    /// Received from other ranks.
    exchanged_bytes_per_token: f64,
    /// Of the weights.
    bytes_per_token: u64,
    weight_bytes: u64,
    cache_bytes: u64,
    peak_memory_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Report {
    model: String,
    hardware: String,
    kernel: &'static str,
    layout: &'static str,
    prompt_tokens: usize,
    tokens: usize,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    bytes_per_token: u64,
    /// Measured for a single process only.
    read_bytes_per_second: Option<f64>,
    bandwidth_share: Option<f64>,
    /// What a GPU's free memory fell by: weights, KV cache, workspace and code.
    device_memory_bytes: Option<u64>,
    /// Of the generated tokens.
    checksum: String,
    ranks: Vec<Rank>,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let (settings, progress, ranks) =
            (self.decoding.options().settings(context)?, &context.progress, &context.ranks);
        let (prompt_tokens, tokens) = (self.prompt_tokens.get(), self.tokens.get());
        ranks.agree("options", format!("--prompt-tokens {prompt_tokens} -n {tokens}"))?;
        let model = match self.source {
            Some(path) => Source::new(path).open(progress)?,
            None => tritpack_runtime::synthetic_model()?,
        };
        let (length, architecture) = (prompt_tokens.saturating_add(tokens), model.architecture()?);
        tritpack_runtime::check_length(length, architecture.context)?;
        let prompt: Vec<u32> =
            (1..=prompt_tokens).map(|i| (i * 7919 % architecture.vocabulary) as u32).collect();
        let gpu =
            (settings.device == Device::Cuda && ranks.count() == 1).then(Gpu::open).transpose()?;
        let free_bytes = || gpu.as_ref().map(Gpu::free_bytes).transpose();
        let free_before = free_bytes()?;
        let (mut decoder, mut sampler) =
            (Decoder::load(&model, &settings, progress)?, Sampler::greedy());

        progress.begin("decoding", length as u64);
        // A warm-up, so that neither figure pays for first use. Only a GPU has time for all of it.
        let warm_up = if gpu.is_some() { prompt_tokens } else { prompt_tokens.min(32) };
        decoder.generate(&prompt[..warm_up], 2, &mut sampler, |_| Ok(true))?;
        decoder.start(length)?;
        let start = Instant::now();
        let mut token = decoder.next(&prompt, &mut sampler)?;
        let (prefill, before, start) =
            (start.elapsed().as_secs_f64(), ranks.traffic(), Instant::now());
        let mut checksum = token;
        for _ in 0..tokens {
            token = decoder.next(&[token], &mut sampler)?;
            checksum = checksum.wrapping_mul(31).wrapping_add(token);
        }
        let seconds = start.elapsed().as_secs_f64() / tokens as f64;

        let footprint = decoder.footprint();
        let all = ranks.all(Rank::new(&decoder, ranks, before, seconds, tokens as f64))?;
        let bytes_per_token = all.iter().map(|rank| rank.bytes_per_token).sum();
        let device_memory_bytes =
            free_before.zip(free_bytes()?).map(|(before, after)| before.saturating_sub(after));
        drop(decoder);
        // No larger than the weights that were just freed, so that it leaves the peak memory alone.
        let probe_bytes = footprint.weight_bytes.clamp(256 << 20, 1 << 30) as usize;
        let bandwidth = match (&gpu, ranks.count()) {
            (Some(gpu), _) => Some(peers::read_bandwidth(gpu)?),
            (None, 1) => {
                Some(probe::read_bandwidth(&mut Pool::new(settings.threads)?, probe_bytes)?)
            }
            _ => None,
        };
        let report = Report {
            model: model.name,
            hardware: gpu.map_or_else(|| hardware(context), |gpu| gpu.card().name.clone()),
            kernel: footprint.kernel,
            layout: footprint.layout.name(),
            prompt_tokens,
            tokens,
            prefill_tokens_per_second: prompt_tokens as f64 / prefill,
            decode_tokens_per_second: 1.0 / seconds,
            bytes_per_token,
            read_bytes_per_second: bandwidth,
            bandwidth_share: bandwidth
                .map(|bandwidth| bytes_per_token as f64 / seconds / bandwidth),
            device_memory_bytes,
            checksum: format!("{checksum:08x}"),
            ranks: all,
        };
        Ok(Outcome::new(&report, report.to_string()))
    }
}

impl Rank {
    fn new(
        decoder: &Decoder,
        ranks: &Ranks,
        before: tritpack_runtime::Traffic,
        seconds: f64,
        tokens: f64,
    ) -> Self {
        let (footprint, after) = (decoder.footprint(), ranks.traffic());
        let wait = (after.wait - before.wait).as_secs_f64() / tokens;
        let peak = system_fact("/proc/self/status", "VmHWM");
        Self {
            compute_seconds_per_token: seconds - wait,
            wait_seconds_per_token: wait,
            exchanges_per_token: (after.exchanges - before.exchanges) as f64 / tokens,
            exchanged_bytes_per_token: (after.bytes - before.bytes) as f64 / tokens,
            bytes_per_token: footprint.bytes_per_token,
            weight_bytes: footprint.weight_bytes,
            cache_bytes: footprint.cache_bytes,
            peak_memory_bytes: peak
                .and_then(|peak| Some(peak.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)),
        }
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { model, hardware, kernel, layout, checksum, .. } = self;
        let size = |bytes: u64| ByteSize(bytes).display().si().to_string();
        let speed = self.decode_tokens_per_second;
        writeln!(f, "{model}\n{hardware}; {kernel} kernel, {layout} layout; checksum {checksum}")?;
        writeln!(
            f,
            "prefill {:9.1} tokens/s over {}",
            self.prefill_tokens_per_second, self.prompt_tokens
        )?;
        write!(
            f,
            "decode  {speed:9.1} tokens/s over {}: {} a token",
            self.tokens,
            size(self.bytes_per_token)
        )?;
        write!(f, ", {:.1} GB/s", speed * self.bytes_per_token as f64 / 1e9)?;
        if let (Some(share), Some(bandwidth)) = (self.bandwidth_share, self.read_bytes_per_second) {
            write!(f, ", {:.0}% of the {:.1} GB/s read", 100.0 * share, bandwidth / 1e9)?;
        }
        if let Some(bytes) = self.device_memory_bytes {
            write!(f, "\ndevice memory {}", size(bytes))?;
        }
        let rows = self.ranks.iter().enumerate().map(|(number, rank)| {
            vec![
                number.to_string(),
                format!("{:.2}", 1e3 * rank.compute_seconds_per_token),
                format!("{:.2}", 1e3 * rank.wait_seconds_per_token),
                format!("{:.0}", rank.exchanges_per_token),
                size(rank.exchanged_bytes_per_token as u64),
                size(rank.weight_bytes),
                size(rank.cache_bytes),
                rank.peak_memory_bytes.map_or("-".into(), size),
            ]
        });
        let headings = [
            "rank",
            "compute ms",
            "wait ms",
            "exchanges",
            "received",
            "weights",
            "KV cache",
            "peak memory",
        ];
        write!(f, "\n{}", table(&headings, rows))
    }
}
