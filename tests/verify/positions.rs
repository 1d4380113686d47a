//! The `layers` check finds faults that show only far into a text, in one size of pass, or in a
//! sequence that is used again.

use tritpack_runtime::{Device, Output, Ranks, Record, Runner, Sequence};
use tritpack_ternary::{Attention, Mixer, Model, Pairing, Progress, Result, RopeScaling};
use tritpack_verify::layers::{Agreement, Excerpt, Trace, Traced};

use super::layers::{attention_in, deep, load};
use crate::batches::open;
use crate::support::Sandbox;

pub fn check_excerpt(excerpt: &Excerpt, runner: &mut impl Traced) -> Agreement {
    excerpt.check(runner, &Ranks::default(), &Progress::default()).unwrap()
}

/// A stand-in with a real model's context.
fn long(name: &str) -> Model {
    let mut model = open(name).in_gguf_order();
    model.architecture.as_mut().unwrap().settings.context = 1 << 17;
    model
}

/// Applies `change` to the spec of each layer that has attention.
fn with_attention(mut model: Model, change: impl Fn(&mut Attention)) -> Model {
    for layer in &mut model.architecture.as_mut().unwrap().layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            change(attention);
        }
    }
    model
}

fn with_yarn(original_context: usize) -> Model {
    let yarn = RopeScaling::Yarn { factor: 4.0, original_context };
    with_attention(long("bonsai"), |attention| attention.rope.scaling = yarn)
}

/// The position at which `step` first failed.
#[track_caller]
fn position_of(agreement: &Agreement, step: &str) -> usize {
    let prefix = format!("{step}: at position ");
    let rest = agreement.failures.iter().find_map(|failure| failure.strip_prefix(&prefix));
    let rest = rest.unwrap_or_else(|| panic!("no `{step}` in {:?}", agreement.failures));
    rest.split([',', ' ']).next().unwrap().parse().unwrap()
}

/// An engine whose records of a pass are edited, given its first position and its number of tokens.
struct Edited<F>(Runner, F);

impl<F: Fn(usize, usize, &mut [Record])> Traced for Edited<F> {
    fn runner(&mut self) -> &mut Runner {
        &mut self.0
    }

    fn trace(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<Record>> {
        let first = sequence.position();
        let mut records = self.0.trace(sequence, tokens)?;
        self.1(first, tokens.len(), &mut records);
        Ok(records)
    }
}

/// Checks an engine whose rope takes each position modulo `period`.
///
/// Such an engine gives for heads that were rotated ahead by the whole periods what a correct one
/// gives for the heads themselves. So its attention is the real engine's, with that input recorded.
fn with_wrapping_rope(period: usize) -> Agreement {
    let excerpt = Excerpt::of(&long("falcon3")).unwrap();
    let spec = *excerpt.model.architecture().unwrap().attentions().next().unwrap();
    assert_eq!(spec.rope.pairing, Pairing::Adjacent);
    let rotate_ahead = |first: usize, _, records: &mut [Record]| {
        let projected = records.iter_mut().find(|own| own.output == Output::Projected).unwrap();
        for (row, position) in projected.values.chunks_mut(spec.projected()).zip(first..) {
            let ahead = (position / period * period) as f64;
            for head in row.chunks_mut(spec.head_size).take(spec.heads + spec.kv_heads) {
                for (pair, [x, y]) in head.as_chunks_mut().0.iter_mut().enumerate() {
                    let exponent = -2.0 * pair as f64 / spec.head_size as f64;
                    let (sin, cos) = (ahead * f64::from(spec.rope.base).powf(exponent)).sin_cos();
                    let (sin, cos) = (sin as f32, cos as f32);
                    (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
                }
            }
        }
    };
    check_excerpt(&excerpt, &mut Edited(load(&excerpt.model, Device::Cpu), rotate_ahead))
}

#[test]
fn rope_that_wraps_fails_attention_soon_after_that_position() {
    for (period, latest) in [(48, 48), (512, 512), (4096, 8192)] {
        let position = position_of(&with_wrapping_rope(period), "layer 0, attention");
        assert!((period..=latest).contains(&position), "{period}: {position}");
    }
    assert_eq!(with_wrapping_rope(usize::MAX).failures, [""; 0]);
}

fn assert_windows_are_checked(device: Device) {
    for window in [12, 512, 4096] {
        // Layer 0 has no window here, so the fault must be named by another number.
        let mut model = deep("mistral");
        model.architecture.as_mut().unwrap().settings.context = 1 << 15;
        let mut model = with_attention(model, |attention| attention.window = None);
        attention_in(&mut model, 17).window = Some(window);
        let excerpt = Excerpt::of(&model).unwrap();
        assert_eq!(excerpt.layers, [0, 17]);
        for own in [window - 1, window, window + 1] {
            let mut loaded = excerpt.model.clone();
            attention_in(&mut loaded, 1).window = Some(own);
            let agreement = check_excerpt(&excerpt, &mut load(&loaded, device));
            assert_eq!(
                agreement.failures.len(),
                usize::from(own != window),
                "{own}: {agreement:?}"
            );
            assert!(own == window || position_of(&agreement, "layer 17, attention") >= window - 1);
        }
    }
}

#[test]
fn a_window_that_is_off_by_one_fails_its_layer() {
    assert_windows_are_checked(Device::Cpu);
}

fn assert_original_lengths_are_passed(device: Device) {
    let long_rope = |original_context| {
        with_attention(long("bitcpm"), move |attention| {
            let RopeScaling::Long { magnitude, .. } = attention.rope.scaling else { panic!() };
            attention.rope.scaling = RopeScaling::Long { magnitude, original_context };
        })
    };
    for (model, original) in [(with_yarn(32_768), 32_768), (long_rope(16_384), 16_384)] {
        let excerpt = Excerpt::of(&model).unwrap();
        let agreement = check_excerpt(&excerpt, &mut load(&excerpt.model, device));
        assert!(
            agreement.failures.is_empty() && agreement.last_position > original,
            "{agreement:?}"
        );
    }
    // This engine never changes to LongRoPE's long factors.
    let excerpt = Excerpt::of(&long_rope(16_384)).unwrap();
    let loaded = Excerpt::of(&long_rope(32_768)).unwrap().model;
    position_of(&check_excerpt(&excerpt, &mut load(&loaded, device)), "layer 0, attention");
}

#[test]
fn rope_is_checked_past_its_original_length() {
    assert_original_lengths_are_passed(Device::Cpu);
}

#[test]
fn the_original_length_of_llama_3_is_found_from_its_divisors() {
    let sandbox = Sandbox::new();
    sandbox.copy("llama3", "long");
    sandbox.edit("long/config.json", |config| {
        config["max_position_embeddings"] = (1 << 17).into();
        config["rope_scaling"]["original_max_position_embeddings"] = 16_384.into();
    });
    let report = sandbox.json(["convert", "long", "--verify"]);
    let detail = &super::check(&report["outputs"][0]["verification"], "layers")["detail"];
    let (_, rest) = detail.as_str().unwrap().split_once("position ").unwrap();
    let position: usize = rest.split(';').next().unwrap().parse().unwrap();
    assert!((16_384..32_768).contains(&position), "{detail}");
}

#[test]
fn a_fault_in_one_size_of_pass_is_found() {
    let excerpt = Excerpt::of(&open("bitnet")).unwrap();
    for sizes in [1..=1, 2..=4, 5..=8, 9..=16, 17..=23, 24..=64, 65..=2048] {
        let spoil = |_, tokens: usize, records: &mut [Record]| {
            if sizes.contains(&tokens) {
                *records.last_mut().unwrap().values.last_mut().unwrap() += 1.0;
            }
        };
        let mut runner = Edited(load(&excerpt.model, Device::Cpu), spoil);
        position_of(&check_excerpt(&excerpt, &mut runner), "the head");
    }
}

/// An engine that goes on from the earlier text. In a model without attention, positions mean
/// nothing, so its only fault is that it keeps the delta-nets' state.
struct NeverCleared(Runner, Option<Sequence>);

impl Traced for NeverCleared {
    fn runner(&mut self) -> &mut Runner {
        &mut self.0
    }

    fn restart(&mut self, sequence: &mut Sequence, length: usize) -> Result<()> {
        let mut stale = self.0.sequence(sequence.position() + length)?;
        self.0.copy_prefix(sequence, &mut stale, sequence.position(), None)?;
        self.1 = Some(stale);
        self.0.restart(sequence, length)
    }

    fn trace(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<Record>> {
        self.0.trace(self.1.as_mut().unwrap_or(sequence), tokens)
    }
}

#[test]
fn a_delta_net_state_that_is_not_cleared_fails_its_layer() {
    let mut model = open("qwen35").in_gguf_order();
    let architecture = model.architecture.as_mut().unwrap();
    architecture.layers.truncate(1);
    let names: Vec<String> = architecture.tensors().iter().map(ToString::to_string).collect();
    model.tensors.retain(|tensor| names.contains(&tensor.name));

    let excerpt = Excerpt::of(&model).unwrap();
    let of_excerpt =
        check_excerpt(&excerpt, &mut NeverCleared(load(&excerpt.model, Device::Cpu), None));
    let trace = Trace::record(&mut NeverCleared(load(&model, Device::Cpu), None), &[1, 2, 3]);
    let of_all = trace.unwrap().check(&model, &Ranks::default(), &Progress::default()).unwrap();
    for agreement in [of_excerpt, of_all] {
        assert_eq!(position_of(&agreement, "layer 0, the delta-net"), 0);
        assert!(agreement.failures.len() == 1 && agreement.failures[0].contains("restarted"));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_windows_and_original_lengths_are_checked() {
    assert_windows_are_checked(Device::Cuda);
    assert_original_lengths_are_passed(Device::Cuda);
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn windows_and_original_lengths_are_checked() {
        assert_windows_are_checked(Device::Wgpu);
        assert_original_lengths_are_passed(Device::Wgpu);
    }
}
