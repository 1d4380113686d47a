//! Several sequences over one copy of the weights, and what the KV cache cannot hold.

mod decoder;
mod scheduler;

use tritpack_converter::{Needed, OpenOptions};
use tritpack_runtime::{Batch, Device, Runner, Sequence, Settings, Wanted};
use tritpack_ternary::{Model, Progress, views};

use crate::support::{mean_kl, testdata};

pub const FAMILIES: [&str; 9] = [
    "qwen35",
    "bonsai2",
    "maple",
    "input-norms",
    "bitnet",
    "bitcpm",
    "catq-moe",
    "qwen2",
    "mistral",
];

pub fn open(model: &str) -> Model {
    let progress = Progress::default();
    let location =
        tritpack_converter::locate(testdata(model).as_ref(), Needed::Model, &progress).unwrap();
    tritpack_converter::open(&location, OpenOptions::default(), &progress).unwrap()
}

pub fn settings(device: Device) -> Settings {
    Settings { device, threads: 2, ..Settings::on_cpu() }
}

fn load(model: &Model, device: Device) -> Runner {
    Runner::load(model, &settings(device), &Progress::default()).unwrap()
}

/// Some rows of the logits of three texts: first each text alone, and then all in company.
pub fn alone_and_in_company(model: &str, device: Device) -> [Vec<Vec<f32>>; 2] {
    let mut runner = load(&open(model), device);
    let vocabulary = runner.architecture().settings.vocabulary;
    let rows = |logits: &[f32]| logits.chunks(vocabulary).map(<[f32]>::to_vec).collect::<Vec<_>>();
    // The last text is long enough for LongRoPE's other factors.
    let texts =
        [40, 23, 150].map(|length| (0..length).map(|i| i * length % 500).collect::<Vec<u32>>());
    let [a, b, c] = texts.each_ref().map(|text| {
        let mut sequence = runner.sequence(text.len()).unwrap();
        rows(runner.forward(Batch::of(&mut sequence, text, Wanted::All)).unwrap())
    });
    let alone = [&a[..1], &c[99..100], &b[22..], &a[1..], &c[100..101]].concat();

    let [mut first, mut second, mut third] =
        texts.each_ref().map(|text| runner.sequence(text.len()).unwrap());
    let mut batch = Batch::of(&mut first, &texts[0][..1], Wanted::Last);
    batch.push(&mut second, &texts[1][..22], Wanted::None);
    batch.push(&mut third, &texts[2][..100], Wanted::Last);
    let mut together = rows(runner.forward(batch).unwrap());
    let mut batch = Batch::of(&mut second, &texts[1][22..], Wanted::All);
    batch.push(&mut first, &texts[0][1..], Wanted::All);
    batch.push(&mut third, &texts[2][100..101], Wanted::Last);
    together.extend(rows(runner.forward(batch).unwrap()));
    [alone, together]
}

/// More sequences than one launch of a mixer takes, with one token and with several, in three passes.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_a_crowd_of_sequences_has_the_logits_of_each_alone() {
    const SEQUENCES: u32 = 110;
    let piece = |sequence: u32, pass: u32| -> Vec<u32> {
        let length = if (sequence + pass).is_multiple_of(4) { 2 + sequence * 7 % 70 } else { 1 };
        (0..length).map(|place| (sequence * 31 + pass * 17 + place * 5) % 500).collect()
    };
    for model in FAMILIES {
        let mut runner = load(&open(model), Device::Cuda);
        let vocabulary = runner.architecture().settings.vocabulary;
        let mut sequences: Vec<_> = (0..SEQUENCES).map(|_| runner.sequence(80).unwrap()).collect();
        let mut together = Vec::new();
        for pass in 0..3 {
            let mut batch = Batch::default();
            for (number, sequence) in (0..).zip(&mut sequences) {
                batch.push(sequence, &piece(number, pass), Wanted::Last);
            }
            together = runner.forward(batch).unwrap().to_vec();
        }
        for (number, row) in (0..).zip(together.chunks(vocabulary)) {
            let text: Vec<u32> = (0..3).flat_map(|pass| piece(number, pass)).collect();
            let mut sequence = runner.sequence(80).unwrap();
            let alone = runner.forward(Batch::of(&mut sequence, &text, Wanted::Last)).unwrap();
            let mut divergence = tritpack_runtime::Divergence::default();
            divergence.add(alone, row);
            // Rounding may send a token to another expert. Another text's state gives 1 or more.
            assert!(divergence.mean_kl() < 0.1, "{model}, sequence {number}: {divergence:?}");
        }
    }
}

/// In a large batch a delta-net defers updates, which a prompt and a lone token must then apply.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_a_sequence_goes_on_alone_after_any_number_of_tokens_in_a_crowd() {
    let mut runner = load(&open("qwen35"), Device::Cuda);
    let text = |number: u32| Vec::from_iter((0..12).map(|place| (number * 31 + place * 57) % 500));
    let (mut expected, mut found) = (Vec::new(), Vec::new());
    for in_crowd in 1..10 {
        let mut sequences = Vec::from_iter((0..10).map(|_| runner.sequence(12).unwrap()));
        for place in 0..in_crowd {
            let mut batch = Batch::default();
            for (number, sequence) in (0..).zip(&mut sequences) {
                batch.push(sequence, &text(number)[place..=place], Wanted::None);
            }
            runner.forward(batch).unwrap();
        }
        for (number, sequence) in (0..2).zip(&mut sequences) {
            let text = &text(number)[..in_crowd + 3];
            let mut take = |sequence: &mut Sequence, tokens: &[u32]| {
                runner.forward(Batch::of(sequence, tokens, Wanted::Last)).unwrap().to_vec()
            };
            let (first, second) = text[in_crowd..].split_at(1 + number as usize);
            take(sequence, first);
            found.push(take(sequence, second));
            let mut fresh = runner.sequence(12).unwrap();
            expected
                .push(runner.forward(Batch::of(&mut fresh, text, Wanted::Last)).unwrap().to_vec());
        }
    }
    let kl = mean_kl(&expected, &found);
    assert!(kl < 1e-3, "the mean KL is {kl}");
}

#[test]
fn a_sequence_s_logits_do_not_depend_on_its_batch() {
    for model in FAMILIES {
        let [alone, together] = alone_and_in_company(model, Device::Cpu);
        assert!(alone == together, "{model}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sequences_share_a_batch() {
    for model in FAMILIES {
        let [alone, together] = alone_and_in_company(model, Device::Cuda);
        // One token takes other kernels than many, and rounding to int8 magnifies their last bits.
        let kl = mean_kl(&alone, &together);
        assert!(kl < 1e-3, "{model} has a mean KL of {kl}");
    }
}

/// Takes a text to its end, and then again from its middle: cut back, copied, and restarted.
pub fn assert_a_sequence_goes_back(device: Device) {
    for model in ["qwen35", "mistral"] {
        let mut runner = load(&open(model), device);
        let text: Vec<u32> = (0..50).map(|i| i * 37 % 500).collect();
        let (start, end) = text.split_at(21);
        let take = |runner: &mut Runner, sequence: &mut Sequence, tokens: &[u32]| {
            runner.forward(Batch::of(sequence, tokens, Wanted::Last)).unwrap().to_vec()
        };
        let mut sequence = runner.sequence(text.len()).unwrap();
        let mut snapshot = runner.snapshot().unwrap();
        let middle = take(&mut runner, &mut sequence, start);
        runner.save(&sequence, &mut snapshot).unwrap();
        let last = take(&mut runner, &mut sequence, end);

        let mut copy = runner.sequence(200).unwrap();
        take(&mut runner, &mut copy, &[5; 60]);
        runner.copy_prefix(&sequence, &mut copy, start.len(), Some(&snapshot)).unwrap();
        assert!(take(&mut runner, &mut copy, end) == last, "{model}");
        runner.rewind(&mut sequence, start.len(), Some(&snapshot)).unwrap();
        assert!(take(&mut runner, &mut sequence, end) == last, "{model}");
        runner.restart(&mut sequence, text.len()).unwrap();
        assert!(take(&mut runner, &mut sequence, start) == middle, "{model}");
    }
}

#[test]
fn a_sequence_that_goes_back_gives_the_same_logits_again() {
    assert_a_sequence_goes_back(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sequences_go_back() {
    assert_a_sequence_goes_back(Device::Cuda);
}

pub fn assert_overflow_is_named(device: Device) {
    let mut model = open("qwen2");
    let values = model.tensors.iter_mut().find(|t| t.name == "blk.1.attn_v.weight").unwrap();
    *values = views::multiply(values, 1e6);
    let mut runner = load(&model, device);
    for tokens in [&[7][..], &[7, 8, 9]] {
        let mut sequence = runner.sequence(3).unwrap();
        let error = runner.likeliest(&mut sequence, tokens).unwrap_err();
        assert_eq!(error.code(), "activation_overflow");
        assert!(error.to_string().contains("layer 1"), "{error}");
        assert!(runner.forward(Batch::of(&mut sequence, tokens, Wanted::None)).is_err());
        assert_eq!(sequence.position(), 0);
    }
}

#[test]
fn a_value_that_the_cache_cannot_hold_is_refused_with_its_layer() {
    assert_overflow_is_named(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_refuses_a_value_that_the_cache_cannot_hold() {
    assert_overflow_is_named(Device::Cuda);
}
