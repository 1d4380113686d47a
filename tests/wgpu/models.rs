//! Whole models on an adapter, against transformers, the reference decoder and the CPU.

use tritpack::Layout;
use tritpack_runtime::{Batch, Device, Runner, Settings, Wanted};
use tritpack_ternary::{Model, Progress};
use tritpack_verify::layers::Trace;

use super::{WGPU, commands};
use crate::batches::{self, FAMILIES, open, settings};
use crate::support::{MODELS, Run, Sandbox, mean_kl, read_logits, testdata};
use crate::verify::layers::{failures, with_outliers};

fn load(model: &Model, settings: &Settings) -> Runner {
    Runner::load(model, settings, &Progress::default()).unwrap()
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_stand_in_has_the_logits_of_transformers_and_the_same_in_both_layouts() {
    let sandbox = Sandbox::new();
    for (model, _) in MODELS {
        let file = sandbox.convert(model, "bitcos");
        let logits = |layout| sandbox.logits(&file, &["--device", "wgpu", "--layout", layout]);
        let first = logits("two-bit");
        let kl = mean_kl(&read_logits(testdata(&format!("expected/{model}.npy"))), &first);
        assert!(kl < 0.005, "{model} has a mean KL of {kl}");
        assert!(logits("bitcos") == first, "{model} differs between the layouts");
    }
}

/// The check takes some tokens in a batch and some alone, which go through other kernels.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn each_step_of_each_family_matches_the_reference() {
    for name in FAMILIES.into_iter().chain(["bonsai", "falcon-e-master"]) {
        let model = open(name).in_gguf_order();
        assert_eq!(failures(&model, &model, Device::Wgpu), [""; 0], "{name}");
    }
    let model = with_outliers(open("bonsai").in_gguf_order());
    assert_eq!(failures(&model, &model, Device::Wgpu), [""; 0]);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_residual_stream_may_pass_the_range_of_f16() {
    let mut model = open("bonsai");
    model.architecture.as_mut().unwrap().settings.multipliers.residual = 1e6;
    let settings = Settings { layout: Some(Layout::Bitcos), ..settings(Device::Wgpu) };
    let mut runner = load(&model, &settings);
    let tokens: Vec<u32> = (0..20).collect();
    let mut sequence = runner.sequence(tokens.len()).unwrap();
    let records = runner.trace(&mut sequence, &tokens).unwrap();
    assert!(records.iter().flat_map(|record| &record.values).any(|value| value.abs() > 1e5));
    let trace = Trace::record(&mut runner, &tokens).unwrap();
    let agreement = trace.check(&model, &settings.ranks, &Progress::default()).unwrap();
    assert_eq!(agreement.failures, [""; 0]);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sequences_share_a_batch() {
    for model in ["qwen35", "bitcpm", "maple"] {
        let [alone, together] = batches::alone_and_in_company(model, Device::Wgpu);
        // One token takes other kernels than many, and rounding to int8 magnifies their last bits.
        let kl = mean_kl(&alone, &together);
        assert!(kl < 1e-3, "{model} has a mean KL of {kl}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_likeliest_tokens_are_those_of_the_logits() {
    let mut runner = load(&open("bonsai"), &settings(Device::Wgpu));
    let vocabulary = runner.architecture().settings.vocabulary;
    let tokens: Vec<u32> = (0..30).map(|position| position * 37 % 500).collect();
    let mut sequence = runner.sequence(tokens.len()).unwrap();
    let logits = runner.forward(Batch::of(&mut sequence, &tokens, Wanted::All)).unwrap();
    let best = logits.chunks(vocabulary).map(|row| tritpack_runtime::likeliest(row) as u32);
    let best: Vec<u32> = best.collect();
    runner.restart(&mut sequence, tokens.len()).unwrap();
    let batch = Batch::of(&mut sequence, &tokens, Wanted::All);
    assert_eq!(runner.likeliest_each(batch).unwrap(), best);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sequences_go_back() {
    batches::assert_a_sequence_goes_back(Device::Wgpu);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_value_that_the_cache_cannot_hold_is_refused_with_its_layer() {
    batches::assert_overflow_is_named(Device::Wgpu);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn activations_that_pass_the_range_of_f32_are_refused() {
    for name in ["bitnet", "bonsai", "falcon-e-master"] {
        let mut model = open(name);
        model.architecture.as_mut().unwrap().settings.multipliers.residual = f32::MAX;
        let mut runner = load(&model, &settings(Device::Wgpu));
        for tokens in [&[7][..], &[7, 8, 9]] {
            let mut sequence = runner.sequence(3).unwrap();
            let error = runner.likeliest(&mut sequence, tokens).unwrap_err();
            assert_eq!(error.code(), "non_finite", "{name}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_command_runs_and_warns_of_an_adapter_that_is_software() {
    let sandbox = Sandbox::new();
    let checked = ["bench", "decode", &testdata("bitnet"), "--verify", "--device", "wgpu"];
    let shown = sandbox.run(checked).exits(0).says("steps match the reference").stdout;
    let adapter = tritpack_kernels::gpu::wgpu::Adapter::chosen().unwrap().name();
    assert!(shown.contains(&adapter), "{shown}");
    for command in commands(&sandbox) {
        let report = sandbox.json(&command).to_string();
        assert_eq!(report.contains("software_adapter"), adapter.contains("llvmpipe"), "{report}");
        let names_it = ["verify", "bench"].contains(&&*command[0]);
        assert!(!names_it || report.contains(&adapter), "{report}");
    }
    assert!(sandbox.path("verified.gguf").exists());
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn an_unknown_adapter_and_a_cache_that_does_not_fit_are_errors() {
    let sandbox = Sandbox::new();
    sandbox.copy("bitnet", "long");
    sandbox.edit("long/config.json", |config| config["max_position_embeddings"] = (1 << 28).into());
    let run = |tokens: &str, adapter: &str| {
        let mut command = sandbox.command(["run", "long", "-p", "Once", "--json", "-n", tokens]);
        Run::from(command.args(WGPU).env("WGPU_ADAPTER_NAME", adapter).output().unwrap()).exits(3)
    };
    let unknown = run("1", "abacus").says("\"abacus\", and wgpu finds only");
    assert_eq!(unknown.json()["error"]["code"], "no_device");
    let too_long = run("200000000", "").says("binds at most").says("fewer tokens");
    assert_eq!(too_long.json()["error"]["code"], "device_memory");
}

#[test]
#[cfg(feature = "mpi")]
#[ignore = "needs a wgpu adapter and Open MPI"]
fn two_ranks_share_an_adapter_and_verify_beside_one_on_the_cpu() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bonsai", "bitcos");
    let on = |device| ["verify", &file, "--device", device];
    let run = crate::ranks::launch(&sandbox, &[(2, &on("wgpu")), (1, &on("cpu"))]);
    run.exits(0).says("on rank 1 (wgpu)").says("steps match the reference");
}
