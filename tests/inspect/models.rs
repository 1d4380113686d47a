//! Checkpoints of no known architecture, with whatever names and values a test needs.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::Sandbox;

/// Names that would act in a browser, a terminal, a spreadsheet or Markdown if they got through.
pub const HOSTILE: [&str; 5] = [
    "</td></script><img src=x onerror=console.log(1)>.0.q_proj",
    "\u{1b}[2J\u{1b}]0;title\u{7}\u{9b}.0.k_proj",
    "=SUM(1,2)\"a\",'b'\r\n.0.v_proj",
    "a|b [link](x) **bold** `code`.0.o_proj",
    "{{ 7 * 7 }} &amp;.0.up_proj",
];

/// An F32 matrix.
pub struct Weights {
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Weights {
    pub fn new(rows: usize, columns: usize, value: impl FnMut(usize) -> f32) -> Self {
        let bytes = (0..rows * columns).map(value).flat_map(f32::to_le_bytes).collect();
        Self { shape: vec![rows, columns], bytes }
    }
}

/// A small matrix with about this share of zeros.
pub fn ternary(zero_density: f64) -> Weights {
    let mut random = fastrand::Rng::with_seed(zero_density.to_bits());
    Weights::new(2, 256, |_| match random.f64() < zero_density {
        true => 0.0,
        false => [-0.5, 0.5][random.usize(..2)],
    })
}

/// Writes a checkpoint into the folder `name`, and returns that name.
pub fn write_checkpoint<'a>(
    sandbox: &Sandbox,
    name: &'a str,
    tensors: impl IntoIterator<Item = (impl Into<String>, Weights)>,
) -> &'a str {
    let tensors: Vec<(String, _)> = tensors.into_iter().map(|(n, w)| (n.into(), w)).collect();
    let views = tensors.iter().map(|(name, weights)| {
        (name, TensorView::new(Dtype::F32, weights.shape.clone(), &weights.bytes).unwrap())
    });
    let folder = sandbox.path(name);
    let config = r#"{"architectures": ["OddForCausalLM"]}"#;
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), config).unwrap();
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
    name
}

/// A checkpoint whose own name and whose tensors' names are hostile. One tensor is a finding.
pub fn write_hostile(sandbox: &Sandbox) -> &'static str {
    let name = if cfg!(unix) { "=<img src=y>|\u{1b}[31m\"" } else { "=model" };
    let densities = [1.0, 0.3, 0.4, 0.5, 0.6].map(ternary);
    write_checkpoint(sandbox, name, HOSTILE.into_iter().zip(densities))
}

/// A mixture of experts with as many tensors as Maple's 24 layers of 256.
pub fn write_experts(sandbox: &Sandbox) -> &'static str {
    let tensors = (0..24 * 256 * 3).map(|index| {
        let layer = index / 768;
        let expert = index / 3 % 256;
        let role = ["gate", "up", "down"][index % 3];
        let name = format!("model.layers.{layer}.mlp.experts.{expert}.{role}_proj.weight");
        (name, ternary(0.3 + index as f64 / 1e5))
    });
    write_checkpoint(sandbox, "experts", tensors)
}
