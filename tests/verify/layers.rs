//! The `layers` check finds a fault that is planted in one layer of a deep model, and no other.

use tritpack_runtime::{Device, Ranks, Runner};
use tritpack_ternary::TensorId;
use tritpack_ternary::{
    Activations, Attention, FeedForward, HeadOrder, Mixer, Model, Nonlinearity, Pairing, Progress,
    Tensor, views,
};
use tritpack_verify::layers::{Excerpt, Trace};

use super::positions::check_excerpt;
use crate::batches::{open, settings};

const DEPTH: usize = 24;
/// The layer that the faults are planted in.
const LAYER: usize = 17;

/// A stand-in with its layers repeated to a real model's depth.
pub fn deep(name: &str) -> Model {
    let mut model = open(name).in_gguf_order();
    let layers = &mut model.architecture.as_mut().unwrap().layers;
    let own = layers.len();
    for layer in own..DEPTH {
        layers.push(layers[layer % own].clone());
        let prefix = format!("blk.{}.", layer % own);
        let copy = |tensor: &Tensor| {
            let name = format!("blk.{layer}.{}", tensor.name.strip_prefix(&prefix)?);
            Some(Tensor { name, ..tensor.clone() })
        };
        let copies: Vec<Tensor> = model.tensors.iter().filter_map(copy).collect();
        model.tensors.extend(copies);
    }
    let architecture = model.architecture.as_mut().unwrap();
    let rotated = architecture.hadamard.iter_mut().map(|hadamard| &mut hadamard.matrices);
    for matrices in rotated.chain(architecture.input_norms.iter_mut().map(|own| &mut own.matrices))
    {
        let copies = |id: &TensorId| {
            let slot = id.slot;
            (id.layer.unwrap_or(DEPTH)..DEPTH).step_by(own).map(move |layer| slot.in_layer(layer))
        };
        matrices.extend(matrices.iter().flat_map(copies).collect::<Vec<_>>());
    }
    model
}

pub fn load(model: &Model, device: Device) -> Runner {
    Runner::load(model, &settings(device), &Progress::default()).unwrap()
}

/// What the check says of an engine that was given `loaded` when it should compute `model`.
pub fn failures(loaded: &Model, model: &Model, device: Device) -> Vec<String> {
    let progress = Progress::default();
    let mut runner = load(loaded, device);
    let tokens: Vec<u32> = (0..48).map(|position| position * 37 % 500).collect();
    let trace = Trace::record(&mut runner, &tokens).unwrap();
    let agreement = trace.check(model, &Ranks::default(), &progress).unwrap();
    agreement.failures
}

fn mixer(model: &mut Model, layer: usize) -> &mut Mixer {
    &mut model.architecture.as_mut().unwrap().layers[layer].mixer
}

pub fn attention_in(model: &mut Model, layer: usize) -> &mut Attention {
    let Mixer::Attention(attention) = mixer(model, layer) else { panic!("it is no attention") };
    attention
}

fn attention(model: &mut Model) -> &mut Attention {
    attention_in(model, LAYER)
}

fn set_output_order(model: &mut Model, order: HeadOrder) {
    let Mixer::DeltaNet(net) = mixer(model, LAYER) else { panic!("it is no delta-net") };
    net.output_order = order;
}

fn flip_a_sign(model: &mut Model) {
    let hadamard = model.architecture.as_mut().unwrap().hadamard.as_mut().unwrap();
    hadamard.signs.get_mut(&384).unwrap()[200] *= -1.0;
}

fn set_nonlinearity(model: &mut Model, nonlinearity: Nonlinearity) {
    match &mut model.architecture.as_mut().unwrap().layers[LAYER].feed_forward {
        FeedForward::Dense(network) => network.nonlinearity = nonlinearity,
        FeedForward::Experts(experts) => experts.nonlinearity = nonlinearity,
    }
}

fn tensor<'a>(model: &'a mut Model, name: &str) -> &'a mut Tensor {
    model.tensors.iter_mut().find(|tensor| tensor.name == name).expect(name)
}

fn edit_floats(model: &mut Model, name: &str, change: impl FnOnce(&mut [f32])) {
    let tensor = tensor(model, name);
    let mut values = tensor.values().unwrap();
    change(&mut values);
    *tensor = Tensor::from_values(name, tensor.shape.clone(), &values);
}

fn rescale(model: &mut Model, name: &str, factor: f32) {
    if tensor(model, name).is_ternary() {
        let tensor = tensor(model, name);
        *tensor = views::multiply(tensor, factor);
    } else {
        edit_floats(model, name, |values| values.iter_mut().for_each(|value| *value *= factor));
    }
}

/// Gives each expert of the layer its neighbour's down projection.
fn shift_experts(model: &mut Model) {
    let down = tensor(model, "blk.17.ffn_down_exps.weight");
    *down = views::interleave_heads(down, down.shape.rows());
}

/// A stand-in, a fault, and the step that it must be found in.
type Fault = (&'static str, fn(&mut Model), &'static str);

const FAULTS: &[Fault] = &[
    ("llama3", |m| attention(m).rope.base *= 1.5, "layer 17, attention:"),
    ("bitnet", |m| attention(m).rope.base = 1e4, "layer 17, attention:"),
    ("mistral", |m| attention(m).window = None, "layer 17, attention:"),
    ("mistral", |m| attention(m).window = Some(13), "layer 17, attention:"),
    // Only the last token, which is taken alone, is far enough along to notice this window.
    ("llama3", |m| attention(m).window = Some(41), "layer 17, attention: at position 41"),
    ("qwen2", |m| rescale(m, "blk.17.attn_v.bias", 0.0), "layer 17, attention:"),
    ("qwen2", |m| edit_floats(m, "blk.17.attn_k.bias", <[f32]>::reverse), "layer 17, attention:"),
    ("bonsai", |m| rescale(m, "blk.17.attn_q_norm.weight", 1.05), "layer 17, attention:"),
    ("bitnet", |m| set_nonlinearity(m, Nonlinearity::Silu), "layer 17, the gate"),
    ("llama3", |m| set_nonlinearity(m, Nonlinearity::SquaredRelu), "layer 17, the gate"),
    ("bitnet", |m| rescale(m, "blk.17.attn_k.weight", 1.01), "layer 17, the query, key"),
    ("bonsai", |m| rescale(m, "blk.17.attn_output.weight", 1.01), "layer 17, attention's output"),
    ("bitcpm", |m| rescale(m, "blk.17.ffn_down.weight", 1.01), "layer 17, the down"),
    ("bitnet", |m| rescale(m, "blk.17.ffn_sub_norm.weight", 1.01), "layer 17, the down"),
    ("catq-moe", shift_experts, "layer 17, the experts' down"),
    ("catq-moe", |m| set_nonlinearity(m, Nonlinearity::SquaredRelu), "layer 17, the experts' gate"),
    ("catq-moe", |m| rescale(m, "blk.17.ffn_gate_inp.weight", 1.01), "layer 17, the router"),
    // Loading moves the columns of the output projection to undo this order, unless it is rotated.
    ("qwen35", |m| set_output_order(m, HeadOrder::Grouped), "layer 17, the delta-net's output"),
    ("bonsai2", |m| set_output_order(m, HeadOrder::Tiled), "layer 17, the delta-net:"),
    ("qwen35", |m| rescale(m, "blk.17.ssm_a", 1.02), "layer 17, the delta-net:"),
    ("qwen35", |m| rescale(m, "blk.17.ssm_conv1d.weight", 1.01), "layer 17, the delta-net:"),
    ("bonsai2", |m| rescale(m, "blk.17.ssm_alpha.weight", 1.01), "layer 17, the delta-net's input"),
    ("qwen35", |m| attention_in(m, 16).rope.width = 32, "layer 16, attention:"),
    ("maple", |m| attention_in(m, 16).window = Some(13), "layer 16, attention:"),
    ("maple", |m| attention(m).rope = attention_in(m, 16).rope, "layer 17, attention:"),
    ("maple", |m| set_nonlinearity(m, Nonlinearity::Silu), "layer 17, the experts' gate"),
    (
        "maple",
        |m| set_nonlinearity(m, Nonlinearity::ClampedSilu(7.1)),
        "layer 17, the experts' gate",
    ),
    ("input-norms", |m| rescale(m, "blk.17.ffn_up_norm_in.weight", 1.01), "layer 17, the gate"),
    ("falcon3", |m| rescale(m, "token_embd.weight", 1.01), "the embedding"),
    ("falcon3", |m| rescale(m, "output_norm.weight", 1.01), "the head"),
];

fn assert_each_fault_is_found(device: Device) {
    let mut missed = Vec::new();
    for (number, &(name, plant, step)) in FAULTS.iter().enumerate() {
        let model = deep(name);
        let mut faulty = model.clone();
        plant(&mut faulty);
        let failures = failures(&faulty, &model, device);
        if failures.len() != 1 || !failures[0].starts_with(step) {
            missed.push((number, failures));
        }
    }
    assert_eq!(missed, []);
    // Loading moves the rows of queries and keys to suit rope's pairing.
    let model = deep("qwen2");
    let mut faulty = model.clone();
    attention(&mut faulty).rope.pairing = Pairing::Adjacent;
    assert!(failures(&faulty, &model, device)[0].starts_with("layer 17, the query, key"));
    // The signs serve every layer, and only the delta-nets' outputs have rows of this length.
    let model = deep("bonsai2");
    let mut faulty = model.clone();
    flip_a_sign(&mut faulty);
    let failures = failures(&faulty, &model, device);
    let is_of_signs = |failure: &String| failure.contains("the delta-net's output");
    assert!(failures.len() == 16 && failures.iter().all(is_of_signs), "{failures:?}");
}

/// Makes a few channels of every norm a thousand times as large as the others.
pub fn with_outliers(mut model: Model) -> Model {
    let names = model.tensors.iter().map(|tensor| tensor.name.clone());
    let norms =
        names.filter(|name| name.ends_with("attn_norm.weight") || name.contains("ffn_norm"));
    for name in norms.collect::<Vec<_>>() {
        edit_floats(&mut model, &name, |values| {
            values.iter_mut().for_each(|value| *value *= 0.02);
            values.iter_mut().step_by(61).for_each(|value| *value *= 1000.0);
        });
    }
    model
}

/// Makes every router score its experts alike, but for the last bits.
fn with_near_ties(mut model: Model) -> Model {
    let width = model.architecture().unwrap().settings.width;
    for layer in 0..DEPTH {
        edit_floats(&mut model, &format!("blk.{layer}.ffn_gate_inp.weight"), |values| {
            let (first, others) = values.split_at_mut(width);
            for (place, value) in others.iter_mut().enumerate() {
                *value = first[place % width] + *value * 1e-7;
            }
        });
    }
    model
}

fn assert_no_correct_model_fails(device: Device) {
    let plain = ["bitnet", "bitcpm", "bonsai", "catq-moe", "llama3", "mistral", "qwen2", "trilm"];
    let mut models = Vec::from(plain.map(deep));
    models.extend(["bonsai2", "input-norms", "maple", "qwen35"].map(deep));
    models.extend(
        ["bitnet", "bonsai", "bonsai2", "qwen2", "qwen35"].map(|name| with_outliers(deep(name))),
    );
    models.push(with_near_ties(deep("catq-moe")));
    for mut model in models {
        for activations in [Activations::Token, Activations::Group128] {
            model.activations = activations;
            assert_eq!(failures(&model, &model, device), [""; 0], "{}", model.name);
        }
        let excerpt = Excerpt::of(&model).unwrap();
        let agreement = check_excerpt(&excerpt, &mut load(&excerpt.model, device));
        assert_eq!(agreement.failures, [""; 0], "{}", model.name);
    }
}

#[test]
fn each_planted_fault_fails_its_own_step_and_no_other() {
    assert_each_fault_is_found(Device::Cpu);
}

#[test]
fn depth_outliers_and_near_ties_fail_nothing() {
    assert_no_correct_model_fails(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_planted_faults_fail_their_own_step_and_no_other() {
    assert_each_fault_is_found(Device::Cuda);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_depth_outliers_and_near_ties_fail_nothing() {
    assert_no_correct_model_fails(Device::Cuda);
}
