//! Random operands, plain arithmetic, and short ways to use a device.

use fastrand::Rng;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::gpu::{Branch, Chunk, Embedding, Finish, Gpu, Input, Norm, Rotation, Stack};
use tritpack_ternary::{Activations, Band, Progress, Shape, Survey, Tensor};

pub const LAYOUTS: [ComputeLayout; 2] = [ComputeLayout::TwoBit, ComputeLayout::Bitcos];
pub const GROUPINGS: [Activations; 2] = [Activations::Token, Activations::Group128];
pub const EPSILON: f32 = 1e-5;

/// An open device, which may be posing as another.
pub trait Device {
    type Gpu: Gpu;

    fn with(&self, activations: Activations) -> Self::Gpu;
}

pub fn floats(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub fn times(weights: &[f32], input: &[f32]) -> Vec<f32> {
    weights.chunks(input.len()).map(|row| dot(row, input)).collect()
}

pub fn normed(row: &[f32], weights: &[f32]) -> Vec<f32> {
    let gain = (dot(row, row) / row.len() as f32 + EPSILON).sqrt().recip();
    row.iter().zip(weights).map(|(value, weight)| value * gain * weight).collect()
}

/// Each error must be within `tolerance` of the expected values' root mean square.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    let limit = tolerance * (dot(expected, expected) / expected.len() as f32).sqrt();
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= limit, "{case:?}: {at} is {found}, not {expected}");
    }
}

/// `scale` is asked for each `group` columns.
pub fn ternary(
    random: &mut Rng,
    shape: &[usize],
    group: usize,
    scale: fn(&mut Rng) -> f32,
) -> Tensor {
    let shape = Shape::of(shape).unwrap();
    let zeros = random.f64() * 0.9;
    let mut band = Band::new(shape.columns());
    (0..shape.rows()).for_each(|_| band.push_random(random, zeros, group, scale).unwrap());
    Tensor::from_trits("w", shape, band)
}

pub fn dense(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_values("w", Shape::of(shape).unwrap(), values)
}

pub fn load<G: Gpu>(
    gpu: &G,
    tensors: &[&Tensor],
    is_gated: bool,
    layout: ComputeLayout,
) -> G::Matrix {
    let progress = Progress::default();
    let survey = |own: &&Tensor| own.is_ternary().then(|| Survey::of(own, &progress).unwrap());
    let surveys: Vec<_> = tensors.iter().map(survey).collect();
    let tensors: Vec<_> = tensors.iter().copied().zip(surveys.iter().map(Option::as_ref)).collect();
    gpu.load_matrix(Stack { tensors: &tensors, is_gated }, layout, &progress).unwrap()
}

/// Begins a pass, and gives the rows of `tensor` for `tokens`.
pub fn embed<G: Gpu>(
    gpu: &mut G,
    tensor: &Tensor,
    rotation: Option<Rotation<G>>,
    tokens: &[u32],
    chunks: &[Chunk<G>],
) -> Vec<f32> {
    let mut out = gpu.upload(&[]).unwrap();
    let matrix = G::EMBEDS.then(|| load(gpu, &[tensor], false, ComputeLayout::TwoBit));
    let embedding = Embedding { tensor, matrix: matrix.as_ref(), rotation, factor: 1.0 };
    gpu.begin(tokens, chunks, embedding, &mut out).unwrap();
    download(gpu, &out, tokens.len() * tensor.shape.columns())
}

pub fn download<G: Gpu>(gpu: &G, buffer: &G::Buffer, count: usize) -> Vec<f32> {
    let mut values = vec![f32::NAN; count];
    gpu.read(buffer, &mut values).unwrap();
    values
}

/// A product of some tokens with a matrix.
pub struct Product<'a> {
    pub tokens: usize,
    pub outputs: usize,
    pub values: &'a [f32],
    pub norm: Option<&'a [f32]>,
    pub finish: Finish,
}

impl<'a> Product<'a> {
    /// With nothing before or after it, for a matrix in the shape of `tensor`.
    pub fn plain(tensor: &Tensor, values: &'a [f32]) -> Self {
        let tokens = values.len() / tensor.shape.columns();
        Self {
            tokens,
            outputs: tensor.shape.rows(),
            values,
            norm: None,
            finish: Finish::Store(1.0),
        }
    }

    /// The output starts as NaNs, or as ones where it is added to.
    pub fn run<G: Gpu>(&self, gpu: &mut G, matrix: &G::Matrix) -> Vec<f32> {
        let count = self.tokens * self.outputs;
        let start = if matches!(self.finish, Finish::Add(_)) { 1.0 } else { f32::NAN };
        let mut out = gpu.upload(&vec![start; count]).unwrap();
        let values = gpu.upload(self.values).unwrap();
        let weights = self.norm.map(|norm| gpu.upload(norm).unwrap());
        let norm = weights.as_ref().map(|weights| Norm { weights, epsilon: EPSILON });
        let input = Input::new(&values, self.tokens, norm);
        gpu.project(&[Branch::plain(matrix)], input, self.finish, &mut out).unwrap();
        download(gpu, &out, count)
    }
}
